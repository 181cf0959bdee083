// The ops that decoding adds to ops.h, under the same rules. Each row is the newest token of a sequence of its own.
#pragma once

#include "llmc/ops.h"

namespace llmc {

// One layer's keys and values, each (slots, NKV, capacity, HS). A sequence lives in one slot. Back ends address it
// through KvView.
struct KvCache {
    floatX *keys, *values;
    int capacity;
};

// One key and value head of one sequence. It is the only code that knows where in a KvCache a position lies. Kernels
// that take several positions at once also rely on their being adjacent, as (positions,HS).
class KvView {
  public:
    LLMC_HOST_DEVICE KvView(const KvCache& cache, const Heads& heads, int slot, int kv_head) : HS_(heads.HS) {
        const int64_t start = (int64_t{slot} * heads.NKV + kv_head) * (int64_t{cache.capacity} * heads.HS);
        keys_ = cache.keys + start, values_ = cache.values + start;
    }

    // Element `column` of the HS at a position.
    LLMC_HOST_DEVICE floatX* key(int position, int column = 0) const { return keys_ + offset(position, column); }
    LLMC_HOST_DEVICE floatX* value(int position, int column = 0) const { return values_ + offset(position, column); }

  private:
    LLMC_HOST_DEVICE int64_t offset(int position, int column) const { return int64_t{position} * HS_ + column; }

    floatX *keys_, *values_;
    int HS_;
};

// The sequences being extended, as arrays of N on the device.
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
};

// find_documents for each row's newest token, given the spans of the positions before it.
void extend_documents(const DecodeRows& rows, int opener);
// Stores the keys and values of qkv (T rows) at positions 0 to T - 1 of a slot.
void cache_prompt(const KvCache& cache, int slot, const floatX* qkv, const Heads& heads, int T);
// Stores each row's key and value at its position; out (N,NH,HS) attends to that position and to those before it that
// the mask allows. A row's result does not depend on the other rows.
void attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows, const Heads& heads);
// In place: cap * tanh(logit / cap).
void cap_logits(float* logits, float cap, int64_t count);
// Draws each row's next token from the first V of logits (N,Vp), which are left as they are. Records it in `drawn`,
// makes it the row's token, and advances the row's position and generator.
void sample_next(const DecodeRows& rows, const float* logits, int V, int Vp);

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
