#include "llmc/infer/generator.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// A wait for a GPU costs tens of microseconds and a step 200 or more. Chosen by that estimate, not tuned: longer runs
// waste more steps after a sequence ends.
constexpr int kGpuStepsPerCall = 32;

// Scoring a prompt's token takes the host an exponential for each token id, so a call that others wait for scores only
// this many. Not tuned: by that estimate it is 15 ms for a vocabulary of 50,000.
constexpr int kScoredPerCall = 64;

constexpr SamplingRule kGreedy{0};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

bool needs_logits(const Request& request) {
    return request.keep_logits || request.top_logprobs || !request.processors.are_neutral();
}

}  // namespace

Generator::Generator(const Model& model, Tokenizer tokenizer, const DecoderPlan& plan, int steps_per_call)
    : config_(model.config),
      tokenizer_(std::move(tokenizer)),
      plan_(plan),
      steps_per_call_(steps_per_call > 0                ? steps_per_call
                      : device::info().backend == "cpu" ? 1
                                                        : kGpuStepsPerCall),
      decoder_(model, plan),
      pool_(plan.pages),
      cached_(plan.slots) {}

void Generator::warm_up() {
    cached_.assign(plan_.slots, {});
    pool_.forget();
    decoder_.warm_up();
}

int64_t Generator::submit(Request request) {
    check_request(request, config_, plan_.capacity);
    std::vector<int> context = std::move(request.prompt);
    const int kept = static_cast<int>(std::min<size_t>(context.size(), plan_.capacity));
    context.erase(context.begin(), context.end() - kept);
    StopFilter stops(request.stop_strings);
    const SamplingRule rule = request.rule;
    waiting_.push_back(
        {submitted_, std::move(request), std::move(stops), Utf8Stream(), std::move(context), rule, kept - 1});
    return submitted_++;
}

// The device works in order, so pages may be given away while a call that uses them is still running.
void Generator::cancel(int64_t request) {
    const auto is_it = [&](const Job& job) { return job.id == request; };
    waiting_.remove_if(is_it);
    if (const auto job = std::find_if(running_.begin(), running_.end(), is_it); job != running_.end()) {
        if (call_) std::replace(call_->jobs.begin(), call_->jobs.end(), &*job, static_cast<Job*>(nullptr));
        leave(job);
    }
    const auto is_its = [&](const Update& update) { return update.request == request; };
    updates_.erase(std::remove_if(updates_.begin(), updates_.end(), is_its), updates_.end());
}

// ---- Slots and pages

// Gives up all that it has in the cache.
void Generator::rewind(Job& job) {
    pool_.release(job.held);
    job.position = 0, job.decoding = false;
    job.scores.clear();
}

// Enough for its context and one more call. They are taken for a whole prompt at once, so reading never lacks any.
bool Generator::reserve_pages(Job& job) {
    if (plan_.pages == 0) return true;
    if (job.held.pages.empty()) {
        job.held.prefix = job.request.reuse_cache;
        match_prefix(job);
    }
    const size_t before = job.held.pages.size();
    const int64_t wanted = static_cast<int64_t>(job.context.size()) + steps_per_call_;
    if (!pool_.grow(job.held, static_cast<int>(std::min<int64_t>(wanted, plan_.capacity)))) return false;
    if (job.decoding && job.held.pages.size() > before) decoder_.set_pages(job.slot, job.held.pages);
    return true;
}

// When pages run out, the youngest request is preempted: it goes back to the head of the queue, and later computes its
// context again. The pool holds any one sequence, so the oldest always goes on.
void Generator::keep_running() {
    for (Job& job : running_) {
        if (job.position < plan_.capacity) continue;
        job.context.erase(job.context.begin(), job.context.end() - ceil_div(plan_.capacity, 2));  // it slides
        job.prompt_end = static_cast<int>(job.context.size()) - 1;
        rewind(job);
    }
    for (auto job = running_.begin(); job != running_.end(); ++job) {
        while (!reserve_pages(*job)) {
            const auto youngest = std::prev(running_.end());
            rewind(*youngest);
            if (youngest->request.reuse_cache) youngest->prompt_end = static_cast<int>(youngest->context.size()) - 1;
            counts_.preemptions++;
            const bool is_itself = youngest == job;
            waiting_.splice(waiting_.begin(), running_, youngest);
            if (is_itself) return;
        }
    }
}

