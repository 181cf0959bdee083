// What a Generator is asked for, and what it answers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llmc/gpt2.h"
#include "llmc/infer/logits_processors.h"

namespace llmc {

struct Request {
    std::vector<int> prompt;  // at least one token
    int max_tokens = 256;
    SamplingRule rule;
    std::vector<int> stop_tokens;
    std::vector<std::string> stop_strings;
    bool slide = false;        // go on past a full context with its newer half, and accept the end of a longer prompt
    bool keep_logits = false;  // slower on a GPU, where it costs a wait for each token
    // Asks for each new token's Logprobs, with this many of the likeliest. It costs the same wait.
    std::optional<int> top_logprobs{};
    bool score_prompt = false;  // and for those of the prompt's tokens
    // Lets it reuse keys and values that decoding steps computed, and so its logits may round otherwise. Without pages,
    // it goes on from what its slot's last request left, as far as they start alike. With pages, any request shares
    // prompts, and those that set this share drawn tokens too.
    bool reuse_cache = false;
    // The new text stands alone, as a chat's reply does, so it loses the space that a SentencePiece-style tokenizer
    // puts before a text.
    bool starts_text = false;
    LogitsProcessors processors{};  // unless they are neutral, they too cost a wait for each token
};

// The generator state for a user's seed: nearby seeds give unrelated draws, and 0 is allowed.
uint64_t rng_from_seed(uint64_t seed);
// The positions that a request can fill, if the context allows.
int64_t positions_wanted(const Request& request);
// Throws if a decoder of this capacity cannot run the request.
void check_request(const Request& request, const ModelConfig& config, int capacity);

enum class Finish { NotYet, EndOfText, StopString, MaxTokens, ContextFull };
const char* name_of(Finish finish);

// The log-probabilities at one position, before penalties and temperature. They are not finite if the model overflowed.
struct Logprobs {
    struct Token {
        int id;
        float logprob;
    };
    Token token;             // the one that stands there
    std::vector<Token> top;  // the likeliest first, and the lowest id on a tie
};

// The log-softmax of V logits, at `id` and at the `wanted` likeliest.
Logprobs logprobs_of(int id, const float* logits, int V, size_t wanted);

// What one step added to one request.
struct Update {
    int64_t request;            // as `submit` returned it
    std::vector<int> tokens;    // a stop token is the last of them
    std::string text;           // whole UTF-8 characters, without the stop token or stop string
    std::vector<float> logits;  // (tokens,V), if they are kept
    Finish finish = Finish::NotYet;
    std::vector<Logprobs> logprobs{};  // of `tokens`, if asked for
    // Of the prompt's tokens but the first, if asked for. They come in an update of their own, before any token.
    std::vector<Logprobs> prompt_logprobs{};
    int cached_tokens = 0;  // with the first token: those of the prompt that came from the cache
};

}  // namespace llmc
