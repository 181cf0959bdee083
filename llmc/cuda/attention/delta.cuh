// The first step of attention's backward pass. With P a query's probabilities and dP their gradients, softmax's
// gradient is dS = P * (dP - delta), where delta = sum(P * dP) runs over all its keys. That sum equals dout . out, so
// it can be had beforehand from HS values, and each tile of keys can then be handled alone.
#pragma once

#include "llmc/cuda/attention/job.cuh"
#include "llmc/cuda/common/spans.cuh"

namespace llmc::cuda {

inline constexpr int kDeltaLanes = 8;  // share one head of one position

template <int W, class E>
__global__ void attention_delta_kernel(Attention<E> job) {
    const int64_t row = global_thread() / kDeltaLanes, n = row / job.heads.NH;
    const bool inside = n < int64_t{job.B} * job.T;
    float dot = 0.0f;
    for (int c = threadIdx.x % kDeltaLanes * W; inside && c < job.heads.HS; c += kDeltaLanes * W) {
        const Span<W> x = load_span<W>(job.out + row * job.heads.HS + c);
        const Span<W> y = load_span<W>(job.dout + row * job.heads.HS + c);
#pragma unroll
        for (int i = 0; i < W; i++) dot = fmaf(x[i], y[i], dot);
    }
    dot = warp_reduce<kDeltaLanes>(dot, Sum{});
    if (inside && threadIdx.x % kDeltaLanes == 0) job.delta[job.row_at(n / job.T, n % job.T, row % job.heads.NH)] = dot;
}

template <class E>
void attention_delta(const Attention<E>& job, cudaStream_t stream) {
    const Launch how = thread_per_item(int64_t{job.B} * job.T * job.heads.NH * kDeltaLanes, stream);
    with_span_width<E>([&](auto W) { launch(attention_delta_kernel<W(), E>, how, job); }, job.heads.HS, job.out,
                       job.dout);
}

}  // namespace llmc::cuda
