// The passes of FP8 training that cannot be fused into another kernel: casting a gradient, transposing an FP8 matrix,
// and quantising the weights. Rows and columns are multiples of 16, and addresses of 16 bytes.
#pragma once

#include "llmc/cuda/common/spans.cuh"
#include "llmc/ops/fp8.h"

namespace llmc::cuda::fp8 {

template <class F, class E>
__global__ void cast_kernel(Fp8Out<F> to, const E* from, int64_t count) {
    const int64_t at = global_thread() * 8;
    if (at < count) store_fp8x8(to, at, load_span<8>(from + at));
}

template <class F, class E>
void cast(Fp8Out<F> to, const E* from, int64_t count, cudaStream_t stream) {
    launch(cast_kernel<F, E>, thread_per_item(count / 8, stream), to, from, count);
}

// ---- Transposing. A block takes 128x128 bytes through shared memory, so that it reads and writes whole cache lines.

inline constexpr int kTransposeSide = 128, kTransposeThreads = 256;

// to (columns,rows) = from (rows,columns)^T, for each matrix blockIdx.y. A thread transposes 16x4 bytes in registers,
// by byte permutations. The XOR swizzle keeps both the writes and the reads of shared memory free of bank conflicts.
template <class Byte>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(Byte* to, const Byte* from, int64_t rows, int columns) {
    __shared__ uint4 transposed[kTransposeSide][8];
    const int across = (columns + kTransposeSide - 1) / kTransposeSide, band = threadIdx.x / 32,
              word = threadIdx.x % 32;
    const int64_t first_row = int64_t{blockIdx.x / across} * kTransposeSide, matrix = blockIdx.y * rows * columns;
    const int first_column = blockIdx.x % across * kTransposeSide;
    pdl_launch_dependents();
    pdl_wait();
    uint32_t in[16] = {}, out[4][4];
    if (first_row + 16 * band < rows && first_column + 4 * word < columns) {
        const Byte* corner = from + matrix + (first_row + 16 * band) * columns + first_column + 4 * word;
#pragma unroll
        for (int r = 0; r < 16; r++) in[r] = *reinterpret_cast<const uint32_t*>(corner + r * columns);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t *four = in + i / 2 * 4, pick = i % 2 == 0 ? 0x5140 : 0x7362;
        const uint32_t upper = __byte_perm(four[0], four[1], pick), lower = __byte_perm(four[2], four[3], pick);
        out[i % 2 * 2][i / 2] = __byte_perm(upper, lower, 0x5410);
        out[i % 2 * 2 + 1][i / 2] = __byte_perm(upper, lower, 0x7632);
    }
#pragma unroll
    for (int c = 0; c < 4; c++)
        transposed[4 * word + c][band ^ word % 8] = {out[c][0], out[c][1], out[c][2], out[c][3]};
    __syncthreads();
#pragma unroll
    for (int c = threadIdx.x / 8, packet = threadIdx.x % 8; c < kTransposeSide; c += kTransposeThreads / 8) {
        if (first_column + c >= columns || first_row + 16 * packet >= rows) continue;
        *reinterpret_cast<uint4*>(to + matrix + (first_column + c) * rows + first_row + 16 * packet) =
            transposed[c][packet ^ c / 4 % 8];
    }
}

template <class F>
void transpose(F* to, const F* from, int64_t rows, int columns, cudaStream_t stream, int matrices = 1) {
    const dim3 grid(static_cast<unsigned>(ceil_div(rows, kTransposeSide) * ceil_div(columns, kTransposeSide)),
                    matrices);
    launch(transpose_kernel<uint8_t>, {grid, kTransposeThreads, 0, stream, true}, &to->bits, &from->bits, rows,
           columns);
}

// ---- Weights. The grids are (blocks, matrices).

inline constexpr int kWeightThreads = 256, kMaxWeightBlocks = 1024;

// For each matrix: enough in all to fill a large GPU, as long as a thread has eight packets. It is not tuned.
inline int weight_blocks(int matrices, int64_t size) {
    return static_cast<int>(std::min(ceil_div(kMaxWeightBlocks, matrices), ceil_div(size, 64 * kWeightThreads)));
}

// Each block's share of a matrix's absolute maximum (amax).
template <class E>
__global__ void largest_kernel(float* largest, const E* weights, int64_t size) {
    float own = 0.0f;
    for (int64_t at = global_thread() * 8; at < size; at += 8 * gridDim.x * kWeightThreads) {
        const Span<8> w = load_span<8>(weights + blockIdx.y * size + at);
#pragma unroll
        for (int i = 0; i < 8; i++) own = fmaxf(own, fabsf(w[i]));
    }
    own = block_max(own);
    if (threadIdx.x == 0) largest[blockIdx.y * gridDim.x + blockIdx.x] = own;
}

// The scale is the power of two that puts the largest weight in [128, 256), divided by any dither.
template <class E>
__global__ void round_weights_kernel(e4m3* rounded, float* unscales, const float* largest, const E* weights,
                                     int64_t size, const float* dither) {
    float most = 0.0f;
    for (unsigned i = threadIdx.x; i < gridDim.x; i += kWeightThreads)
        most = fmaxf(most, largest[blockIdx.y * gridDim.x + i]);
    most = block_max(most);
    const float power = __uint_as_float(__float_as_uint(fminf(fmaxf(most, 0x1p-40f), 0x1p40f)) & 0x7f800000u) / 128;
    const float unscale = dither ? power * *dither : power;
    if (global_thread() == 0) unscales[blockIdx.y * kUnscaleStride] = unscale;
    const Fp8Out<e4m3> to{rounded + blockIdx.y * size, 1.0f / unscale};
    for (int64_t at = global_thread() * 8; at < size; at += 8 * gridDim.x * kWeightThreads) {
        store_fp8x8(to, at, load_span<8>(weights + blockIdx.y * size + at));
    }
}

inline size_t round_weights_workspace(int matrices) { return sizeof(float) * (kMaxWeightBlocks + matrices); }

template <class E>
void round_weights(e4m3* rounded, e4m3* transposed, float* unscales, const E* weights, int matrices, int rows,
                   int columns, void* workspace, cudaStream_t stream, const float* dither = nullptr) {
    const int64_t size = int64_t{rows} * columns;
    const Launch how{dim3(weight_blocks(matrices, size), matrices), kWeightThreads, 0, stream};
    auto* largest = static_cast<float*>(workspace);
    launch(largest_kernel<E>, how, largest, weights, size);
    launch(round_weights_kernel<E>, how, rounded, unscales, largest, weights, size, dither);
    transpose(transposed, rounded, rows, columns, stream, matrices);
}

}  // namespace llmc::cuda::fp8
