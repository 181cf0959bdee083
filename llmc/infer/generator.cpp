#include "llmc/infer/generator.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// A wait for a GPU costs tens of microseconds and a step 200 or more. Chosen by that estimate, not tuned: longer runs
// waste more steps after a sequence ends.
constexpr int kGpuStepsPerCall = 32;

// The tokens of a prompt that take as long as one decoding step. The CPU's was measured with SmolLM2-135M on one core.
// The GPU's is an estimate, from an H100's arithmetic and bandwidth.
constexpr size_t kCpuTokensPerStep = 12, kGpuTokensPerStep = 200;

constexpr SamplingRule kGreedy{0};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

template <class Jobs, class Predicate>
void erase_where(Jobs& jobs, Predicate predicate) {
    jobs.erase(std::remove_if(jobs.begin(), jobs.end(), predicate), jobs.end());
}

// The log-softmax of V logits, at `id` and at the `wanted` likeliest.
Logprobs logprobs_of(int id, const float* logits, int V, size_t wanted) {
    const float most = *std::max_element(logits, logits + V);
    double sum = 0;
    for (int i = 0; i < V; i++) sum += std::exp(logits[i] - most);
    const double log_total = most + std::log(sum);

    std::vector<int> top;
    for (int i = 0; i < V && wanted > 0; i++) {
        if (top.size() == wanted && !(logits[i] > logits[top.back()])) continue;
        top.insert(std::find_if(top.begin(), top.end(), [&](int other) { return logits[i] > logits[other]; }), i);
        if (top.size() > wanted) top.pop_back();
    }
    const auto token = [&](int i) { return Logprobs::Token{i, static_cast<float>(logits[i] - log_total)}; };
    Logprobs result{token(id), std::vector<Logprobs::Token>(top.size())};
    std::transform(top.begin(), top.end(), result.top.begin(), token);
    return result;
}

bool needs_logits(const Request& request) {
    return request.keep_logits || request.top_logprobs || !request.processors.are_neutral();
}

}  // namespace

// One step of SplitMix64.
uint64_t rng_from_seed(uint64_t seed) {
    uint64_t x = seed + 0x9E3779B97F4A7C15ULL;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return std::max<uint64_t>(x ^ (x >> 31), 1);
}

// The last token drawn never enters the cache.
int64_t positions_wanted(const Request& request) {
    return static_cast<int64_t>(request.prompt.size()) + std::max(request.max_tokens - 1, 0);
}

void check_request(const Request& request, const ModelConfig& config, int capacity) {
    if (request.prompt.empty()) fail("a prompt needs at least one token");
    if (!request.slide && request.prompt.size() > static_cast<size_t>(capacity)) {
        fail("the prompt has %zu tokens, and the context holds %d", request.prompt.size(), capacity);
    }
    for (const int id : request.prompt) {
        if (id < 0 || id >= config.vocab_size)
            fail("the prompt has the id %d; the model has %d tokens", id, config.vocab_size);
    }
    const SamplingRule& rule = request.rule;
    if (!(rule.temperature >= 0) || std::isinf(rule.temperature)) fail("the temperature must be 0 or more");
    if (!(rule.top_p > 0 && rule.top_p <= 1)) fail("top-p must be above 0 and at most 1");
    if (rule.top_k < 0 || request.max_tokens < 0) fail("top-k and the number of tokens must not be negative");
    if (request.top_logprobs.value_or(0) < 0) fail("the number of likeliest tokens must not be negative");
    request.processors.check(config.vocab_size);
    if (rule.rng == 0) fail("the sampler's state must not be 0");
    for (const std::string& stop : request.stop_strings) {
        if (stop.empty() || to_valid_utf8(stop) != stop) fail("a stop string must be UTF-8 text, and not empty");
    }
}

const char* name_of(Finish finish) {
    constexpr const char* kNames[] = {"not_yet", "end_of_text", "stop_string", "max_tokens", "context_full"};
    return kNames[static_cast<int>(finish)];
}

