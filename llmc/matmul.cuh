// The SIMT GEMM, for shapes and GPUs that nothing faster serves, and the small kernels that cuBLASLt's GEMMs need
// beside them. llmc/cuda/matmul.cu chooses among this, cuBLASLt, and the Hopper kernels in llmc/cuda/matmul.
#pragma once

#include "llmc/base/noise.h"
#include "llmc/cuda/common/gemm.h"
#include "llmc/cuda/common/simt_tile.cuh"

namespace llmc::cuda {

template <class E>
LLMC_DEVICE SimtTile::Strided<E> tile_of(Operand operand, int64_t first_row, int64_t rows, int64_t K) {
    const int64_t row_step = operand.transposed ? 1 : K;
    return {static_cast<const E*>(operand.data) + blockIdx.y * rows * K + first_row * row_step, row_step,
            operand.transposed ? rows : 1, rows - first_row};
}

// A block for each 64x64 tile of the result, and blockIdx.y for the batch. E is the type of the bias.
template <class Out, class E, class A = E, class B = E>
__global__ void __launch_bounds__(SimtTile::kThreads) simt_gemm_kernel(Gemm p) {
    __shared__ SimtTile::Staging staging;
    const int64_t across = ceil_div(p.N, SimtTile::kSide);
    const int64_t first_m = blockIdx.x / across * SimtTile::kSide, first_n = blockIdx.x % across * SimtTile::kSide;
    SimtTile tile;
    tile.add_gemm(tile_of<A>(p.a, first_m, p.M, p.K), tile_of<B>(p.b, first_n, p.N, p.K), p.K, staging);
    SimtTile::each([&](int i, int j) {
        const int64_t m = first_m + SimtTile::row(i), n = first_n + SimtTile::column(j);
        if (m >= p.M || n >= p.N) return;
        const int64_t at = (blockIdx.y * p.M + m) * p.N + n;
        const AlphaBeta alpha_beta = p.applied_alpha_beta();
        const float addend = alpha_beta.addend ? to_float(static_cast<const Out*>(alpha_beta.addend)[at]) : 0.0f;
        const float bias = p.bias ? to_float(static_cast<const E*>(p.bias)[n]) : 0.0f;
        static_cast<Out*>(p.out)[at] = from_float<Out>(
            alpha_beta.alpha * (p.unscale ? *p.unscale : 1.0f) * tile.at[i][j] + bias + alpha_beta.beta * addend);
    });
}

// The output is E or fp32. Beside bf16, everything may also be fp16, as Muon has it.
template <class E>
void simt_gemm(const Gemm& p, cudaStream_t stream) {
    const auto tiles = static_cast<unsigned>(ceil_div(p.M, SimtTile::kSide) * ceil_div(p.N, SimtTile::kSide));
    const bool to_fp32 = p.out_type == DType::FP32;
    auto kernel = to_fp32 ? simt_gemm_kernel<float, E> : simt_gemm_kernel<E, E>;
    if constexpr (dtype_of<E> == DType::BF16) {
        if (p.a.fp8 == Fp8Format::E4M3) kernel = simt_gemm_kernel<E, E, e4m3, e4m3>;
        if (p.a.fp8 == Fp8Format::E5M2)
            kernel = to_fp32 ? simt_gemm_kernel<float, E, e5m2, e4m3> : simt_gemm_kernel<E, E, e5m2, e4m3>;
        if (p.type == DType::FP16) kernel = simt_gemm_kernel<fp16, fp16>;
    }
    launch(kernel, {{tiles, static_cast<unsigned>(p.batch)}, SimtTile::kThreads, 0, stream}, p);
}

// A hash of an output, by which autotuning tells whether two algorithms give the same bits. Integer atomics are exact
// in any order.
template <class Word>
__global__ void fingerprint_kernel(unsigned long long* total, const Word* words, int64_t count) {
    unsigned long long sum = 0;
    for (int64_t i = global_thread(); i < count; i += int64_t{gridDim.x} * blockDim.x) sum += hash_noise(words[i], i);
    sum = warp_reduce(sum, Sum{});
    if (threadIdx.x % kWarpSize == 0) atomicAdd(total, sum);
}

inline void fingerprint(unsigned long long* total, const void* words, int64_t count, cudaStream_t stream) {
    launch(fingerprint_kernel<uint32_t>, {8u * device_limits().sm_count, 256, 0, stream}, total,
           static_cast<const uint32_t*>(words), count);
}

template <class E>
__global__ void repeat_row_kernel(E* out, const E* row, int64_t count, int64_t width) {
    if (global_thread() < count) out[global_thread()] = row[global_thread() % width];
}

template <class E>
void repeat_row(E* out, const E* row, int64_t rows, int64_t width, cudaStream_t stream) {
    launch(repeat_row_kernel<E>, thread_per_item(rows * width, stream), out, row, rows * width, width);
}

}  // namespace llmc::cuda
