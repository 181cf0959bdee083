// A 64x64 tile of a GEMM in SIMT code, which means ordinary fp32 arithmetic with no tensor cores. It is the fallback
// for any shape, alignment and GPU. A block of 256 threads stages 16 terms of each operand in shared memory at a time,
// and each thread keeps 4x4 results in registers, so that 8 values read serve 16 multiply-adds.
#pragma once

#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

struct SimtTile {
    static constexpr int kSide = 64, kThreads = 256, kDepth = 16;
    static constexpr int kLanesPerRow = 16;

    // Depth first, so that a thread's four rows are one 128-bit load. The padding spreads a column over the banks.
    struct Staging {
        alignas(16) float a[kDepth][kSide + 4], b[kDepth][kSide + 4];
    };

    float at[4][4] = {};

    static LLMC_DEVICE int row(int i) { return threadIdx.x / kLanesPerRow * 4 + i; }
    static LLMC_DEVICE int column(int j) { return threadIdx.x % kLanesPerRow * 4 + j; }

    // Calls visit(i, j) for this thread's results.
    template <class Visit>
    static LLMC_DEVICE void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
#pragma unroll
            for (int j = 0; j < 4; j++) visit(i, j);
        }
    }

    // An operand in memory: element (i, k) is data[i * row_step + k * depth_step], and 0 from row `rows` on.
    template <class E>
    struct Strided {
        const E* data;
        int64_t row_step, depth_step, rows;

        LLMC_DEVICE void stage(float (&to)[kDepth][kSide + 4], int64_t first_k, int64_t K) const {
#pragma unroll
            for (int e = threadIdx.x; e < kSide * kDepth; e += kThreads) {
                const int i = depth_step == 1 ? e / kDepth : e % kSide, k = depth_step == 1 ? e % kDepth : e / kSide;
                to[k][i] =
                    i < rows && first_k + k < K ? to_float(data[i * row_step + (first_k + k) * depth_step]) : 0.0f;
            }
        }
    };

    // at(i, j) += the sum over k < K of a(i, k) * b(j, k). It begins and ends with a barrier.
    template <class A, class B>
    LLMC_DEVICE void add_gemm(const Strided<A>& a, const Strided<B>& b, int64_t K, Staging& staging) {
        __syncthreads();
        for (int64_t first_k = 0; first_k < K; first_k += kDepth) {
            a.stage(staging.a, first_k, K);
            b.stage(staging.b, first_k, K);
            __syncthreads();
#pragma unroll
            for (int k = 0; k < kDepth; k++) {
                const f128 x = load128(&staging.a[k][row(0)]), y = load128(&staging.b[k][column(0)]);
                each([&](int i, int j) { at[i][j] = fmaf(x[i], y[j], at[i][j]); });
            }
            __syncthreads();
        }
    }
};

}  // namespace llmc::cuda
