// The ops of a training step. The linker picks who implements them: llmc/cuda or llmc/cpu. The rest are in llmc/ops/:
// decode.h, dropout.h, fp8.h, key_shift.h and muon.h.
//
// Pointers are device memory, dense and row-major, aligned for their element type and no more. Outputs overlap nothing
// unless stated. A null bias, or a null gradient for it, means that there is none. Sums are taken in fp32, in an order
// that depends on the shapes alone. Parameter gradients are fp32.
// The FP8 arguments are for a back end that ops/fp8.h says has it; that file also gives their rules.
//
// B sequences of T tokens make N = B * T rows. C channels, OC output channels, H hidden units, V tokens padded to Vp.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "llmc/base/floatx.h"
#include "llmc/base/fp8.h"
#include "llmc/ops/types.h"

namespace llmc {

// ---- Embeddings

// out (N,C) = wte[tokens] + wpe[position]. wpe may be null. Row n is at positions[n], or at n % T if that is null.
void encoder_forward(floatX* out, const int* tokens, const int* positions, const floatX* wte, const floatX* wpe, int B,
                     int T, int C);
// Adds dout (N,C) to the rows of dwte (V,C) and of dwpe (T,C), which may be null.
void encoder_backward(float* dwte, float* dwpe, const floatX* dout, const int* tokens, int B, int T, int C, int V);
// Value embeddings: the values of row n of qkv gain table[tokens[n]], where the table is (V,NKV * HS).
void add_value_embeddings(floatX* qkv, const floatX* table, const int* tokens, const Heads& heads, int64_t N);
// Adds the values' gradient to the rows of dtable. It is read from dqkv8 if that is given.
void value_embeddings_backward(float* dtable, const floatX* dqkv, Fp8Out<e5m2> dqkv8, const int* tokens,
                               const Heads& heads, int64_t N);
// Adds row i of rows (count,C) to row ids[i] of `table`. The ids are all different.
void add_rows(float* table, const float* rows, const int* ids, int count, int C);

// ---- LayerNorm, and RMSNorm where `spec` says so. norm.h gives the order of rounding.

struct NormWeights {
    NormSpec spec;
    const floatX* weight;  // (C); null: all ones
    const floatX* bias;    // (C)
    bool e4m3_out = false;
};
struct NormStats {
    float* mean;  // (N)
    float* rstd;  // (N)
};

void layernorm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C);
// sum = inp + residual and out = norm(sum). sum may be residual, and out may be inp.
void fused_residual_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                            const NormWeights& norm, int64_t N, int C);
// The same `out` again, from the saved statistics.
void layernorm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C);
// dinp = the norm's gradient + dresidual, which may be null or dinp. Adds to dweight and dbias, and adds the column
// sums of dinp to dinp_sum if that is given. dinp8 gets a copy.
void layernorm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                        const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                        int C, Fp8Out<e5m2> dinp8 = {});

// Their names in 0.1.
inline constexpr auto& norm_forward = layernorm_forward;
inline constexpr auto& residual_norm_forward = fused_residual_forward;
inline constexpr auto& norm_recompute = layernorm_recompute;
inline void norm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                          const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm,
                          int64_t N, int C, Fp8Out<e5m2> dinp8 = {}) {
    layernorm_backward(dinp, dweight, dbias, dinp_sum, dout, dresidual, inp, stats, norm, N, C, dinp8);
}

// ---- Matrix multiplications (GEMMs)

class PackedMatrix;  // a back end's own copy of a matrix, laid out for inference

// What a Linear multiplies instead, if `weight` is set. Its input then holds e4m3, as does the `act` that it makes.
struct Fp8Layer {
    const e4m3 *weight = nullptr, *transposed = nullptr;  // (OC,C) and (C,OC)
    const float* unscale = nullptr;                       // weight = *unscale * their values
    Fp8Out<e5m2> dout;                                    // read in place of every op's `dout`
    float inp_scale = 1.0f;                               // what its input was multiplied by before it was rounded
    float act_scale = 1.0f;  // multiplies the `act` that it makes, unless the activation is invertible
};

struct Linear {
    const floatX* weight;  // (OC,C)
    const floatX* bias;    // (OC)
    int OC, C;
    std::shared_ptr<const PackedMatrix> packed;  // if set, forward ops read this instead of `weight`
    Fp8Layer fp8{};
    // For decoding. No backward pass follows, and no op has written the weights since the last upload or wait, so a
    // kernel may read them before the ops ahead of it have ended.
    bool read_only = false;
    const Linear* next = nullptr;  // if read_only: what is read next, which a kernel may prefetch
};

// Null if the back end reads `weight` as it is. Throws if it cannot hold that format.
std::shared_ptr<const PackedMatrix> pack_matrix(const floatX* weight, int OC, int C, WeightFormat format);
// weight (OC,C) = what a packed matrix stands for. It must be aligned to 16 bytes.
void unpack_matrix(floatX* weight, const PackedMatrix& packed);

