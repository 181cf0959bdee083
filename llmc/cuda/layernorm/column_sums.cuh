// The last kernel of every backward pass: adds up the partial column sums in a fixed order, where atomics would make
// the bits depend on timing. A block is (32 columns, 16 slices). Each thread sums every 16th partial of its column, and
// after one __syncthreads the first warp adds the slices. With PDL it is resident before the partials are ready.
#pragma once

#include "llmc/cuda/layernorm/values.cuh"
#include "llmc/norm.h"

namespace llmc::cuda::norm {

inline constexpr int kSumColumns = 32, kSumSlices = 16;  // a block

// Block (x, y) finishes kSumColumns columns of sum y, from `partials` (count, kColumnSums, C).
template <class T>
__global__ void __launch_bounds__(kSumColumns* kSumSlices)
    column_sums_kernel(const NormBackward a, const float* partials, int count) {
    // Loads in flight. 9 x 16 slices covers the partials of an H100's 132 SMs in one round.
    constexpr int kAhead = 9;
    __shared__ float slices[kSumSlices][kSumColumns];
    pdl_launch_dependents();
    void* sums = blockIdx.y == 0 ? a.dweight : blockIdx.y == 1 ? a.dbias : a.dinp_sum;
    const int64_t c = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
    pdl_wait();
    if (!sums) return;

    // All of a round's loads are issued before the first is added, so that their latencies overlap.
    float total = 0;
    for (int first = static_cast<int>(threadIdx.y); first < count && c < a.C; first += kAhead * kSumSlices) {
        float terms[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; i++) {
            const int partial = first + i * kSumSlices;
            terms[i] = partial < count ? partials[(partial * kColumnSums + blockIdx.y) * a.C + c] : 0;
        }
#pragma unroll
        for (const float term : terms) total += term;
    }
    slices[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y != 0 || c >= a.C) return;

#pragma unroll
    for (int slice = 1; slice < kSumSlices; slice++) total += slices[slice][threadIdx.x];
    if (blockIdx.y < 2) total = __fmul_rn(total, a.scale);  // dinp has the scale in it already
    with_param_type<T>(a.grad_dtype, [&](auto tag) {
        auto* target = static_cast<decltype(tag)*>(sums) + c;
        *target = from_float<decltype(tag)>(a.accumulate ? to_float(*target) + total : total);
    });
}

}  // namespace llmc::cuda::norm