Generator::Generator(const Model& model, Tokenizer tokenizer, const DecoderPlan& plan, int steps_per_call)
    : config_(model.config),
      tokenizer_(std::move(tokenizer)),
      plan_(plan),
      steps_per_call_(steps_per_call > 0                ? steps_per_call
                      : device::info().backend == "cpu" ? 1
                                                        : kGpuStepsPerCall),
      decoder_(model, plan),
      cached_(plan.slots) {}

void Generator::warm_up() {
    constexpr int kTokens = 4, kSteps = 2;
    if (plan_.capacity < kTokens + kSteps) return;
    cached_.assign(plan_.slots, {});
    std::vector<Sequence> sequences;
    for (int slot = 0; slot < plan_.slots; slot++) {
        sequences.push_back(decoder_.prefill(slot, std::vector<int>(slot == 0 ? kTokens : 1), {}));
    }
    decoder_.extend(sequences, kSteps);
}

int64_t Generator::submit(Request request) {
    check_request(request, config_, plan_.capacity);
    StopFilter stops(request.stop_strings);
    waiting_.push_back({submitted_, std::move(request), std::move(stops), Utf8Stream(), {}, {}});
    return submitted_++;
}

void Generator::cancel(int64_t request) {
    const auto is_it = [&](const Job& job) { return job.id == request; };
    erase_where(waiting_, is_it);
    if (const auto job = std::find_if(running_.begin(), running_.end(), is_it); job != running_.end()) leave_slot(*job);
    erase_where(running_, is_it);
}

// Its newest token has not been through the model.
void Generator::leave_slot(const Job& job) {
    if (job.request.reuse_cache) cached_[job.sequence.slot].assign(job.context.begin(), job.context.end() - 1);
}

// A prefill starts at position 0, so what follows the cached tokens goes in by decoding steps, whose draws are dropped.
bool Generator::resume_from_cache(Job& job, int slot) {
    const std::vector<int> cached = std::exchange(cached_[slot], {});
    const std::vector<int>& prompt = job.context;
    if (!job.request.reuse_cache || job.request.score_prompt || prompt.size() > static_cast<size_t>(plan_.capacity)) {
        return false;
    }
    const int T = static_cast<int>(prompt.size()) - 1;
    const int same = static_cast<int>(
        std::mismatch(cached.begin(), cached.end(), prompt.begin(), prompt.end() - 1).first - cached.begin());
    const size_t tokens_per_step = device::info().backend == "cpu" ? kCpuTokensPerStep : kGpuTokensPerStep;
    if (same == 0 || (T - same) * tokens_per_step > static_cast<size_t>(T)) return false;

    const double began = now();
    for (int position = same; position < T; position++) {
        std::vector<Sequence> one{{slot, position, prompt[position], kGreedy}};
        decoder_.extend(one, 1);
    }
    job.sequence = {slot, T, prompt.back(), job.request.rule};
    counts_.prefill_seconds += now() - began;
    counts_.prefill_tokens += T - same;
    counts_.cached_tokens += same;
    return true;
}

void Generator::prefill(Job& job, int slot, const SamplingRule& rule, size_t newest_tokens,
                        std::vector<Logprobs>* scores) {
    job.context.erase(job.context.begin(), job.context.end() - std::min(newest_tokens, job.context.size()));
    const double began = now();
    const Decoder::LogitsVisitor score_next = [&](const float* logits) {
        const int next = job.context[scores->size() + 1];
        scores->push_back(logprobs_of(next, logits, config_.vocab_size, job.request.top_logprobs.value_or(0)));
    };
    job.sequence = decoder_.prefill(slot, job.context, rule, scores ? score_next : nullptr);
    device::synchronize();
    counts_.prefill_seconds += now() - began;
    counts_.prefill_tokens += job.sequence.position;
}