// out (N,OC) = inp (N,C) * weight^T + bias.
void matmul_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N);
// sum = residual + that, if the back end gains by it over fused_residual_forward. Otherwise false, with nothing done.
bool matmul_residual_forward(floatX* sum, const floatX* inp, const floatX* residual, const Linear& linear, int64_t N);
// The same, and then out = norm(sum), with no statistics kept. False, with nothing done, if there is no such kernel.
bool matmul_residual_norm_forward(floatX* sum, floatX* out, const floatX* inp, const floatX* residual,
                                  const Linear& linear, const NormWeights& norm, int64_t N);
// matmul_forward with fp32 results, for sampling.
void logits_forward(float* out, const floatX* inp, const Linear& linear, int64_t N);
// dinp (N,C) = dout (N,OC) * weight.
void matmul_backward_input(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N);
// dweight (OC,C) = dout^T * inp, added to what is there if `accumulate`. Given dout8, `inp` holds e4m3.
void matmul_backward_weight(float* dweight, const floatX* dout, const floatX* inp, int64_t N, int C, int OC,
                            bool accumulate, Fp8Out<e5m2> dout8 = {});

// ---- The MLP

// pre (N,up.OC) = inp * weight^T + bias, and act (N,H) = activation(pre as stored). If `up` is read_only, `pre` may
// then hold anything.
void matmul_activation_forward(floatX* act, floatX* pre, const floatX* inp, const Linear& up, Activation activation,
                               int64_t N, Saved saved = Saved::Input);
// The same `act` again, from a `pre` that holds the input.
void activation_forward(floatX* act, const floatX* pre, Activation activation, int64_t N, int H, bool e4m3_out = false,
                        float act_scale = 1.0f);
// Back through the down projection and the activation: replaces `pre` with its gradient, given dout (N,down.OC), and
// adds that gradient's column sums to dbias. `spare` (N,H) holds `act`, and is overwritten. If `down` is in FP8 the
// gradient goes to dpre8, and `pre` may then hold anything.
void matmul_activation_backward(floatX* pre, float* dbias, floatX* spare, const floatX* dout, const Linear& down,
                                Activation activation, int64_t N, Fp8Out<e5m2> dpre8 = {}, Saved saved = Saved::Input);

// ---- Attention, causal, and within the window and the documents that `heads` gives

// Fills in the spans of B sequences of documents.length tokens. A document starts at position 0, and at each `opener`.
void find_documents(Documents documents, const int* tokens, int opener, int B);

// What happens to each query and key head between the QKV GEMM and attention: first QK-norm, and then RoPE.
struct QkTransform {
    // RoPE rotates the pair (i, i + HS/2). A row of the table is one position's HS/2 cosines, then its HS/2 sines.
    // Given the frequencies (HS/2) that it was made from, a kernel may compute those itself, as Hopper's do. The
    // backward pass takes each pair to be a pure rotation, which keeps its length.
    const float *rope_table = nullptr, *rope_frequencies = nullptr;
    QkNorm norm = QkNorm::None;
    float eps = 0;
    const floatX* gains = nullptr;  // if Learned: HS for the queries, then HS for the keys
};
// What QK-norm leaves for the backward pass.
struct QkStats {
    float* rstd = nullptr;     // (N,NH + NKV)
    floatX* normed = nullptr;  // if Learned: the queries (N,NH,HS) and then the keys (N,NKV,HS), before their gains
};

// Both work in place on qkv. The second is RoPE alone. Positions are as for encoder_forward.
void qk_norm_forward(floatX* qkv, QkStats stats, const QkTransform& transform, const int* positions, const Heads& heads,
                     int B, int T);
void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T);
// matmul_forward and the transform in one kernel, at positions 0 to T - 1. False, with nothing done, if there is none.
bool matmul_qk_forward(floatX* qkv, QkStats stats, const floatX* inp, const Linear& linear,
                       const QkTransform& transform, const Heads& heads, int B, int T);
// The same for RoPE alone, at given positions.
bool matmul_rope_forward(floatX* qkv, const floatX* inp, const Linear& linear, const float* table, const int* positions,
                         const Heads& heads, int64_t N);

// qkv (N,QKV) = the transform of inp * weight^T + bias, in whichever way the back end is fastest.
inline void qkv_forward(floatX* qkv, QkStats stats, const floatX* inp, const Linear& linear,
                        const QkTransform& transform, const int* positions, const Heads& heads, int B, int T) {
    if (positions == nullptr && matmul_qk_forward(qkv, stats, inp, linear, transform, heads, B, T)) return;
    const bool rope_alone = positions && transform.rope_table && transform.norm == QkNorm::None;
    if (rope_alone && matmul_rope_forward(qkv, inp, linear, transform.rope_table, positions, heads, int64_t{B} * T))
        return;
    matmul_forward(qkv, inp, linear, int64_t{B} * T);
    if (transform.norm != QkNorm::None) return qk_norm_forward(qkv, stats, transform, positions, heads, B, T);
    if (transform.rope_table) rope_forward(qkv, transform.rope_table, positions, heads, B, T);
}

