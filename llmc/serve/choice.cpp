#include "llmc/serve/choice.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "llmc/io/utf8.h"

namespace llmc {
namespace {

float log_sum_exp(const float* logits, int count) {
    const float most = *std::max_element(logits, logits + count);
    double sum = 0;
    for (int i = 0; i < count; i++) sum += std::exp(logits[i] - most);
    return most + static_cast<float>(std::log(sum));
}

// In falling order, the lowest id first on a tie.
std::vector<int> likeliest(const float* logits, int count, size_t wanted) {
    std::vector<int> ids;
    for (int id = 0; id < count && wanted > 0; id++) {
        if (ids.size() == wanted && !(logits[id] > logits[ids.back()])) continue;
        ids.insert(std::find_if(ids.begin(), ids.end(), [&](int other) { return logits[id] > logits[other]; }), id);
        if (ids.size() > wanted) ids.pop_back();
    }
    return ids;
}

}  // namespace

Choice::Choice(int index, Tokenizer tokenizer, int vocab_size, std::optional<int> logprobs)
    : index_(index), tokenizer_(std::move(tokenizer)), vocab_size_(vocab_size), logprobs_(logprobs) {}

// A token that is not whole characters is spelled as OpenAI does it: bytes:\xe2\x80.
std::string Choice::spelling(int id) const {
    if (id >= tokenizer_.vocab_size()) return format("token_id:%d", id);
    const std::string& bytes = tokenizer_.token_bytes(id);
    if (valid_utf8_length(bytes) == bytes.size()) return bytes;
    std::string escaped = "bytes:";
    for (const unsigned char byte : bytes) escaped += format("\\x%02x", byte);
    return escaped;
}

// The first token of a prompt has no logits.
void Choice::add_token(int id, const float* logits) {
    tokens_.push(spelling(id));
    offsets_.push(offset_);
    if (id < tokenizer_.vocab_size()) {
        for (const char byte : characters_.push(tokenizer_.token_bytes(id))) offset_ += !is_utf8_continuation(byte);
    }
    Json own, top;
    if (logits) {
        const float total = log_sum_exp(logits, vocab_size_);
        own = logits[id] - total;
        top = Json::object();
        for (const int other : likeliest(logits, vocab_size_, *logprobs_))
            top.set(spelling(other), logits[other] - total);
        top.set(spelling(id), own);
    }
    token_logprobs_.push(own);
    top_logprobs_.push(top);
}

void Choice::echo(const ApiRequest::Prompt& prompt, const std::vector<float>& logits) {
    text_ += prompt.text;
    if (!logprobs_) return;
    add_token(prompt.ids[0], nullptr);
    // A start token that was put before the text is not in it.
    if (offset_ > 0 && !starts_with(prompt.text, to_valid_utf8(tokenizer_.token_bytes(prompt.ids[0]))) &&
        tokenizer_.is_special(prompt.ids[0])) {
        offset_ = 0;
    }
    for (size_t i = 1; i < prompt.ids.size(); i++) add_token(prompt.ids[i], &logits[(i - 1) * vocab_size_]);
}

void Choice::add(const Update& update) {
    text_ += update.text;
    finish_ = update.finish;
    if (!logprobs_) return;
    const size_t shown = update.tokens.size() - (finish_ == Finish::EndOfText);
    for (size_t i = 0; i < shown; i++) add_token(update.tokens[i], &update.logits[i * vocab_size_]);
}

Json Choice::take() {
    const auto taken = [](Json& list) { return std::exchange(list, Json::array()); };
    Json logprobs, reason;
    if (logprobs_) {
        logprobs = Json::object();
        logprobs.set("tokens", taken(tokens_)).set("token_logprobs", taken(token_logprobs_));
        logprobs.set("top_logprobs", taken(top_logprobs_)).set("text_offset", taken(offsets_));
    }
    if (finished()) reason = finish_ == Finish::EndOfText || finish_ == Finish::StopString ? "stop" : "length";
    Json choice = Json::object();
    choice.set("index", index_).set("text", std::exchange(text_, ""));
    choice.set("logprobs", std::move(logprobs)).set("finish_reason", reason);
    return choice;
}

}  // namespace llmc
