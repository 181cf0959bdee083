// FlashAttention, forward and backward: out = softmax(Q K^T / sqrt(HS) + mask) V, with no T x T buffer. The scores are
// made a tile at a time and used at once. The forward pass keeps only each query's log-sum-exp (lse), from which the
// backward pass makes the probabilities again.
//
// This header picks the fastest of three sets of kernels in llmc/cuda/attention that can do the job:
//   sm90   wgmma and TMA: Hopper, bf16, head sizes 64 and 128
//   sm80   mma.sync: fp16 from the T4 on, and bf16 or TF32 from the A100 on; head sizes 32, 64, 80, 96 and 128
//   simt   no tensor cores: any GPU, head size and alignment. It is the shortest, and the one to read first.
#pragma once

#include <algorithm>

#include "llmc/cuda/attention/delta.cuh"
#include "llmc/cuda/attention/simt.cuh"
#include "llmc/cuda/attention/sm80.cuh"
#include "llmc/cuda/attention/sm90.cuh"
#include "llmc/cuda/common/column_sums.cuh"

namespace llmc::cuda {

// The fastest kind of kernel that may be used. In fp32, Sm80 means TF32.
enum class AttentionKernels { Simt, Sm80, Sm90 };

// The first in the list, from `best` down, that can do the job on this GPU.
template <class E>
AttentionKernels kernels_for(const Attention<E>& job, AttentionKernels best) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (best == AttentionKernels::Sm90 && sm90_attention::supports(job)) return AttentionKernels::Sm90;
    }
    return best != AttentionKernels::Simt && sm80_attention::supports(job) ? AttentionKernels::Sm80
                                                                           : AttentionKernels::Simt;
}

template <class E>
bool takes_sm90(const Attention<E>& job, AttentionKernels best) {
    return kernels_for(job, best) == AttentionKernels::Sm90;
}

template <class E>
void attention_forward(const Attention<E>& job, AttentionKernels best, cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (takes_sm90(job, best)) return sm90_attention::forward(job, stream);
    }
    if (kernels_for(job, best) == AttentionKernels::Sm80) return sm80_attention::forward(job, stream);
    simt_attention::forward(job, stream);
}

// Offsets in the backward pass's workspace. Per-query statistics come first.
struct AttentionWorkspace {
    sm90_attention::Workspace sm90;
    size_t band_sums, bytes;

    AttentionWorkspace(const Heads& heads, int B, int T)
        : sm90(heads, B, T),
          band_sums(sm90.bytes),
          bytes(band_sums + std::max({column_sums_workspace(sm90.sum_rows, heads.qkv_width()),
                                      column_sums_workspace(int64_t{B} * T, heads.qkv_width()),
                                      sizeof(float) * kMaxColumnBands * heads.HS})) {}
};

// Only Hopper's kernels take an epilogue.
template <class E>
void attention_backward(Attention<E> job, AttentionKernels best, void* workspace, cudaStream_t stream,
                        [[maybe_unused]] const sm90_attention::GradientEpilogue& epilogue = {}) {
    if constexpr (dtype_of<E> == DType::BF16) {
        const sm90_attention::Workspace at(job.heads, job.B, job.T);
        if (takes_sm90(job, best))
            return sm90_attention::backward(job, epilogue, at, static_cast<char*>(workspace), stream);
    }
    job.delta = static_cast<float*>(workspace);
    attention_delta(job, stream);
    if (kernels_for(job, best) == AttentionKernels::Sm80) return sm80_attention::backward(job, stream);
    simt_attention::backward(job, stream);
}

}  // namespace llmc::cuda
