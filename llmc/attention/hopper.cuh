// Launches the Hopper attention kernels: bf16, head sizes 64 and 128.
#pragma once

#include "llmc/attention/hopper_backward.cuh"
#include "llmc/attention/hopper_forward.cuh"

namespace llmc::cuda::hopper_attention {

inline bool can_do(const Attention<bf16>& job) {
    return device_limits().arch == 90 && (job.heads.HS == 64 || job.heads.HS == 128) &&
           aligned16(job.qkv, job.out, job.dout, job.dqkv);
}

inline Job describe_job(const Attention<bf16>& attention) {
    Job job(attention);
    job.chunks = static_cast<int>(ceil_div(job.T, kChunk));
    job.qkv_map = make_tensor_map(job.qkv, sizeof(bf16), job.heads.qkv_width(), job.T, job.B);
    return job;
}

template <template <int> class Kernel>
void launch_for_head_size(const Job& job, int heads, cudaStream_t stream) {
    (job.heads.HS == 64 ? launch_kernel<Kernel<64>> : launch_kernel<Kernel<128>>)(job, heads, stream);
}

// Templates, so that only builds in bf16 compile the kernels.
template <class E>
void forward(const Attention<E>& attention, cudaStream_t stream) {
    launch_for_head_size<Forward>(describe_job(attention), attention.heads.NH, stream);
}

inline size_t stats_bytes(const Heads& heads, int B, int T) {
    return ceil_div(T, kChunk) * B * heads.NH * sizeof(ChunkStats);
}
inline int64_t column_sum_rows(int B, int T) { return ceil_div(T, kChunk) * B * 4; }

// `stats` is stats_bytes of workspace. `column_sums`, if given, receives column_sum_rows rows that add up to dqkv's.
template <class E>
void backward(const Attention<E>& attention, void* stats, float* column_sums, cudaStream_t stream) {
    Job job = describe_job(attention);
    job.out_map = make_tensor_map(job.out, sizeof(bf16), job.heads.out_width(), job.T, job.B);
    job.dout_map = make_tensor_map(job.dout, sizeof(bf16), job.heads.out_width(), job.T, job.B);
    job.stats = static_cast<ChunkStats*>(stats);
    job.column_sums = column_sums;
    launch_for_head_size<QueryBackward>(job, job.heads.NH, stream);
    launch_for_head_size<KeyBackward>(job, job.heads.NKV, stream);
}

}  // namespace llmc::cuda::hopper_attention
