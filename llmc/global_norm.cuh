// Whole arrays reduced to one number, in a fixed order: the mean loss and the gradient norm.
#pragma once

#include "llmc/cuda/common/spans.cuh"

namespace llmc::cuda {

struct AddScaled {
    float scale;
    LLMC_DEVICE float operator()(float old, float sum) const { return old + scale * sum; }
};
struct SquareRoot {
    LLMC_DEVICE float operator()(float, float sum) const { return sqrtf(sum); }
};

// One block. *total = finish(*total, the sum of the values).
template <class Finish>
__global__ void total_kernel(float* total, const float* values, int64_t count, Finish finish) {
    float sum = 0.0f;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += values[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total = finish(*total, sum);
}

inline void add_sum(float* total, const float* values, float scale, int64_t count, cudaStream_t stream) {
    launch(total_kernel<AddScaled>, {1, 1024, 0, stream}, total, values, count, AddScaled{scale});
}

// A grid-stride loop that leaves one partial sum for each block, which total_kernel then adds up.
template <int W>
__global__ void sum_squares_kernel(float* partial, const float* values, int64_t count) {
    Span<W> sums{};
#pragma unroll 4
    for (int64_t at = global_thread() * W; at < count; at += int64_t{gridDim.x} * blockDim.x * W) {
        const Span<W> x = load_span<W>(values + at);
#pragma unroll
        for (int i = 0; i < W; i++) sums[i] = fmaf(x[i], x[i], sums[i]);
    }
#pragma unroll
    for (int i = 1; i < W; i++) sums[0] += sums[i];
    const float sum = block_sum(sums[0]);
    if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

// Not tied to the GPU, so that the norm has the same bits on any. 1056 is eight blocks for each of an H100's 132 SMs.
inline constexpr int kMaxNormBlocks = 1056;
inline constexpr size_t kGlobalNormWorkspace = kMaxNormBlocks * sizeof(float);

inline void global_norm(float* norm, const float* values, int64_t count, void* workspace, cudaStream_t stream) {
    auto* partial = static_cast<float*>(workspace);
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(kMaxNormBlocks, ceil_div(count, 16384)));
    const auto run = [&](auto W) { launch(sum_squares_kernel<W()>, {blocks, 256, 0, stream}, partial, values, count); };
    with_span_width<float>(run, count, values);
    launch(total_kernel<SquareRoot>, {1, 1024, 0, stream}, norm, partial, blocks, SquareRoot{});
}

}  // namespace llmc::cuda