void Generator::admit() {
    if (waiting_.empty()) return;
    std::vector<bool> taken(plan_.slots);
    for (const Job& job : running_) taken[job.slot] = true;
    while (!waiting_.empty() && running() < plan_.slots) {
        Job& job = waiting_.front();
        if (job.request.max_tokens == 0 && !job.request.score_prompt) {
            updates_.push_back({job.id, {}, "", {}, Finish::MaxTokens});
            waiting_.pop_front();
            continue;
        }
        // A page is left for each running request, or this one would soon be preempted.
        job.cached = 0;
        if (!reserve_pages(job) || (plan_.pages > 0 && pool_.size() - pool_.in_use() < running() &&
                                    pool_.size() < int64_t{running() + 1} * plan_.pages_per_slot())) {
            return rewind(job);
        }
        job.slot = static_cast<int>(std::find(taken.begin(), taken.end(), false) - taken.begin());
        taken[job.slot] = true;
        const std::vector<int> left = std::exchange(cached_[job.slot], {});
        if (plan_.pages == 0 && job.request.reuse_cache && !job.request.score_prompt) {
            const auto same = std::mismatch(left.begin(), left.end(), job.context.begin(), job.context.end() - 1);
            job.cached = job.position = static_cast<int>(same.first - left.begin());
        }
        running_.splice(running_.end(), waiting_, waiting_.begin());
    }
}

// Skips what the prefix cache has of its prompt. Scores need every position's logits, which no cache keeps.
void Generator::match_prefix(Job& job) {
    if (!shares_pages_ || job.request.score_prompt) return;
    const int skipped = std::max(pool_.match(job.held, job.context, job.prompt_end) - job.position, 0);
    job.position += skipped;
    job.cached += skipped;
}

Generator::Jobs::iterator Generator::leave(Jobs::iterator job) {
    if (plan_.pages == 0 && job->request.reuse_cache) {
        cached_[job->slot].assign(job->context.begin(), job->context.begin() + job->position);
    }
    pool_.release(job->held);
    return running_.erase(job);
}

// ---- What goes into a call

// Its pages are published before they are computed, since a part sees those that come before it in the same call. That
// is how requests that arrive together compute their common prefix once.
void Generator::add_part(Call& call, Job& job, int room) {
    const int end = job.position + std::min(job.unread(), room);
    Decoder::PromptPart& part =
        call.parts.emplace_back(Decoder::PromptPart{job.slot, job.context.data(), job.position, end});
    if (job.request.score_prompt) {
        part.on_logits = [&job, V = config_.vocab_size](const float* logits) {
            const int next = job.context[job.scores.size() + 1];
            job.scores.push_back(logprobs_of(next, logits, V, job.request.top_logprobs.value_or(0)));
        };
    }
    if (plan_.pages > 0) decoder_.set_pages(job.slot, job.held.pages);
    if (shares_pages_) pool_.publish(job.held, job.context, end);
    call.prompt_rows += end - job.position;
    job.position = end;
    job.decoding = job.unread() == 0;
}

// Prompts are read in the order of their arrival. But so that a long one does not hold up short ones, up to half of the
// budget goes first to the shortest, if they end within it.
void Generator::add_prompts(Call& call, bool shared_with_steps) {
    std::vector<Job*> oldest_first;
    for (Job& job : running_) {
        if (!job.decoding) match_prefix(job), oldest_first.push_back(&job);
    }
    std::vector<Job*> shortest_first = oldest_first;
    std::stable_sort(shortest_first.begin(), shortest_first.end(),
                     [](const Job* a, const Job* b) { return a->unread() < b->unread(); });
    const int budget = decoder_.prompt_room(shared_with_steps ? running() : 0);
    int scored_room = shared_with_steps && running() > 1 ? kScoredPerCall : budget;
    const auto offer = [&](Job& job, int room, bool whole) {
        if (job.decoding) return;
        match_prefix(job);
        if (job.request.score_prompt) room = std::min(room, scored_room);
        if (job.unread() > room && (whole || room == 0)) return;
        if (job.request.score_prompt) scored_room -= std::min(job.unread(), room);
        add_part(call, job, room);
    };
    for (Job* job : shortest_first) offer(*job, budget / 2 - call.prompt_rows, true);
    for (Job* job : oldest_first) {
        // Without pages, a prompt that has a pass to itself takes faster kernels, so it waits for one.
        offer(*job, budget - call.prompt_rows, plan_.pages == 0 && call.prompt_rows > 0);
    }
}

