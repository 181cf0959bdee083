// The generation engine: continuous batching over one Decoder. Requests wait for a slot, and for pages if the cache has
// them. Each call of the decoder advances those that are decoding, and fills the rest of its token budget with parts of
// the others' prompts (chunked prefill). docs/generating.md says how far a result is independent of the other requests.
// For use by one thread at a time.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "llmc/infer/page_pool.h"
#include "llmc/infer/request.h"
#include "llmc/infer/stop_filter.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

struct GenerationCounts {
    int64_t prefill_tokens = 0, new_tokens = 0;
    int64_t steps = 0, positions_read = 0;  // passes over the weights, and cached positions that they attended to
    double prefill_seconds = 0, decode_seconds = 0;  // a call that does both is divided by its rows
    int64_t cached_tokens = 0;                       // of prompts, which were not computed again
    int64_t preemptions = 0;                         // times that a request gave up its pages, to compute them again
};

class Generator {
  public:
    // `steps_per_call` tokens are drawn between waits for the device; 0 picks what suits the back end.
    Generator(const Model& model, Tokenizer tokenizer, const DecoderPlan& plan, int steps_per_call = 0);

    // Runs the kernels once, so that loading them is not charged to the first request. Call it while idle.
    void warm_up();
    // Requests are numbered from 0, and start in that order. One that cannot run is an Error.
    int64_t submit(Request request);
    // Frees its slot and its pages. No update follows.
    void cancel(int64_t request);
    bool idle() const { return waiting_.empty() && running_.empty() && updates_.empty() && !call_; }
    // Gives the free slots to waiting requests, and reads their prompts. If it throws, the requests that it was
    // starting are gone, and those that run are unharmed.
    std::vector<Update> fill_slots();
    // Fills the free slots, then advances every running request by one token or more, unless it has been preempted.
    std::vector<Update> step();

    // For a server, in place of those two. `launch` starts one call of the decoder, and throws as fill_slots does. On a
    // GPU it does not wait, so the caller can work until `collect`, and may submit and cancel meanwhile.
    void launch();
    std::vector<Update> collect();

    int running() const { return static_cast<int>(running_.size()); }
    const PagePool& pages() const { return pool_; }
    const GenerationCounts& counts() const { return counts_; }

  private:
    struct Job {
        int64_t id;
        Request request;
        StopFilter stops;
        Utf8Stream characters;
        std::vector<int> context;  // the tokens that the model sees
        SamplingRule rule;
        int prompt_end = 0;          // the positions before this are read as a prompt, and the others by steps
        int slot = 0, position = 0;  // the cache holds the positions before this one
        bool decoding = false;       // its slot has been given all of its prompt
        HeldPages held{};
        int cached = 0, drawn = 0;  // tokens of the prompt that came from the cache, and new ones
        std::vector<Logprobs> scores{};
        std::map<int, int> times_drawn{};  // by id, if it draws on the host

        int unread() const { return prompt_end - position; }
        // After a preemption, it puts tokens that it has drawn already through the model again.
        bool replays() const { return position + 1 < static_cast<int>(context.size()); }
    };
    using Jobs = std::list<Job>;
    // What the decoder was given.
    struct Call {
        double began = 0;
        std::vector<Decoder::PromptPart> parts{};
        int prompt_rows = 0, steps = 0;
        std::vector<Sequence> sequences{};
        std::vector<Job*> jobs{};  // of the sequences; null once cancelled
    };

    void rewind(Job& job);
    bool reserve_pages(Job& job);
    void keep_running();
    void admit();
    void match_prefix(Job& job);
    Jobs::iterator leave(Jobs::iterator job);

    void add_part(Call& call, Job& job, int room);
    void add_prompts(Call& call, bool shared_with_steps);
    void add_sequences(Call& call);
    void start_call(bool with_steps);
    void finish_call();
    void advance(Job& job, const Call& call, int row, const int* tokens);
    void accept(Job& job, int token, Update& update);

    const ModelConfig config_;
    const Tokenizer tokenizer_;
    const DecoderPlan plan_;
    const int steps_per_call_;
    // Key shift keeps part of a position's key at the next one, which may lie in a page that is not shared.
    const bool shares_pages_ = plan_.pages > 0 && !config_.key_shift;
    Decoder decoder_;
    PagePool pool_;
    Jobs waiting_, running_;  // both with the oldest first
    std::optional<Call> call_;
    std::vector<Update> updates_;
    std::vector<std::vector<int>> cached_;  // without pages: the tokens that each free slot still holds
    int64_t submitted_ = 0;
    GenerationCounts counts_;
};

}  // namespace llmc
