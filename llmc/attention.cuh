// Causal attention with no T x T buffer: picks the fastest kernels that can do the job.
#pragma once

#include "llmc/attention/delta.cuh"
#include "llmc/attention/hopper.cuh"
#include "llmc/attention/plain.cuh"
#include "llmc/attention/portable.cuh"
#include "llmc/column_sums.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda {

// The fastest kind of kernel that may be used. In fp32, Portable means TF32.
enum class AttentionKernels { Plain, Portable, Hopper };

template <class E>
void attention_forward(const Attention<E>& job, AttentionKernels best, cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (best == AttentionKernels::Hopper && hopper_attention::can_do(job))
            return hopper_attention::forward(job, stream);
    }
    if (best == AttentionKernels::Plain || !portable_attention::forward(job, stream))
        plain_attention::forward(job, stream);
}

// Offsets in the backward pass's workspace. Per-query statistics come first.
struct AttentionWorkspace {
    size_t warp_sums, band_sums, bytes;

    AttentionWorkspace(const Heads& heads, int B, int T) {
        const int64_t rows = hopper_attention::column_sum_rows(B, T), width = heads.qkv_width();
        warp_sums = hopper_attention::stats_bytes(heads, B, T);
        band_sums = warp_sums + round_up(rows * width * sizeof(float), 256);
        bytes = band_sums + std::max(column_sums_workspace(rows, width), column_sums_workspace(int64_t{B} * T, width));
    }
};

template <class E>
void attention_backward(Attention<E> job, float* dbias, const float* rope_table, AttentionKernels best, void* workspace,
                        cudaStream_t stream) {
    const AttentionWorkspace at(job.heads, job.B, job.T);
    char* const base = static_cast<char*>(workspace);
    const int width = job.heads.qkv_width();
    bool done = false;
    if constexpr (dtype_of<E> == DType::BF16) {
        if (best == AttentionKernels::Hopper && hopper_attention::can_do(job)) {
            float* warp_sums = dbias && !rope_table ? reinterpret_cast<float*>(base + at.warp_sums) : nullptr;
            hopper_attention::backward(job, base, warp_sums, stream);
            const int64_t rows = hopper_attention::column_sum_rows(job.B, job.T);
            if (warp_sums) return bias_backward(dbias, warp_sums, rows, width, base + at.band_sums, stream);
            done = true;
        }
    }
    if (!done) {
        job.delta = reinterpret_cast<float*>(base);
        attention_delta(job, stream);
        if (best == AttentionKernels::Plain || !portable_attention::backward(job, stream))
            plain_attention::backward(job, stream);
    }
    if (rope_table) rope(job.dqkv, rope_table, nullptr, job.heads, job.B, job.T, -1.0f, stream);
    if (dbias) bias_backward(dbias, job.dqkv, int64_t{job.B} * job.T, width, base + at.band_sums, stream);
}

}  // namespace llmc::cuda
