// The ops that decoding adds to ops.h, under the same rules. Each row is the newest token of a sequence of its own.
#pragma once

#include <functional>

#include "llmc/ops.h"

namespace llmc {

// One layer's keys and values. A sequence lives in one slot, and back ends address it through KvView. Without a page
// table each of the two is (slots, NKV, capacity, HS). With one, each is (pages, NKV, kPagePositions, HS).
struct KvCache {
    floatX *keys, *values;
    int capacity;  // the most positions of one sequence
    // (slots, pages_per_slot). Kernels may read any entry, so those not in use must name some page too.
    const int* page_table = nullptr;

    LLMC_HOST_DEVICE int pages_per_slot() const { return (capacity + kPagePositions - 1) / kPagePositions; }
};

// One key and value head of one sequence. It is the only code that knows where in a KvCache a position lies. Kernels
// that take several positions at once also rely on those of one page being adjacent, as (kPagePositions,HS).
class KvView {
  public:
    LLMC_HOST_DEVICE KvView(const KvCache& cache, const Heads& heads, int slot, int kv_head)
        : pages_(cache.page_table ? cache.page_table + int64_t{slot} * cache.pages_per_slot() : nullptr),
          capacity_(cache.capacity),
          HS_(heads.HS),
          page_stride_(heads.NKV * kPagePositions) {
        const int64_t first =
            pages_ ? kv_head * kPagePositions : (int64_t{slot} * heads.NKV + kv_head) * cache.capacity;
        keys_ = cache.keys + first * HS_, values_ = cache.values + first * HS_;
    }

    // Element `column` of the HS at a position. Beyond the capacity, the address must not be used.
    LLMC_HOST_DEVICE floatX* key(int position, int column = 0) const { return keys_ + offset(position, column); }
    LLMC_HOST_DEVICE floatX* value(int position, int column = 0) const { return values_ + offset(position, column); }

  private:
    LLMC_HOST_DEVICE int64_t offset(int position, int column) const {
        const unsigned at = position;
        return (pages_ ? int64_t{pages_[at < capacity_ ? at / kPagePositions : 0]} * page_stride_ + at % kPagePositions
                       : at) *
                   HS_ +
               column;
    }

    floatX *keys_, *values_;
    const int* pages_;
    unsigned capacity_;
    int HS_, page_stride_;  // the second in positions
};

// A piece of a prompt: `rows` rows of a pass from `first_row`, which are the positions from `position` of a slot.
struct PromptChunk {
    static constexpr int kMaxRows = 128;
    int first_row, rows, slot, position;
};
// An array on the device. A chunk may have no rows.
struct PromptChunks {
    const PromptChunk* chunks = nullptr;
    int count = 0;
};

// The sequences being extended, as arrays of N on the device. Within a pass no op before sample_next writes the
// positions or the slots, so a kernel may read those before the ops ahead of it have ended. It may read the cache's
// earlier positions then too, so an op that writes any lets no later kernel start until it has.
struct DecodeRows {
    int N;
    int* tokens;
    int* positions;    // of `tokens`; the cache holds all earlier ones
    const int* slots;  // all different
    SamplingRule* rules;
    int* drawn;  // (slots, capacity): drawn[slot][p] is the token that was drawn to follow position p
    int capacity;
    DocumentSpan* documents = nullptr;  // (slots, capacity), with document masks; only `first` is kept up

    // Row n's part of extend_documents.
    LLMC_HOST_DEVICE void extend_document(int n, int opener) const {
        DocumentSpan* own = documents + int64_t{slots[n]} * capacity + positions[n];
        own->first = positions[n] == 0 || tokens[n] == opener ? positions[n] : own[-1].first;
    }
    // Element i of gather_drawn's result.
    LLMC_HOST_DEVICE int drawn_lately(int i, int steps) const {
        return drawn[int64_t{slots[i / steps]} * capacity + positions[i / steps] - steps + i % steps];
    }
};

struct TableEntry {
    int index, value;
};

// find_documents for each row's newest token, given the spans of the positions before it.
void extend_documents(const DecodeRows& rows, int opener);
// Stores the keys and values of qkv (T rows) at positions 0 to T - 1 of a slot.
void cache_prompt(const KvCache& cache, int slot, const floatX* qkv, const Heads& heads, int T);
// Stores the keys and values of all the chunks' rows. Each of those rows of out (N,NH,HS) then attends to the cache, up
// to its own position, so a chunk sees earlier chunks of the same call. Other rows of `out` are left as they are.
void attention_chunks(floatX* out, const floatX* qkv, const KvCache& cache, PromptChunks chunks, const Heads& heads);
// Stores each row's key and value at its position; out (N,NH,HS) attends to that position and to those before it that
// the mask allows. A row's result does not depend on the other rows.
void attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows, const Heads& heads);
// In place: cap * tanh(logit / cap).
void cap_logits(float* logits, float cap, int64_t count);
// Draws each row's next token from the first V of logits (N,Vp), which are left as they are. Records it in `drawn`,
// makes it the row's token, and advances the row's position and generator.
void sample_next(const DecodeRows& rows, const float* logits, int V, int Vp);
// out (N,steps) = the tokens that each row drew in its last `steps` steps, so that one small copy fetches them.
void gather_drawn(int* out, const DecodeRows& rows, int steps);
// table[index] = value for each of `count` entries. Those with the same index have the same value.
void scatter_entries(int* table, const TableEntry* entries, int count);

// ---- The whole step as one op

struct BlockWeights {
    NormWeights ln1;
    Linear qkv, attproj;
    NormWeights ln2;
    Linear fc, fcproj;
    const floatX* qk_gains = nullptr;  // QkTransform's
    int window = kNoWindow;
    bool shifts_keys = false;
    const floatX* value_table = nullptr;  // (V,NKV * HS)
};

struct NetworkWeights {
    int C, V;
    Heads heads;
    Activation activation;
    const float* rope_table;  // or null
    const floatX *wte, *wpe;  // wpe may be null
    std::vector<BlockWeights> blocks;
    NormWeights lnf;
    Linear head;  // OC is Vp

    const float* rope_frequencies = nullptr;
    QkNorm qk_norm = QkNorm::None;  // it has lnf's eps, as does the embedding's norm
    bool embedding_norm = false;
    float logit_cap = 0;       // 0: none
    int document_opener = -1;  // the token; -1: no document masks
    // If set, a block's matrices are in buffers that this fills, with ops that must run before the block does.
    std::function<void(int l)> merge_block{};

    QkTransform qk_transform(int l) const {
        return {rope_table, rope_frequencies, qk_norm, lnf.spec.eps, blocks[l].qk_gains};
    }
    NormWeights embedding_norm_weights() const { return {{NormKind::Rms, lnf.spec.eps}, nullptr, nullptr}; }
};

// With few rows a step is bound by the gaps between kernels, so a back end may offer all of it as one megakernel. That
// is a second forward pass, so whatever the model learns must either be taught to it or make it decline.
class FusedDecoder {
  public:
    virtual ~FusedDecoder() = default;
    virtual int max_rows() const = 0;
    virtual int fastest_rows() const = 0;  // the most for which it beats the ordinary ops
    // `steps` times: the forward pass, then sample_next. Leaves the last step's logits in `logits` (N,Vp).
    virtual void extend(const DecodeRows& rows, float* logits, int steps) = 0;
};

// Null if the back end has none for this network, and the caller then runs the ops one by one. It reads the weights
// where they are, so it sees later updates.
std::unique_ptr<FusedDecoder> make_fused_decoder(const NetworkWeights& network, const std::vector<KvCache>& caches);

}  // namespace llmc
