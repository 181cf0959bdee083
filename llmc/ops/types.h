// The plain values that describe an op. They hold no floatX, so services may use them too.
#pragma once

#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/norm.h"
#include "llmc/ops/activation.h"
#include "llmc/ops/attention_mask.h"

namespace llmc {

struct NormSpec {
    NormKind kind = NormKind::Layer;
    float eps = 1e-5f;
};

// What an MLP keeps of its first GEMM for the backward pass. With Derivative, a back end may keep the
// activation's derivative in the input's place, in a form of its own, or nothing if the output tells it. That spares
// the backward pass work, and gives it the same bits. Slope is its name in 0.1.
enum class Saved { Input, Derivative, Slope = Derivative };

// The shape of attention. A row of qkv is NH query heads, NKV key heads, then NKV value heads, each HS wide. Query head
// h reads key and value head h / (NH / NKV), which is grouped-query attention (GQA) if NKV < NH. Scores are scaled by 1
// / sqrt(HS).
struct Heads {
    int NH = 0, NKV = 0, HS = 0;
    const float* alibi = nullptr;  // (NH) ALiBi slopes on the device: a score gains slope * (key - query position)
    int window = kNoWindow;
    Documents documents{};

    LLMC_HOST_DEVICE int group() const { return NH / NKV; }
    LLMC_HOST_DEVICE int out_width() const { return NH * HS; }
    LLMC_HOST_DEVICE int qkv_width() const { return (NH + 2 * NKV) * HS; }
    // With the query heads of all N rows first and then their key heads, the place of row n's head h.
    LLMC_HOST_DEVICE int64_t normed_row(int64_t N, int64_t n, int h) const {
        return h < NH ? n * NH + h : N * NH + n * NKV + (h - NH);
    }
    // Where every kernel gets its mask. `sequence` is an index into the batch, or a slot of the KV cache.
    LLMC_HOST_DEVICE AttentionMask mask(int sequence) const {
        DocumentSpan* own = documents.spans ? documents.spans + int64_t{sequence} * documents.length : nullptr;
        return {window, {own, documents.length}};
    }
};

// A paged KV cache holds a sequence's positions in pages of this many, which may lie anywhere and be shared.
inline constexpr int kPagePositions = 32;

// QK-norm is RMSNorm over each query and key head. It bounds the scores, which lets a model learn at a higher rate.
// Fixed multiplies both by kQkGain, so that attention can still be sharp. Learned has a gain for each column.
enum class QkNorm { None, Fixed, Learned };
inline constexpr float kQkGain = 1.203125f;  // the usual 1.2, as bf16 holds it, so that an export is exact

// How matrices are held for inference. Native is floatX.
enum class WeightFormat { Native, BF16, Int8, Int4 };

// What the back end's pack_matrix does. Call device::open first.
struct Packing {
    bool quantises;             // it has Int8 and Int4
    bool standardises_columns;  // before it quantises, so that a few huge inputs do no harm
    bool unpacks;               // a GEMM with many rows first unpacks its whole matrix
};
Packing packing();

// The head's errors go straight into the logits, so it keeps at least 8 bits.
constexpr WeightFormat head_format(WeightFormat format) {
    return format == WeightFormat::Int4 ? WeightFormat::Int8 : format;
}

constexpr double bytes_per_weight(WeightFormat format, double native) {
    switch (format) {
        case WeightFormat::Native: break;
        case WeightFormat::BF16: return 2;
        case WeightFormat::Int8: return 1;
        case WeightFormat::Int4: return 4.5 / 8;  // with an 8-bit scale for every 16
    }
    return native;
}

// With Muon, AdamW still takes the embeddings, the head, the norms' weights and the biases.
enum class Optimizer { AdamW, Muon };

// How Muon makes its step orthogonal. ops/muon.h describes both.
enum class MuonIteration { Jordan, PolarExpress };

// The parameters that AdamW can give a rate of their own. Scalars are gains and biases.
enum class RateGroup { Matrices, Embeddings, Head, Scalars };

// One step of the optimizer.
struct UpdateRule {
    float learning_rate = 3e-4f;
    float beta1 = 0.9f, beta2 = 0.95f, eps = 1e-8f;  // eps is added after the square root
    float weight_decay = 0.0f;
    float clip = 1.0f;  // a gradient norm above this is scaled down to it; 0: never
    int step = 1;       // t of the bias correction, from 1
    float muon_rate = 0.01f, muon_momentum = 0.95f;
    float embedding_rate = -1, head_rate = -1, scalar_rate = -1;  // negative: learning_rate

    LLMC_HOST_DEVICE float rate_of(RateGroup group) const {
        float own = -1;
        switch (group) {
            case RateGroup::Matrices: break;
            case RateGroup::Embeddings: own = embedding_rate; break;
            case RateGroup::Head: own = head_rate; break;
            case RateGroup::Scalars: own = scalar_rate; break;
        }
        return own < 0 ? learning_rate : own;
    }
    // The decay that goes with such a rate. Weights shrink by learning_rate * weight_decay whatever their rate, since
    // an embedding's may be a hundred times larger.
    LLMC_HOST_DEVICE float decay_at(float rate) const {
        return rate == learning_rate || rate == 0 ? weight_decay : weight_decay * learning_rate / rate;
    }

    // What the gradient is multiplied by.
    LLMC_HOST_DEVICE float clipping(float norm) const { return clip > 0 && norm > clip ? clip / norm : 1.0f; }
};

// What a step's kernels read and write, in device memory so that a replayed graph sees new values.
struct UpdateState {
    UpdateRule rule;
    float correction1, correction2;  // 1 - beta^t
    uint32_t rounding_seed;
};
struct StepTotals {
    float loss;       // the mean over the step's tokens
    float grad_norm;  // before clipping
};

// A run of the flat parameter vector that the optimizer treats alike.
struct ParamGroup {
    int64_t offset, size;
    bool decay;
    RateGroup rate = RateGroup::Matrices;
};

// Matrices of one shape within the flat parameter vector.
struct MatrixGroup {
    int64_t rows, cols;
    std::vector<int64_t> offsets;

    int64_t size() const { return rows * cols; }
    int64_t gram_size() const { return rows < cols ? rows * rows : cols * cols; }
    // Muon's factor, which gives a tall matrix's step elements as large as a square one's.
    float stretch() const { return rows > cols ? std::sqrt(static_cast<float>(rows) / static_cast<float>(cols)) : 1; }
};

// How one sequence draws its next token. Logits are divided by the temperature. top_k keeps the k likeliest, then top_p
// the fewest of those whose share of the kept mass reaches p; ties with the last one kept are kept too. One coin from
// `rng` then picks the first kept token, in id order, whose cumulative probability exceeds it.
struct SamplingRule {
    float temperature = 1.0f;  // 0: the likeliest token, the lowest id on a tie, and no coin is drawn
    int top_k = 0;             // 0: all
    float top_p = 1.0f;
    uint64_t rng = 1337;  // the state of random_coin
};

}  // namespace llmc
