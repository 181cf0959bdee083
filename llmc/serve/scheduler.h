// Shares one generator's slots among the requests of all routes. It decides whose choice starts when, so that no
// request shuts the others out or piles up memory, and a failure ends its own request alone. It knows no route's JSON.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "llmc/io/progress.h"
#include "llmc/serve/answer.h"
#include "llmc/serve/metrics.h"

namespace llmc {

class Scheduler {
  public:
    // A choice runs in each of the plan's slots, and `queue` more may wait.
    Scheduler(const ServedModel& served, const Model& model, const DecoderPlan& plan, int queue);

    // Throws the ApiError for a request that there is no room for.
    void check_room(const ApiRequest& request) const;
    void add(ApiRequest request, std::unique_ptr<HttpExchange> exchange);
    // One turn: starts choices, runs one call of the generator, and writes what the clients will take. A GPU is given
    // its next call before the last one's tokens are written, and works on while the caller reads and writes sockets.
    void advance();
    void drop_abandoned();  // requests whose clients have hung up
    void refuse_all(const ApiError& error);

    // Whether a turn would do nothing until a client sends or reads.
    bool idle() const;
    int slots() const { return slots_; }
    int running() const { return generator_.running(); }
    int waiting() const;
    void count_refusal() { metrics_.refused++; }
    std::string metrics_text() const { return metrics_.text(generator_, slots_, waiting()); }

  private:
    struct Job {
        Job(ApiRequest asked, std::unique_ptr<HttpExchange> exchange)
            : request(std::move(asked)), answer(request, std::move(exchange)) {}

        const ApiRequest request;
        Answer answer;
        int started = 0, running = 0;  // choices
        Stopwatch age;
    };
    using Jobs = std::list<Job>;
    struct Place {
        Jobs::iterator job;
        int choice;
    };

    bool has_choice_to_start(const Job& job) const;
    bool may_start(const Job& job) const;
    void start_choices();
    void start_choice(Jobs::iterator job);
    template <class Work>
    void fails_together(Work work);
    void collect();
    void deliver(Update update);
    void write_answers();
    template <class Work>
    bool fails_alone(Jobs::iterator job, Work work);
    void refuse(Jobs::iterator job, const ApiError& error);
    void drop(Jobs::iterator job, const char* outcome);

    const int slots_, queue_;
    const bool on_gpu_;
    Generator generator_;
    Jobs jobs_;                        // in the order in which they get a slot, other things being equal
    std::map<int64_t, Place> places_;  // of the started choices, by the generator's number
    Metrics metrics_;
};

}  // namespace llmc
