// Casts an array from one element type to another. It is bound by memory, so a thread takes W values in one access each
// way: 16 bytes of fp32, and 8 of bf16.
#pragma once

#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

template <int W, class E>
struct alignas(W * sizeof(E)) CastSpan {
    E values[W];
};

template <int W, class To, class From>
__global__ void cast_array_kernel(CastSpan<W, To>* out, const CastSpan<W, From>* inp, int64_t spans) {
    const int64_t at = global_thread();
    if (at >= spans) return;
    const CastSpan<W, From> from = inp[at];
    CastSpan<W, To> to;
#pragma unroll
    for (int i = 0; i < W; i++) to.values[i] = narrow<To>(widen(from.values[i]));
    out[at] = to;
}

template <int W = 4, class To, class From>
void cast_array(To* out, const From* inp, int64_t count, cudaStream_t stream) {
    if constexpr (W > 1) {
        const auto aligned = [](const auto* memory) {
            return reinterpret_cast<uintptr_t>(memory) % (W * sizeof *memory) == 0;
        };
        if (count % W != 0 || !aligned(out) || !aligned(inp)) return cast_array<1>(out, inp, count, stream);
    }
    launch(cast_array_kernel<W, To, From>, thread_per_item(count / W, stream), reinterpret_cast<CastSpan<W, To>*>(out),
           reinterpret_cast<const CastSpan<W, From>*>(inp), count / W);
}

}  // namespace llmc::cuda
