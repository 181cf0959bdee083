#include "llmc/serve/scheduler.h"

#include <algorithm>
#include <cinttypes>
#include <iterator>
#include <utility>

#include "llmc/base/notice.h"

namespace llmc {
namespace {

// A call is as many steps as a GPU's memory could deliver the weights for in this time. That spreads the host's work
// for a call, which is mostly a write to each stream, over several tokens. Not tuned: nobody sees such a delay.
constexpr double kSecondsPerCall = 0.003;
constexpr int kMostStepsPerCall = 8;

int steps_per_call(const ModelConfig& config) {
    const device::Info device = device::info();
    if (device.backend == "cpu") return 1;
    const auto bytes = static_cast<double>(parameter_count(tensor_table(config)) * size_of(device.precision));
    return static_cast<int>(std::clamp<double>(kSecondsPerCall * device.peak_bandwidth / bytes, 1, kMostStepsPerCall));
}

}  // namespace

Scheduler::Scheduler(const ServedModel& served, const Model& model, const DecoderPlan& plan, int queue)
    : slots_(plan.slots),
      queue_(queue),
      on_gpu_(device::info().backend != "cpu"),
      generator_(model, served.loaded.tokenizer(), plan, steps_per_call(model.config)) {
    if (on_gpu_) generator_.warm_up();
}

// A choice keeps its place until it is written, which bounds what clients that read slowly can make the server hold.
void Scheduler::check_room(const ApiRequest& request) const {
    const int room = slots_ + queue_;
    if (request.choices() > room) {
        throw ApiError(400, format("the prompts times n are %d, and this server holds %d", request.choices(), room),
                       "n");
    }
    int taken = 0;
    for (const Job& job : jobs_) taken += job.answer.unwritten();
    if (taken + request.choices() > room) {
        throw ApiError(429, format("all %d slots and %d places in the queue are taken; try again", slots_, queue_), "",
                       "rate_limit_exceeded");
    }
}

void Scheduler::add(ApiRequest request, std::unique_ptr<HttpExchange> exchange) {
    jobs_.emplace_back(std::move(request), std::move(exchange));
}

int Scheduler::waiting() const {
    int count = static_cast<int>(places_.size()) - running();  // these wait for pages
    for (const Job& job : jobs_) count += job.request.choices() - job.started;
    return count;
}

bool Scheduler::idle() const {
    return generator_.idle() && std::none_of(jobs_.begin(), jobs_.end(), [&](const Job& job) {
               return has_choice_to_start(job) || job.answer.can_write();
           });
}

// A GPU idles from `collect` to `launch`, so nothing between them makes JSON or touches a socket. A CPU has done the
// work by the time that `launch` returns, so its tokens need not wait for the next turn.
void Scheduler::advance() {
    drop_abandoned();
    collect();
    start_choices();
    fails_together([&] { generator_.launch(); });
    if (!on_gpu_) collect();
    write_answers();
}

// ---- Whose turn it is

// A request runs at most two rounds of the slots ahead of its client: one that is being drawn, and one that waits to be
// written, behind a longer choice or a slow reader.
bool Scheduler::has_choice_to_start(const Job& job) const {
    return job.started < job.request.choices() && job.answer.held() < 2 * slots_;
}

// The last free slot is for a request that has none, which would otherwise wait for a whole completion of another's.
bool Scheduler::may_start(const Job& job) const {
    const int free_slots = slots_ - static_cast<int>(places_.size());
    return has_choice_to_start(job) && free_slots > (job.running > 0 ? 1 : 0);
}

// Each free slot goes to the request that has the fewest.
void Scheduler::start_choices() {
    while (true) {
        auto next = jobs_.end();
        for (auto job = jobs_.begin(); job != jobs_.end(); ++job) {
            if ((next == jobs_.end() || job->running < next->running) && may_start(*job)) next = job;
        }
        if (next == jobs_.end()) break;
        fails_alone(next, [&] { start_choice(next); });
    }
}

// ---- The work of a turn

// The generator is given a choice only when it has a slot for it, so its own queue holds only those that lack pages.
void Scheduler::start_choice(Jobs::iterator job) {
    const int choice = job->started++;
    job->answer.open(choice);
    Request request = job->request.for_choice(choice);
    // A GPU rounds by the batch anyway. On a CPU, a turn reads the last reply again, and no answer depends on the
    // cache.
    request.reuse_cache = on_gpu_;
    // The entry is made first, so that the generator never has a choice that `drop` cannot find.
    auto place = places_.extract(places_.emplace(-1, Place{job, choice}).first);
    place.key() = generator_.submit(std::move(request));
    places_.insert(std::move(place));
    job->running++;
}

void Scheduler::collect() {
    std::vector<Update> updates;
    fails_together([&] { updates = generator_.collect(); });
    for (Update& update : updates) {
        const auto place = places_.find(update.request);
        if (place == places_.end()) continue;  // another choice of its request has just failed
        fails_alone(place->second.job, [&] { deliver(std::move(update)); });
    }
}

void Scheduler::deliver(Update update) {
    const auto [job, choice] = places_.at(update.request);
    if (update.finish != Finish::NotYet) {
        places_.erase(update.request);
        job->running--;
        jobs_.splice(jobs_.end(), jobs_, job);  // so that requests take turns at a slot
    }
    if (job->answer.new_tokens() == 0 && !update.tokens.empty()) metrics_.first_token.add(job->age.seconds());
    job->answer.add(choice, std::move(update));
}

void Scheduler::write_answers() {
    for (auto next = jobs_.begin(); next != jobs_.end();) {
        const auto job = next++;
        if (fails_alone(job, [&] { job->answer.write(); }) || job->answer.unwritten() > 0) continue;
        metrics_.answered++;
        metrics_.whole_answer.add(job->age.seconds());
        drop(job, "answered");
    }
}

// ---- Endings

// Does work for one request. If that throws, it refuses and drops the request, and returns true.
template <class Work>
bool Scheduler::fails_alone(Jobs::iterator job, Work work) {
    try {
        work();
        return false;
    } catch (const std::exception& error) {
        device::synchronize();  // throws if the device itself has failed, which no request would survive
        refuse(job, as_api_error(error));
        return true;
    }
}

// A call of the generator is the work of all started choices, and if memory runs out their tokens are lost.
template <class Work>
void Scheduler::fails_together(Work work) {
    try {
        work();
    } catch (const std::bad_alloc& error) {
        while (!places_.empty()) refuse(places_.begin()->second.job, as_api_error(error));
    }
}

void Scheduler::refuse(Jobs::iterator job, const ApiError& error) {
    try {
        job->answer.refuse(error);
    } catch (const std::bad_alloc&) {  // the client learns of it by the cut connection
    }
    metrics_.failed++;
    drop(job, error.what());
}

void Scheduler::refuse_all(const ApiError& error) {
    while (!jobs_.empty()) refuse(jobs_.begin(), error);
}

void Scheduler::drop_abandoned() {
    std::vector<const HttpExchange*> exchanges;
    for (const Job& job : jobs_) exchanges.push_back(&job.answer.exchange());
    auto next = jobs_.begin();
    for (const bool has_gone : HttpExchange::clients_have_gone(exchanges)) {
        const auto job = next++;
        if (!has_gone) continue;
        metrics_.abandoned++;
        drop(job, "the client hung up");
    }
}

void Scheduler::drop(Jobs::iterator job, const char* outcome) {
    notice("%s: %" PRId64 " + %" PRId64 " tokens; %s", job->answer.id().c_str(), job->request.prompt_tokens(),
           job->answer.new_tokens(), outcome);
    for (auto place = places_.begin(); place != places_.end();) {
        const bool own = place->second.job == job;
        if (own) generator_.cancel(place->first);
        place = own ? places_.erase(place) : std::next(place);
    }
    jobs_.erase(job);
}

}  // namespace llmc
