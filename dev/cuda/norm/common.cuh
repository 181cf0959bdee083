// What the five norm programs share besides llmc/cuda_utils.cuh: a few device helpers, and their launch shapes.
#pragma once

#include <algorithm>

#include "dev/cuda/norm/entries.h"
#include "llmc/cuda/layernorm/tiles.h"
#include "llmc/cuda_utils.cuh"

namespace llmc::lab {

using namespace cuda;
using cuda::norm::kColumnSums;

inline constexpr float kEps = 1e-5f;
inline constexpr int kWarpColumns = kLaneColumns * kWarpSize;  // that one warp holds in registers: 768

// ---- Two neighbouring elements in one access

template <class floatX>
LLMC_DEVICE float2 load_pair(const floatX* from) {
    if constexpr (sizeof(floatX) == 4) {
        return *reinterpret_cast<const float2*>(from);
    } else {
        return unpack_pair<floatX>(*reinterpret_cast<const uint32_t*>(from));
    }
}

template <class floatX>
LLMC_DEVICE void store_pair(floatX* to, float x, float y) {
    if constexpr (sizeof(floatX) == 4) {
        *reinterpret_cast<float2*>(to) = {x, y};
    } else {
        *reinterpret_cast<uint32_t*>(to) = pack_pair<floatX>(x, y);
    }
}

// ---- Sums over a block. Every thread of the block must make each call, since there are barriers in it.

// For a one-dimensional block whose size is a power of two, with a float of dynamic shared memory for each thread.
// Half of the threads add the other half's values to their own, until one value is left.
LLMC_DEVICE float tree_sum(float value) {
    float* tree = dynamic_shared<float>();
    __syncthreads();  // an earlier call's result has been read
    tree[threadIdx.x] = value;
    for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) tree[threadIdx.x] += tree[threadIdx.x + half];
    }
    __syncthreads();
    return tree[0];
}

// For a block of (threads of a row, rows). Adds up one value from each warp of this thread's row.
LLMC_DEVICE float sum_of_warps(float value) {
    __shared__ float per_warp[1024 / kWarpSize];
    const unsigned lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
    __syncthreads();  // an earlier call's values have been read
    if (lane == 0) per_warp[threadIdx.y * warps + threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return warp_sum(lane < warps ? per_warp[threadIdx.y * warps + lane] : 0.0f);
}

// The sum over the blockDim.x threads of a row. If they are one warp, that takes shuffles alone.
LLMC_DEVICE float row_sum(float value) {
    value = warp_sum(value);
    return blockDim.x == kWarpSize ? value : sum_of_warps(value);
}

// Two at once, so that the latencies of their shuffles overlap.
LLMC_DEVICE float2 row_sum(float x, float y) {
    x = warp_sum(x);
    y = warp_sum(y);
    if (blockDim.x == kWarpSize) return {x, y};
    return {sum_of_warps(x), sum_of_warps(y)};
}

// Sums the columns of `shared` (rows, C), which the block has just written, into `partial` (C).
LLMC_DEVICE void add_up_rows(float* partial, const float* shared, int rows, int C) {
    __syncthreads();
    for (int c = threadIdx.y * blockDim.x + threadIdx.x; c < C; c += blockDim.x * blockDim.y) {
        float total = 0;
        for (int row = 0; row < rows; row++) total += shared[row * C + c];
        partial[c] = total;
    }
    __syncthreads();  // `shared` may now be written again
}

// For a block of (threads of a row, rows) whose lanes each hold the sums of 24 columns: adds them up over the block's
// rows into `partial` (C), through (rows, C) floats of dynamic shared memory. A lane's columns are in runs of kWidth,
// and the run that starts with sums[k] is at column first + k * 32.
template <int kWidth>
LLMC_DEVICE void store_column_sums(float* partial, const float (&sums)[kLaneColumns], int first, int C) {
    float* shared = dynamic_shared<float>();
    float* mine = shared + threadIdx.y * C + first;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k += kWidth) {
        if (first + k * kWarpSize >= C) continue;
        if constexpr (kWidth >= f128::size) {  // one float at a time, lanes this far apart would have bank conflicts
            for (int i = 0; i < kWidth; i += f128::size)
                store128(mine + k * kWarpSize + i, f128::from([&](int j) { return sums[k + i + j]; }));
        } else {
            for (int i = 0; i < kWidth; i++) mine[k * kWarpSize + i] = sums[k + i];
        }
    }
    add_up_rows(partial, shared, blockDim.y, C);
}

