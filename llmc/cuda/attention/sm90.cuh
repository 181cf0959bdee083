// Launches the Hopper attention kernels: bf16, head sizes 64 and 128. To understand them, read sm90_pipeline.cuh, which
// is the frame that all three share, and then sm90_forward.cuh and sm90_backward.cuh.
#pragma once

#include "llmc/cuda/attention/sm90_backward.cuh"
#include "llmc/cuda/attention/sm90_forward.cuh"

namespace llmc::cuda::sm90_attention {

inline bool supports(const Attention<bf16>& job) {
    return device_limits().arch == 90 && (job.heads.HS == 64 || job.heads.HS == 128) &&
           aligned16(job.qkv, job.out, job.dout, job.dqkv, job.out8);
}

inline Job describe_job(const Attention<bf16>& attention) {
    Job job(attention);
    job.chunks = static_cast<int>(ceil_div(job.T, kChunk));
    job.qkv_map = make_tensor_map(job.qkv, job.heads.qkv_width(), job.T, job.B);
    return job;
}

template <template <int, bool> class Kernel>
void launch_for_head_size(const Job& job, int heads, cudaStream_t stream) {
    const bool bounded = job.heads.window < job.T || job.heads.documents.spans != nullptr;
    const auto launch_64 = bounded ? launch_kernel<Kernel<64, true>> : launch_kernel<Kernel<64, false>>;
    const auto launch_128 = bounded ? launch_kernel<Kernel<128, true>> : launch_kernel<Kernel<128, false>>;
    (job.heads.HS == 64 ? launch_64 : launch_128)(job, heads, stream);
}

// Templates, so that only builds in bf16 compile the kernels.
template <class E>
void forward(const Attention<E>& attention, cudaStream_t stream) {
    launch_for_head_size<Forward>(describe_job(attention), attention.heads.NH, stream);
}

// Offsets in the backward pass's workspace, which starts with the statistics.
struct Workspace {
    int64_t sum_rows;  // of column sums, which add up to dqkv's
    size_t column_sums, bytes;

    Workspace(const Heads& heads, int B, int T)
        : sum_rows(4 * ceil_div(T, kChunk) * B),
          column_sums(sizeof(ChunkStats) * ceil_div(T, kChunk) * B * heads.NH),
          bytes(column_sums + round_up(sum_rows * heads.qkv_width() * sizeof(float), 256)) {}
};

// What the backward kernels can do to a gradient as they store it. Job describes each.
struct GradientEpilogue {
    const float *rope_frequencies = nullptr, *qk_rstd = nullptr;
    Fp8Out<e5m2> dqkv8{};
    bool sum_columns = false;
};

// The query kernel comes first, since it leaves the statistics that the key kernel reads.
template <class E>
void backward(const Attention<E>& attention, const GradientEpilogue& epilogue, const Workspace& at, char* workspace,
              cudaStream_t stream) {
    Job job = describe_job(attention);
    job.out_map = make_tensor_map(job.out, job.heads.out_width(), job.T, job.B);
    job.dout_map = make_tensor_map(job.dout, job.heads.out_width(), job.T, job.B);
    job.rope_frequencies = epilogue.rope_frequencies;
    job.qk_rstd = epilogue.qk_rstd;
    job.dqkv8 = epilogue.dqkv8;
    job.stats = reinterpret_cast<ChunkStats*>(workspace);
    job.column_sums = epilogue.sum_columns ? reinterpret_cast<float*>(workspace + at.column_sums) : nullptr;
    launch_for_head_size<QueryBackward>(job, job.heads.NH, stream);
    launch_for_head_size<KeyBackward>(job, job.heads.NKV, stream);
}

}  // namespace llmc::cuda::sm90_attention