std::vector<Update> Generator::fill_slots() {
    std::vector<Update> updates;
    std::vector<bool> taken(plan_.slots);
    for (Job& job : running_) {
        taken[job.sequence.slot] = true;
        if (job.sequence.position == plan_.capacity) {
            prefill(job, job.sequence.slot, job.sequence.rule, ceil_div(plan_.capacity, 2));
        }
    }
    for (int slot = 0; slot < plan_.slots && !waiting_.empty(); slot++) {
        if (taken[slot]) continue;
        Job job = std::move(waiting_.front());
        waiting_.pop_front();
        job.context = std::move(job.request.prompt);
        const bool draws = job.request.max_tokens > 0, scores = job.request.score_prompt;
        Update first{job.id, {}, "", {}, draws ? Finish::NotYet : Finish::MaxTokens};
        if ((draws || scores) && !resume_from_cache(job, slot))
            prefill(job, slot, job.request.rule, plan_.capacity, scores ? &first.prompt_logprobs : nullptr);
        if (!draws || scores) updates.push_back(std::move(first));
        if (draws) running_.push_back(std::move(job));
    }
    return updates;
}

int Generator::steps_that_fit() const {
    int steps = steps_per_call_;
    for (const Job& job : running_) {
        const int wanted = needs_logits(job.request) ? 1 : job.request.max_tokens - job.drawn;
        steps = std::min({steps, wanted, plan_.capacity - job.sequence.position});
    }
    return steps;
}

void Generator::accept(Job& job, int token, Update& update) {
    const Request& request = job.request;
    job.drawn++;
    counts_.new_tokens++;
    job.context.push_back(token);
    update.tokens.push_back(token);
    if (std::count(request.stop_tokens.begin(), request.stop_tokens.end(), token) > 0) {
        update.finish = Finish::EndOfText;
    } else {
        // A model may have spare rows beyond its tokenizer, and those spell nothing.
        if (token < tokenizer_.vocab_size()) {
            std::string_view bytes = tokenizer_.token_bytes(token);
            if (request.starts_text && job.drawn == 1) bytes = tokenizer_.without_prefix_space(bytes);
            update.text += job.stops.push(job.characters.push(bytes));
        }
        if (!request.slide && job.context.size() > static_cast<size_t>(plan_.capacity))
            update.finish = Finish::ContextFull;
        if (job.drawn == request.max_tokens) update.finish = Finish::MaxTokens;
    }
    if (update.finish != Finish::NotYet) {
        update.text += job.stops.push(job.characters.finish());
        update.text += job.stops.finish();
    }
    if (job.stops.stopped()) update.finish = Finish::StopString;
}

std::vector<Update> Generator::step() {
    std::vector<Update> updates = fill_slots();
    if (running_.empty()) return updates;

    const double began = now();
    const int steps = steps_that_fit();
    std::vector<Sequence> sequences;
    for (const Job& job : running_) {
        sequences.push_back(job.sequence);
        if (!job.request.processors.are_neutral())
            sequences.back().rule = kGreedy;  // the cheapest, as its draw is dropped
        counts_.positions_read += steps * (int64_t{2} * job.sequence.position + steps + 1) / 2;
    }
    std::vector<int> tokens = decoder_.extend(sequences, steps);

    std::vector<Job> going_on;
    for (size_t row = 0; row < running_.size(); row++) {
        Job& job = running_[row];
        const Request& request = job.request;
        // If they are needed, there was one step.
        std::vector<float> logits =
            needs_logits(request) ? decoder_.logits(static_cast<int>(row)) : std::vector<float>();
        if (!request.processors
                 .are_neutral()) {  // the newest token has not been through the model, so it can be replaced
            tokens[row] = draw_on_host(logits, request.processors, job.sequence.rule, job.context, job.times_drawn);
            job.times_drawn[tokens[row]]++;
            sequences[row].token = tokens[row];
            sequences[row].rule = job.sequence.rule;
        }
        job.sequence = sequences[row];
        Update update{job.id, {}, "", {}};
        for (int i = 0; i < steps && update.finish == Finish::NotYet; i++) accept(job, tokens[row * steps + i], update);
        if (const std::optional<int> top = request.top_logprobs) {
            update.logprobs.push_back(logprobs_of(update.tokens[0], logits.data(), config_.vocab_size, *top));
        }
        if (request.keep_logits) update.logits = std::move(logits);
        if (update.finish == Finish::NotYet) {
            going_on.push_back(std::move(job));
        } else {
            leave_slot(job);
        }
        updates.push_back(std::move(update));
    }
    running_ = std::move(going_on);
    counts_.steps += steps;
    counts_.decode_seconds += now() - began;
    return updates;
}

}  // namespace llmc
