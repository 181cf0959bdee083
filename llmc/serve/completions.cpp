#include "llmc/serve/completions.h"

#include <cinttypes>
#include <ctime>
#include <random>

#include "llmc/io/notice.h"
#include "llmc/io/progress.h"

namespace llmc {
namespace {

bool scores_prompt(const ApiRequest& request) { return request.echo && request.logprobs; }

int64_t prompt_tokens(const ApiRequest& request) {
    int64_t count = 0;
    for (const ApiRequest::Prompt& prompt : request.prompts) count += static_cast<int64_t>(prompt.ids.size());
    return count;
}

// Scoring a prompt holds its logits three times: in the back end, on their way, and as the result.
size_t scoring_bytes(const Model& model, int T) {
    const size_t weights = model.params.size() * size_of(model.params.dtype());
    const size_t logits = sizeof(float) * T * model.config.padded_vocab_size;
    return memory_needed(model.config, BatchPlan{1, T}) - weights + 2 * logits;
}

}  // namespace

Completions::Completions(const ServedModel& served, Model& model, int slots, int queue)
    : served_(served),
      model_(model),
      slots_(slots),
      queue_(queue),
      generator_(model, served.loaded.tokenizer(), {slots, served.context}) {
    if (device::info().backend != "cpu") generator_.warm_up();
}

int Completions::unfinished_choices() const {
    int count = 0;
    for (const Job& job : jobs_) count += job.request.choices() - job.finished;
    return count;
}

void Completions::check_room(const ApiRequest& request) const {
    const int room = slots_ + queue_;
    if (request.choices() > room) {
        throw ApiError(400, format("the prompts times n are %d, and this server holds %d", request.choices(), room),
                       "n");
    }
    if (unfinished_choices() + request.choices() > room) {
        throw ApiError(429, format("all %d slots and %d places in the queue are taken; try again", slots_, queue_), "",
                       "rate_limit_exceeded");
    }
    if (!scores_prompt(request)) return;
    size_t longest = 0;
    for (const ApiRequest::Prompt& prompt : request.prompts) longest = std::max(longest, prompt.ids.size());
    if (const size_t needed = scoring_bytes(model_, static_cast<int>(longest)); needed > device::free_bytes()) {
        throw ApiError(400,
                       format("echo with logprobs needs %s for a prompt of %zu tokens, which is more than is free",
                              format_bytes(needed).c_str(), longest),
                       "prompt");
    }
}

void Completions::start(ApiRequest request, std::unique_ptr<HttpExchange> exchange) {
    std::random_device random;
    const std::string id = format("cmpl-%08x%08x", random(), random());
    jobs_.push_back({std::move(request), std::move(exchange), id, std::time(nullptr), {}});
}

std::vector<float> Completions::prompt_logits(std::vector<int> ids) {
    ids.pop_back();
    if (ids.empty()) return {};
    return Runner(model_, {1, static_cast<int>(ids.size())}).logits(ids.data());
}

void Completions::submit_next_prompt(Jobs::iterator job) {
    const ApiRequest& request = job->request;
    const ApiRequest::Prompt& prompt = request.prompts[job->choices.size() / request.n];
    const std::vector<float> logits = scores_prompt(request) ? prompt_logits(prompt.ids) : std::vector<float>();
    for (int i = 0; i < request.n; i++) {
        const auto index = static_cast<int>(job->choices.size());
        Choice& choice =
            job->choices.emplace_back(index, served_.loaded.tokenizer(), model_.config.vocab_size, request.logprobs);
        if (request.echo) choice.echo(prompt, logits);
        send_news(*job, choice);
        places_[generator_.submit(request.for_choice(index))] = {job, index};
    }
}

void Completions::drop_abandoned() {
    for (auto job = jobs_.begin(); job != jobs_.end();) {
        job = job->exchange->client_has_gone() ? drop(job, "the client hung up") : std::next(job);
    }
}

void Completions::advance() {
    drop_abandoned();
    bool may_score = true;  // one prompt between tokens, so that a long list does not hold up the other requests
    for (auto job = jobs_.begin(); job != jobs_.end(); ++job) {
        while (static_cast<int>(job->choices.size()) < job->request.choices() &&
               (!scores_prompt(job->request) || std::exchange(may_score, false))) {
            submit_next_prompt(job);
        }
    }
    for (const Update& update : generator_.step()) deliver(update);
}

void Completions::deliver(const Update& update) {
    const auto [job, index] = places_.at(update.request);
    Choice& choice = job->choices[index];
    choice.add(update);
    job->new_tokens += static_cast<int64_t>(update.tokens.size());
    send_news(*job, choice);
    if (!choice.finished()) return;
    places_.erase(update.request);
    if (++job->finished < job->request.choices()) return;

    HttpExchange& exchange = *job->exchange;
    Json choices = Json::array();
    if (job->request.stream) {
        if (job->request.stream_usage) exchange.send_event(answer(*job, choices, true).dump());
        exchange.send_event("[DONE]");
        exchange.end_events();
    } else {
        for (Choice& whole : job->choices) choices.push(whole.take());
        exchange.respond(200, answer(*job, std::move(choices), true).dump());
    }
    drop(job, "answered");
}

void Completions::send_news(Job& job, Choice& choice) {
    if (!job.request.stream || !choice.has_news()) return;
    job.exchange->send_event(answer(job, Json::array().push(choice.take()), false).dump());
}

Json Completions::answer(const Job& job, Json choices, bool with_usage) const {
    Json json = Json::object();
    json.set("id", job.id).set("object", "text_completion").set("created", job.created).set("model", served_.name);
    json.set("choices", std::move(choices));
    if (!with_usage) return json;
    const int64_t given = prompt_tokens(job.request);
    json.set("usage", Json::object()
                          .set("prompt_tokens", given)
                          .set("completion_tokens", job.new_tokens)
                          .set("total_tokens", given + job.new_tokens));
    return json;
}

Completions::Jobs::iterator Completions::drop(Jobs::iterator job, const char* outcome) {
    notice("%s: %" PRId64 " + %" PRId64 " tokens; %s", job->id.c_str(), prompt_tokens(job->request), job->new_tokens,
           outcome);
    for (auto place = places_.begin(); place != places_.end();) {
        if (place->second.job != job) {
            ++place;
            continue;
        }
        generator_.cancel(place->first);
        place = places_.erase(place);
    }
    return jobs_.erase(job);
}

void Completions::refuse_all(const ApiError& error) {
    for (auto job = jobs_.begin(); job != jobs_.end(); job = drop(job, error.what())) {
        HttpExchange& exchange = *job->exchange;
        if (exchange.streaming()) {
            exchange.send_event(error.json());
            exchange.end_events();
        } else {
            exchange.respond(error.status, error.json());
        }
    }
}

}  // namespace llmc
