// The generation engine: requests wait for a slot of one Decoder, run together, and give it up as they end.
// What a request produces does not depend on the others. For use by one thread at a time.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llmc/gpt2.h"
#include "llmc/infer/logits_processors.h"
#include "llmc/infer/stop_filter.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/tokenizer.h"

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
    // Goes on from what its slot's last request left in the cache, if the prompts start alike and that is quicker. The
    // logits may then round otherwise.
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
};

struct GenerationCounts {
    int64_t prefill_tokens = 0, new_tokens = 0;
    int64_t steps = 0, positions_read = 0;  // passes over the weights, and cached positions that they attended to
    double prefill_seconds = 0, decode_seconds = 0;
    int64_t cached_tokens = 0;  // of prompts, which were not computed again
};

class Generator {
  public:
    // `steps_per_call` tokens are drawn between waits for the device; 0 picks what suits the back end.
    Generator(const Model& model, Tokenizer tokenizer, const DecoderPlan& plan, int steps_per_call = 0);

    // Runs the kernels once, so that loading them is not charged to the first request. Call it while idle.
    void warm_up();
    // Requests are numbered from 0, and start in that order. One that cannot run is an Error.
    int64_t submit(Request request);
    // Frees its slot. No update follows.
    void cancel(int64_t request);
    bool idle() const { return waiting_.empty() && running_.empty(); }
    // Gives the free slots to waiting requests, and reads their prompts. If it throws, the request that it was
    // starting is gone, and those that run are unharmed.
    std::vector<Update> fill_slots();
    // Fills the free slots, then advances every running request by one token or more.
    std::vector<Update> step();
    const GenerationCounts& counts() const { return counts_; }

  private:
    struct Job {
        int64_t id;
        Request request;
        StopFilter stops;
        Utf8Stream characters;
        std::vector<int> context;  // the tokens that the model sees
        Sequence sequence;
        int drawn = 0;
        std::map<int, int> times_drawn{};  // by id, if it draws on the host
    };
    void prefill(Job& job, int slot, const SamplingRule& rule, size_t newest_tokens,
                 std::vector<Logprobs>* scores = nullptr);
    bool resume_from_cache(Job& job, int slot);
    void leave_slot(const Job& job);
    int steps_that_fit() const;
    void accept(Job& job, int token, Update& update);

    const ModelConfig config_;
    const Tokenizer tokenizer_;
    const DecoderPlan plan_;
    const int steps_per_call_;
    Decoder decoder_;
    std::deque<Job> waiting_;
    std::vector<Job> running_;
    std::vector<std::vector<int>> cached_;  // the tokens that each free slot still holds
    int64_t submitted_ = 0;
    GenerationCounts counts_;
};

}  // namespace llmc
