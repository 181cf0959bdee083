#include "llmc/infer/request.h"

#include <algorithm>
#include <cmath>

#include "llmc/base/error.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {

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

}  // namespace llmc
