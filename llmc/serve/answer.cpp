#include "llmc/serve/answer.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace llmc {
namespace {

// Writing pauses while this much waits for the client, and a whole answer of more than this goes out in parts. Not
// tuned: it is above nearly all answers, and small enough for every place in the queue to hold as much.
constexpr size_t kBufferBytes = 256 << 10;

// JSON has no such numbers, and a client would take null for a token that was not scored.
void check_finite(const std::vector<Logprobs>& positions) {
    const auto finite = [](const Logprobs::Token& token) { return std::isfinite(token.logprob); };
    for (const Logprobs& position : positions) {
        if (finite(position.token) && std::all_of(position.top.begin(), position.top.end(), finite)) continue;
        throw ApiError(500, "the model's logits for this request are not finite, so it has no log-probabilities");
    }
}

bool is_finished(const ChoicePart& part) { return part.finish != Finish::NotYet; }
bool has_news(const ChoicePart& part) { return is_finished(part) || !part.text.empty() || !part.logprobs.empty(); }

}  // namespace

Answer::Answer(const ApiRequest& request, std::unique_ptr<HttpExchange> exchange)
    : request_(request), exchange_(std::move(exchange)) {
    const Json heading = request.codec->new_heading();
    id_ = heading.at("id").string();
    heading_ = heading.dump();
    heading_.pop_back();
    heading_ += R"(,"choices":[)";
}

void Answer::open(int choice) {
    if (choice % request_.n == 0) prompt_logprobs_.reset();
    held_[choice] = {choice, true, prompt_logprobs_};
    opened_ = choice + 1;
}

void Answer::add(int choice, Update update) {
    check_finite(update.prompt_logprobs);
    check_finite(update.logprobs);
    ChoicePart& part = held_.at(choice);
    const bool is_first_of_prompt = choice % request_.n == 0;
    if (is_first_of_prompt && awaits_scores(part)) {  // the prompt's other choices share them, open yet or not
        const auto scores = std::make_shared<const std::vector<Logprobs>>(std::move(update.prompt_logprobs));
        const int end = choice + request_.n;
        for (auto entry = held_.find(choice); entry != held_.lower_bound(end); ++entry)
            entry->second.prompt_logprobs = scores;
        if (opened_ < end) prompt_logprobs_ = scores;
    }
    if (is_first_of_prompt) cached_tokens_ += update.cached_tokens;  // as usage counts each prompt once
    part.text += update.text;
    std::move(update.logprobs.begin(), update.logprobs.end(), std::back_inserter(part.logprobs));
    part.finish = update.finish;
    new_tokens_ += static_cast<int64_t>(update.tokens.size());
}

bool Answer::client_is_behind() const { return exchange_->unsent_bytes() >= kBufferBytes; }

bool Answer::awaits_scores(const ChoicePart& part) const {
    return request_.settings.score_prompt && part.opening && !part.prompt_logprobs;
}

// A whole answer lists its choices in order, and a stream takes them as they come.
bool Answer::can_write() const {
    if (held_.empty() || client_is_behind()) return false;
    if (!request_.stream) return is_finished(held_.begin()->second);
    return std::any_of(held_.begin(), held_.end(), [&](const auto& entry) {
        return !awaits_scores(entry.second) && (entry.second.opening || has_news(entry.second));
    });
}

void Answer::write() {
    if (request_.stream) {
        for (auto entry = held_.begin(); entry != held_.end() && !client_is_behind();) {
            ChoicePart& part = entry->second;
            if (awaits_scores(part)) {
                ++entry;
                continue;
            }
            const bool finished = is_finished(part);
            if (part.opening)
                write_event({part.index, std::exchange(part.opening, false), std::move(part.prompt_logprobs)});
            if (has_news(part)) write_event(std::exchange(part, {part.index, false}));
            written_ += finished;
            entry = finished ? held_.erase(entry) : std::next(entry);
        }
    } else {
        while (can_write()) write_first_choice();
    }
    if (unwritten() == 0) end();
}

void Answer::write_event(const ChoicePart& part) {
    const std::string choice = request_.codec->encode(request_, part);
    if (!choice.empty()) exchange_->send_event(heading_ + choice + "]}");
}

// The status stays open for as long as nothing has been sent, so the body is held back while it is small.
void Answer::write_first_choice() {
    body_ += written_ == 0 ? heading_ : ",";
    body_ += request_.codec->encode(request_, held_.begin()->second);
    held_.erase(held_.begin());
    written_++;
    if (body_.size() >= kBufferBytes && unwritten() > 0) exchange_->send_part(std::exchange(body_, {}));
}

void Answer::end() {
    const int64_t given = request_.prompt_tokens();
    Json usage = Json::object();
    usage.set("prompt_tokens", given).set("completion_tokens", new_tokens_).set("total_tokens", given + new_tokens_);
    usage.set("prompt_tokens_details", Json::object().set("cached_tokens", cached_tokens_));
    const std::string ending = R"(],"usage":)" + usage.dump() + "}";
    if (request_.stream) {
        if (request_.stream_usage) exchange_->send_event(heading_ + ending);
        exchange_->send_event("[DONE]");
        exchange_->end();
    } else if (exchange_->streaming()) {
        exchange_->send_part(body_ + ending + "\n");
        exchange_->end();
    } else {
        exchange_->respond(200, body_ + ending);
    }
}

void Answer::refuse(const ApiError& error) {
    held_.clear();  // first, as memory may be what ran out
    std::string().swap(body_);
    if (!exchange_->streaming()) {
        exchange_->respond(error.status, error.json());
    } else if (request_.stream) {
        exchange_->send_event(error.json());
        exchange_->end();
    }
}

}  // namespace llmc
