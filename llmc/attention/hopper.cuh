// Launches the Hopper attention kernels: bf16, head sizes 64 and 128.
#pragma once

#include "llmc/attention/hopper_backward.cuh"
#include "llmc/attention/hopper_forward.cuh"
#include "llmc/attention/hopper_one_pass.cuh"

namespace llmc::cuda::hopper_attention {

inline bool can_do(const Attention<bf16>& job) {
    return device_limits().arch == 90 && (job.heads.HS == 64 || job.heads.HS == 128) &&
           aligned16(job.qkv, job.out, job.dout, job.dqkv);
}

inline Job describe_job(const Attention<bf16>& attention) {
    Job job(attention);
    job.chunks = static_cast<int>(ceil_div(job.T, kChunk));
    job.qkv_map = make_tensor_map(job.qkv, job.heads.qkv_width(), job.T, job.B);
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

// How the backward pass runs, and its offsets in a workspace that starts with the statistics.
struct BackwardPlan {
    bool in_one_pass;
    int chunks;
    int64_t sum_rows;  // of column sums, which add up to dqkv's
    size_t column_sums, dq_sums, bytes;

    BackwardPlan(const Heads& heads, int B, int T, bool allow_one_pass)
        : in_one_pass(allow_one_pass && one_pass::suits(heads, B)),
          chunks(static_cast<int>(round_up(ceil_div(T, kChunk), in_one_pass ? 2 : 1))),
          sum_rows(int64_t{4} * B * chunks),
          column_sums(sizeof(ChunkStats) * B * chunks * heads.NH),
          dq_sums(column_sums + round_up(sum_rows * heads.qkv_width() * sizeof(float), 256)),
          bytes(dq_sums + (in_one_pass ? one_pass::dq_sums_bytes(heads, B, T) : 0)) {}
};

template <class E>
void backward(const Attention<E>& attention, Fp8Out<e5m2> dqkv8, const BackwardPlan& plan, bool sum_columns,
              char* workspace, cudaStream_t stream) {
    Job job = describe_job(attention);
    job.chunks = plan.chunks;
    job.out_map = make_tensor_map(job.out, job.heads.out_width(), job.T, job.B);
    job.dout_map = make_tensor_map(job.dout, job.heads.out_width(), job.T, job.B);
    job.dqkv8 = dqkv8;
    job.stats = reinterpret_cast<ChunkStats*>(workspace);
    job.column_sums = sum_columns ? reinterpret_cast<float*>(workspace + plan.column_sums) : nullptr;
    job.dq_sums = reinterpret_cast<float4*>(workspace + plan.dq_sums);
    if (plan.in_one_pass) return one_pass::backward(job, stream);
    launch_for_head_size<QueryBackward>(job, job.heads.NH, stream);
    launch_for_head_size<KeyBackward>(job, job.heads.NKV, stream);
}

}  // namespace llmc::cuda::hopper_attention
