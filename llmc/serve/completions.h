// The completions that a server is working on. They share one generator, and join its batch as they arrive.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "llmc/serve/choice.h"
#include "llmc/serve/http_server.h"

namespace llmc {

class Completions {
  public:
    // `slots` choices run at once, and `queue` more may wait.
    Completions(const ServedModel& served, Model& model, int slots, int queue);

    // Throws the ApiError for a request that there is no room for.
    void check_room(const ApiRequest& request) const;
    void start(ApiRequest request, std::unique_ptr<HttpExchange> exchange);
    // Drops the requests whose clients have gone, and advances the rest by a token or more.
    void advance();
    void drop_abandoned();  // requests whose clients have hung up
    void refuse_all(const ApiError& error);

    bool idle() const { return jobs_.empty(); }
    int slots() const { return slots_; }
    int unfinished_choices() const;

  private:
    struct Job {
        ApiRequest request;
        std::unique_ptr<HttpExchange> exchange;
        std::string id;
        int64_t created;
        std::vector<Choice> choices;  // those that have been submitted
        int64_t new_tokens = 0;
        int finished = 0;
    };
    using Jobs = std::list<Job>;
    struct Place {
        Jobs::iterator job;
        int choice;
    };

    void submit_next_prompt(Jobs::iterator job);
    std::vector<float> prompt_logits(std::vector<int> ids);
    void deliver(const Update& update);
    void send_news(Job& job, Choice& choice);
    Json answer(const Job& job, Json choices, bool with_usage) const;
    Jobs::iterator drop(Jobs::iterator job, const char* outcome);

    const ServedModel& served_;
    Model& model_;
    const int slots_, queue_;
    Generator generator_;
    Jobs jobs_;
    std::map<int64_t, Place> places_;  // by the generator's number
};

}  // namespace llmc
