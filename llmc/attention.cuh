// FlashAttention, forward and backward: out = softmax(Q K^T / sqrt(HS) + mask) V, with no T x T buffer. The scores are
// made a tile at a time and used at once. The forward pass keeps only each query's log-sum-exp (lse), from which the
// backward pass makes the probabilities again.
//
// This header picks the fastest of three sets of kernels in llmc/cuda/attention that can do the job:
//   sm90   wgmma and TMA: Hopper, bf16, head sizes 64 and 128
//   sm80   mma.sync: any GPU from the A100 on, bf16 or TF32, head sizes 32, 64, 80, 96 and 128
//   simt   no tensor cores: any GPU, head size and alignment. It is the shortest, and the one to read first.
#pragma once

#include "llmc/cuda/attention/delta.cuh"
#include "llmc/cuda/attention/simt.cuh"
#include "llmc/cuda/attention/sm80.cuh"
#include "llmc/cuda/attention/sm90.cuh"
#include "llmc/cuda/common/column_sums.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda {

// The fastest kind of kernel that may be used. In fp32, Sm80 means TF32.
enum class AttentionKernels { Simt, Sm80, Sm90 };

template <class E>
void attention_forward(const Attention<E>& job, AttentionKernels best, cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (best == AttentionKernels::Sm90 && sm90_attention::supports(job))
            return sm90_attention::forward(job, stream);
    }
    if (best == AttentionKernels::Simt || !sm80_attention::forward(job, stream)) simt_attention::forward(job, stream);
}

// Offsets in the backward pass's workspace. Per-query statistics come first.
struct AttentionWorkspace {
    sm90_attention::Workspace sm90;
    size_t band_sums, bytes;

    AttentionWorkspace(const Heads& heads, int B, int T)
        : sm90(heads, B, T),
          band_sums(sm90.bytes),
          bytes(band_sums + std::max(column_sums_workspace(sm90.sum_rows, heads.qkv_width()),
                                     column_sums_workspace(int64_t{B} * T, heads.qkv_width()))) {}
};

// Also rotates the gradient back through RoPE, and adds its column sums to dbias. Hopper's kernels take those sums and
// write FP8 themselves, unless a rotation must come first. Returns whether the gradient went to `dqkv8`, in which case
// job.dqkv was left alone.
template <class E>
bool attention_backward(Attention<E> job, float* dbias, const float* rope_table, AttentionKernels best, void* workspace,
                        cudaStream_t stream, Fp8Out<e5m2> dqkv8 = {}) {
    const AttentionWorkspace at(job.heads, job.B, job.T);
    char* const base = static_cast<char*>(workspace);
    const int width = job.heads.qkv_width();
    bool done = false;
    if constexpr (dtype_of<E> == DType::BF16) {
        done = best == AttentionKernels::Sm90 && sm90_attention::supports(job);
        if (done && !rope_table) {
            sm90_attention::backward(job, dqkv8, at.sm90, dbias != nullptr, base, stream);
            const auto* warp_sums = reinterpret_cast<const float*>(base + at.sm90.column_sums);
            if (dbias) bias_backward(dbias, warp_sums, at.sm90.sum_rows, width, base + at.band_sums, stream);
            return dqkv8.data != nullptr;
        }
        if (done) sm90_attention::backward(job, {}, at.sm90, false, base, stream);
    }
    if (!done) {
        job.delta = reinterpret_cast<float*>(base);
        attention_delta(job, stream);
        if (best == AttentionKernels::Simt || !sm80_attention::backward(job, stream))
            simt_attention::backward(job, stream);
    }
    if (rope_table) rope(job.dqkv, rope_table, nullptr, job.heads, job.B, job.T, -1.0f, stream);
    if (dbias) bias_backward(dbias, job.dqkv, int64_t{job.B} * job.T, width, base + at.band_sums, stream);
    return false;
}

}  // namespace llmc::cuda