// out (B,T,NH,HS), of which out8 gets a copy. lse (B,NH,T) is the natural log of each row's sum of exp(score).
void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T,
                       e4m3* out8 = nullptr);

// Back through attention, and through the transform that made `qkv`, to the output of the QKV GEMM.
struct AttentionBackward {
    floatX* dqkv;  // shaped like qkv. Given dqkv8 the gradient goes there, and this may then hold anything
    float* dbias;  // its column sums are added to this
    const floatX *dout, *qkv, *out;
    const float* lse;
    Heads heads;
    int B, T;
    QkTransform transform{};
    QkStats stats{};          // `normed` is overwritten
    float* dgains = nullptr;  // added to
    Fp8Out<e5m2> dqkv8{};
};
void attention_backward(const AttentionBackward& job);
// Its second half alone, for a `dqkv` that holds the gradient of `qkv` itself: the transform, dbias and dqkv8.
void qk_transform_backward(const AttentionBackward& job);

// The same, where the transform is RoPE or nothing.
inline void attention_backward(floatX* dqkv, float* dbias, const floatX* dout, const floatX* qkv, const floatX* out,
                               const float* lse, const float* rope_table, const Heads& heads, int B, int T,
                               Fp8Out<e5m2> dqkv8 = {}) {
    attention_backward({dqkv, dbias, dout, qkv, out, lse, heads, B, T, {rope_table}, {}, nullptr, dqkv8});
}

// ---- The loss

// losses (N) = cross entropy of the first V of logits (N,Vp). If dloss is not 0, logits are replaced by
// dloss * (softmax - one-hot), with zeros in the padding. A negative target gives a loss and a gradient of 0.
// With a `cap` above 0, the softmax is of cap * tanh(logit / cap), and the gradient goes back through that too.
void classifier(floatX* logits, float* losses, const int* targets, float dloss, int64_t N, int V, int Vp,
                float cap = 0);
// The head, the loss and both of their gradients. If head.fp8 is set, a back end may multiply in FP8. `inp` is floatX
// either way, and head.fp8.dout is not used.
struct HeadBackward {
    floatX* dinp;    // (N,C)
    float* dweight;  // (Vp,C); added to if `accumulate`; null if the head is frozen
    float* losses;   // (N)
    floatX* spare;   // (N,Vp), overwritten
    const floatX* inp;
    const int* targets;
    const Linear& head;  // has no bias
    float dloss;
    int64_t N;
    int V;
    bool accumulate;
    float cap = 0;
};
void head_backward(const HeadBackward& job);

// How many of N rows to give it at a time: equal chunks of at most 22,016 rows of GPT-2's vocabulary, about 2 GiB in
// bf16. On an H100 that still keeps the GEMMs at full speed.
inline int64_t head_chunk_rows(int64_t N, int64_t Vp) {
    constexpr int64_t kMaxChunkLogits = int64_t{22016} * 50304;
    return std::min(N, round_up(ceil_div(N, ceil_div(N * Vp, kMaxChunkLogits)), 128));
}

// What head_backward computes, and how a back end does it when it has nothing better.
inline void head_backward_in_passes(const HeadBackward& job) {
    const Linear head{job.head.weight, nullptr, job.head.OC, job.head.C, {}};
    matmul_forward(job.spare, job.inp, head, job.N);
    classifier(job.spare, job.losses, job.targets, job.dloss, job.N, job.V, head.OC, job.cap);
    if (job.dweight) matmul_backward_weight(job.dweight, job.spare, job.inp, job.N, head.C, head.OC, job.accumulate);
    matmul_backward_input(job.dinp, job.spare, head, job.N);
}

// *total += scale * sum(values).
void add_sum(float* total, const float* values, float scale, int64_t count);

// ---- The optimizer

// *norm = the L2 norm of grads.
void global_norm(float* norm, const float* grads, int64_t count);

struct OptimizerVectors {
    floatX* params;
    float* master;  // fp32 weights that `params` is rounded from; null: params are updated directly
    float *m, *v;
    const float* grads;
    int64_t first = 0;  // master, m and v start at this index of params and grads, where a rank keeps only its share
};

// Clips by totals->grad_norm, then AdamW: w -= lr * (m^ / (sqrt(v^) + eps) + decay * w), over at most kMaxParamGroups
// groups, each at its own rate. params[i] = round_stochastically(w, rounding_seed, i). Changes nothing unless both
// totals are finite.
inline constexpr int kMaxParamGroups = 24;
void adamw_update(const OptimizerVectors& vectors, const std::vector<ParamGroup>& groups, const UpdateState* state,
                  const StepTotals* totals);
// params[i] = round_stochastically(master[i], seed, first + i): what the update with that seed left there, if params
// starts at parameter `first`.
void round_weights(floatX* params, const float* master, uint32_t seed, int64_t count, int64_t first = 0);
// master[i] = params[i]. Only a back end whose floatX is narrower than fp32 has it.
void widen_weights(float* master, const floatX* params, int64_t count);

}  // namespace llmc