void Generator::add_sequences(Call& call) {
    call.steps = steps_per_call_;
    bool any_has_drawn = false, any_reads = false;
    for (Job& job : running_) {
        any_reads |= !job.decoding;
        if (!job.decoding || job.request.max_tokens == 0) continue;
        any_has_drawn |= job.drawn > 0;
        const bool drops_draw = job.replays() || !job.request.processors.are_neutral();
        call.sequences.push_back({job.slot, job.position, job.context[job.position], drops_draw ? kGreedy : job.rule});
        call.jobs.push_back(&job);
        const int wanted = job.replays() || needs_logits(job.request) ? 1 : job.request.max_tokens - job.drawn;
        call.steps = std::min({call.steps, wanted, plan_.capacity - job.position});
    }
    // More steps would hold up the rest of a prompt, or the first tokens that are all that anyone waits for.
    if (any_reads || (!any_has_drawn && !call.parts.empty())) call.steps = 1;
}

void Generator::start_call(bool with_steps) {
    keep_running();
    admit();
    Call call{now()};
    std::vector<int64_t> reading;
    for (const Job& job : running_) {
        if (!job.decoding) reading.push_back(job.id);
    }
    try {
        add_prompts(call, with_steps);
        if (with_steps) add_sequences(call);
        if (call.parts.empty() && call.sequences.empty()) return;
        decoder_.launch(call.sequences, call.steps, call.parts);
    } catch (...) {  // pages that were published may not have been computed
        for (const int64_t id : reading) cancel(id);
        cached_.assign(plan_.slots, {});
        pool_.forget();
        throw;
    }
    call_ = std::move(call);
    for (auto job = running_.begin(); job != running_.end();) {
        const bool ends = job->decoding && job->request.max_tokens == 0;
        if (job->decoding && std::exchange(job->request.score_prompt, false)) {
            updates_.push_back(
                {job->id, {}, "", {}, ends ? Finish::MaxTokens : Finish::NotYet, {}, std::move(job->scores)});
        }
        job = ends ? leave(job) : std::next(job);
    }
}

// ---- What comes out of it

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

// `tokens` are those that its row of the call drew.
void Generator::advance(Job& job, const Call& call, int row, const int* tokens) {
    const Request& request = job.request;
    counts_.positions_read += call.steps * (int64_t{2} * job.position + call.steps + 1) / 2;
    if (job.replays()) {
        job.position++;
        return;
    }
    Update& update = updates_.emplace_back(Update{job.id, {}, "", {}});
    if (job.drawn == 0) counts_.cached_tokens += update.cached_tokens = job.cached;
    // If they are needed, there was one step.
    std::vector<float> logits = needs_logits(request) ? decoder_.logits(row) : std::vector<float>();
    if (request.processors.are_neutral()) {
        job.rule = call.sequences[row].rule;
        for (int i = 0; i < call.steps && update.finish == Finish::NotYet; i++) accept(job, tokens[i], update);
    } else {  // the newest token has not been through the model, so it can be replaced
        const int token = draw_on_host(logits, request.processors, job.rule, job.context, job.times_drawn);
        job.times_drawn[token]++;
        accept(job, token, update);
    }
    job.position = static_cast<int>(job.context.size()) - 1;
    if (const std::optional<int> top = request.top_logprobs) {
        update.logprobs.push_back(logprobs_of(update.tokens[0], logits.data(), config_.vocab_size, *top));
    }
    if (request.keep_logits) update.logits = std::move(logits);
    if (shares_pages_ && request.reuse_cache) pool_.publish(job.held, job.context, job.position);
    if (update.finish == Finish::NotYet) return;
    leave(std::find_if(running_.begin(), running_.end(), [&](const Job& other) { return &other == &job; }));
}

void Generator::finish_call() {
    if (!call_) return;
    Call call = std::move(*call_);
    call_.reset();
    const std::vector<int> tokens = decoder_.collect(call.sequences);
    for (size_t row = 0; row < call.jobs.size(); row++) {
        if (call.jobs[row]) advance(*call.jobs[row], call, static_cast<int>(row), &tokens[row * call.steps]);
    }
    const double seconds = now() - call.began, rows = call.prompt_rows + static_cast<double>(tokens.size());
    const double prefill_seconds = rows > 0 ? seconds * call.prompt_rows / rows : 0;
    counts_.prefill_tokens += call.prompt_rows;
    counts_.prefill_seconds += prefill_seconds;
    if (tokens.empty()) return;
    counts_.steps += call.steps;
    counts_.decode_seconds += seconds - prefill_seconds;
}

void Generator::launch() {
    finish_call();
    start_call(true);
}

std::vector<Update> Generator::collect() {
    finish_call();
    return std::exchange(updates_, {});
}

std::vector<Update> Generator::fill_slots() {
    finish_call();
    for (start_call(false); call_; start_call(false)) finish_call();
    return collect();
}

std::vector<Update> Generator::step() {
    updates_ = fill_slots();
    launch();
    return collect();
}

}  // namespace llmc
