// Causal attention with no T x T buffer: picks the fastest kernels that can do the job.
#pragma once

#include "llmc/attention/delta.cuh"
#include "llmc/attention/plain.cuh"
#include "llmc/attention/portable.cuh"
#include "llmc/column_sums.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda {

// In fp32, `tensor_cores` means TF32.
template <class E>
void attention_forward(const Attention<E>& job, bool tensor_cores, cudaStream_t stream) {
    if (tensor_cores && portable_attention::forward(job, stream)) return;
    plain_attention::forward(job, stream);
}

inline size_t attention_backward_workspace(const Heads& heads, int B, int T) {
    const int64_t N = int64_t{B} * T;
    return std::max(N * heads.NH * sizeof(float), column_sums_workspace(N, heads.qkv_width()));
}

template <class E>
void attention_backward(Attention<E> job, float* dbias, const float* rope_table, bool tensor_cores, void* workspace,
                        cudaStream_t stream) {
    job.delta = static_cast<float*>(workspace);
    attention_delta(job, stream);
    if (!tensor_cores || !portable_attention::backward(job, stream)) plain_attention::backward(job, stream);
    if (rope_table) rope(job.dqkv, rope_table, nullptr, job.heads, job.B, job.T, -1.0f, stream);
    if (dbias) bias_backward(dbias, job.dqkv, int64_t{job.B} * job.T, job.heads.qkv_width(), workspace, stream);
}

}  // namespace llmc::cuda