// ---- A call's tensors, with their types

template <class floatX>
struct Forward {
    floatX *out, *sum;                             // (N,C)
    float *mean, *rstd;                            // (N)
    const floatX *inp, *residual, *weight, *bias;  // (N,C), (N,C), (C), (C)
    int N, C;

    explicit Forward(const NormForward& a)
        : out(static_cast<floatX*>(a.out)),
          sum(static_cast<floatX*>(a.sum)),
          mean(a.mean),
          rstd(a.rstd),
          inp(static_cast<const floatX*>(a.inp)),
          residual(static_cast<const floatX*>(a.residual)),
          weight(static_cast<const floatX*>(a.weight)),
          bias(static_cast<const floatX*>(a.bias)),
          N(static_cast<int>(a.layout.rows)),
          C(static_cast<int>(a.C)) {}
};

template <class floatX>
struct Backward {
    floatX* dinp;                       // (N,C)
    float *dweight, *dbias, *partials;  // (C), (C), (max_partials(N), 3, C)
    const floatX *dout, *inp, *weight;  // (N,C), (N,C), (C)
    const float *mean, *rstd;           // (N)
    int N, C;

    explicit Backward(const NormBackward& a)
        : dinp(static_cast<floatX*>(a.dinp)),
          dweight(static_cast<float*>(a.dweight)),
          dbias(static_cast<float*>(a.dbias)),
          partials(static_cast<float*>(a.workspace)),
          dout(static_cast<const floatX*>(a.dout)),
          inp(static_cast<const floatX*>(a.inp)),
          weight(static_cast<const floatX*>(a.weight)),
          mean(a.mean),
          rstd(a.rstd),
          N(static_cast<int>(a.layout.rows)),
          C(static_cast<int>(a.C)) {}
};

// ---- Launch shapes. A Launch is {grid, block, bytes of dynamic shared memory, stream}, as in <<< >>>.

inline Launch block_per_row(int N, int block_size, cudaStream_t stream) {
    return {static_cast<unsigned>(N), static_cast<unsigned>(block_size), block_size * sizeof(float), stream};
}

inline Launch warp_per_row(int N, int block_size, cudaStream_t stream) {
    return thread_per_item(int64_t{N} * kWarpSize, stream, block_size);
}

// A warp for every 768 columns.
inline int row_threads(int64_t C) { return static_cast<int>(ceil_div(C, kWarpColumns)) * kWarpSize; }

// Blocks of (threads of a row, as many rows as fit).
inline Launch rows_in_registers(int N, int C, int block_size, cudaStream_t stream) {
    const int threads = row_threads(C), rows = std::max(1, block_size / threads);
    return {static_cast<unsigned>(ceil_div(N, rows)), dim3(threads, rows), 0, stream};
}

// Each warp's own dweight (C), and for LayerNorm its dbias too.
inline size_t shared_sums_bytes(NormKind kind, int64_t C, int block_size) {
    return sizeof(float) * (block_size / kWarpSize) * (kind == NormKind::Layer ? 2 : 1) * C;
}

// A grid of (column blocks, strips), for `threads` threads across a row. It has enough strips of rows to give each SM
// 16 blocks, but none of fewer than 16 rows.
inline Launch column_strips(int N, int threads, cudaStream_t stream) {
    Launch how = thread_per_item(threads, stream, 96);
    const int filling = 16 * device_limits().sm_count / static_cast<int>(how.grid.x);
    how.grid.y = std::clamp(filling, 1, std::min(max_partials(N), static_cast<int>(ceil_div(N, 16))));
    return how;
}

// Cuts a grid down to the blocks that are resident at once. The kernel then loops over the rows.
template <class Kernel>
Launch persistent(Kernel kernel, Launch how, size_t shared_bytes, int N) {
    const int per_sm = resident_blocks(kernel, static_cast<int>(how.block.x * how.block.y), shared_bytes);
    how.grid = std::min({static_cast<int>(how.grid.x), per_sm * device_limits().sm_count, max_partials(N)});
    how.shared_bytes = shared_bytes;
    return how;
}

}  // namespace llmc::lab
