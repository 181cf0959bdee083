// RMSNorm forward, from a naive kernel to the one that ships. The steps and their numbers are those of
// layernorm_forward.cu, which explains them and the helpers at more length.
//
//   make rmsnorm_forward && ./rmsnorm_forward 8
//
// inp and out are (N,C), weight is (C), and rstd is (N), for the backward pass.
//
//   rstd = 1 / sqrt(sum(x^2) / C + eps)     out = x * rstd * weight
//
// With no mean, a row has one reduction instead of two, and the simple kernels read it twice instead of three times.
// That changes which step pays: against 4, kernel 5 measures wide accesses alone, 6 registers alone, and 8 both.
// The gains quoted are rounded from an H100 in bf16 at 8192 x 768, with a cold cache.
#include "dev/cuda/norm/common.cuh"
#include "llmc/base/fastdiv.h"

namespace llmc::lab {

// Kernel 1: the CPU's loop, with a thread for each row.
// No access coalesces, so it reaches about 6% of a copy's speed. A long running sum in fp32 loses too many bits.
template <class floatX>
__global__ void rmsnorm_forward_kernel1(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N,
                                        int C) {
    const int64_t n = global_thread();
    if (n >= N) return;
    inp += n * C;
    out += n * C;

    double squares = 0;
    for (int c = 0; c < C; c++) {
        const float x = to_float(inp[c]);
        squares += x * x;
    }
    const float s = rsqrtf(static_cast<float>(squares) / C + kEps);

    for (int c = 0; c < C; c++) {
        out[c] = from_float<floatX>(to_float(inp[c]) * s * to_float(weight[c]));
    }
    rstd[n] = s;
}

// Kernel 2: a block for each row.
// Neighbouring threads read neighbouring elements, and tree_sum adds their sums pairwise in shared memory. About 11
// times the speed of 1.
template <class floatX>
__global__ void rmsnorm_forward_kernel2(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int /*N*/,
                                        int C) {
    const int64_t n = blockIdx.x;
    inp += n * C;
    out += n * C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float x = to_float(inp[c]);
        squares += x * x;
    }
    const float s = rsqrtf(tree_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        out[c] = from_float<floatX>(to_float(inp[c]) * s * to_float(weight[c]));
    }
    if (threadIdx.x == 0) rstd[n] = s;
}

// Kernel 3: 2 with warp shuffles instead of the tree, so two barriers at any block size.
// Under 5% faster than 2: there is only one sum to speed up.
template <class floatX>
__global__ void rmsnorm_forward_kernel3(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int /*N*/,
                                        int C) {
    const int64_t n = blockIdx.x;
    inp += n * C;
    out += n * C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float x = to_float(inp[c]);
        squares += x * x;
    }
    const float s = rsqrtf(block_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        out[c] = from_float<floatX>(to_float(inp[c]) * s * to_float(weight[c]));
    }
    if (threadIdx.x == 0) rstd[n] = s;
}

// Kernel 4: a warp for each row, which needs no barrier at all. About 10% faster than 3.
template <class floatX>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel4(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N, int C) {
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;  // a whole warp leaves together, so no shuffle misses a lane
    inp += n * C;
    out += n * C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float x = to_float(inp[c]);
        squares += x * x;
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        out[c] = from_float<floatX>(to_float(inp[c]) * s * to_float(weight[c]));
    }
    if (lane == 0) rstd[n] = s;
}

// Kernel 5: 4 with vectorised 128-bit accesses, as x128 packs of 8 bf16 or 4 fp32.
// The row is still read twice, but the cache serves the second read. About 25% faster than 4.
template <class floatX>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel5(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N, int C) {
    using x128 = Packed128<floatX>;
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;
    inp += n * C;
    out += n * C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c);
        for (int i = 0; i < x128::size; i++) squares += x[i] * x[i];
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c), w = load128(weight + c);
        store128(out + c, x128::from([&](int i) { return x[i] * s * w[i]; }));
    }
    if (lane == 0) rstd[n] = s;
}

// Kernel 6: 4 with the row in registers, so that it is read once.
// A lane holds 24 elements, a warp 768 columns, and a block is (threads of a row, rows). kExact says that C is a
// multiple of 768, which compiles the bounds tests away. It saves only a read that the cache served, so it is no faster
// than 4 on the small tensor, and gains less than 5 does on a large one.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel6(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N, int C) {
    // Threads past the last row repeat it and store nothing. They cannot leave, since row_sum may have a barrier.
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize;  // this lane's first column
    inp += n * C;
    out += n * C;

    float x[kLaneColumns];
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        const int c = first + k * kWarpSize;
        x[k] = kExact || c < C ? to_float(inp[c]) : 0.0f;
    }

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) squares += x[k] * x[k];
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        const int c = first + k * kWarpSize;
        if (kExact || c < C) out[c] = from_float<floatX>(x[k] * s * to_float(weight[c]));
    }
    if (threadIdx.x == 0) rstd[n] = s;
}

// Kernel 7: 6 with two elements in each access, which halves the memory instructions. About 25% faster than 6.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel7(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N, int C) {
    constexpr int kLoads = kLaneColumns / 2, kStride = kWarpSize * 2;
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * 2;
    inp += n * C;
    out += n * C;

    float2 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? load_pair(inp + c) : float2{};
    }

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        squares += x[k].x * x[k].x;
        squares += x[k].y * x[k].y;
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        if (!kExact && c >= C) continue;
        const float2 w = load_pair(weight + c);
        store_pair(out + c, x[k].x * s * w.x, x[k].y * s * w.y);
    }
    if (threadIdx.x == 0) rstd[n] = s;
}

// Kernel 8: the row in registers, as in 6, moved as x128 packs, as in 5.
// In bf16 a row of 768 costs each lane 3 loads and 3 stores, besides the weights. About 30% faster than 6, but level
// with 5: for RMSNorm it is the wide accesses that pay.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel8(floatX* out, float* rstd, const floatX* inp, const floatX* weight, int N, int C) {
    using x128 = Packed128<floatX>;
    constexpr int kLoads = kLaneColumns / x128::size;  // packs that a lane holds
    constexpr int kStride = kWarpSize * x128::size;    // columns from one of them to the next

    // A block is (threads of a row, rows). Threads past the last row repeat it, so that they reach row_sum's barriers.
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    inp += n * C;
    out += n * C;

    // The one read of the row. A pack beyond its end is zeros, and so adds nothing below.
    x128 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? load128(inp + c) : x128{};
    }

    // Each lane sums its own squares, and row_sum gives every lane the sum over the row.
    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        for (int i = 0; i < x128::size; i++) squares += x[k][i] * x[k][i];
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    // The one write. Each result is computed in fp32 and rounded once, as it is packed.
    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        if (!kExact && c >= C) continue;
        const x128 w = load128(weight + c);
        store128(out + c, x128::from([&](int i) { return x[k][i] * s * w[i]; }));
    }
    if (threadIdx.x == 0) rstd[n] = s;
}

// Kernel 9: 8 split in two, the statistics and then the scaling.
// The row comes from memory twice, so three tensors move instead of two. About a quarter slower than 8.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    rmsnorm_forward_kernel9_statistics(float* rstd, const floatX* inp, int N, int C) {
    using x128 = Packed128<floatX>;
    constexpr int kLoads = kLaneColumns / x128::size, kStride = kWarpSize * x128::size;
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    inp += n * C;

    x128 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? load128(inp + c) : x128{};
    }

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        for (int i = 0; i < x128::size; i++) squares += x[k][i] * x[k][i];
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);
    if (row < N && threadIdx.x == 0) rstd[n] = s;
}

// The blocks take the last rows first, since those are the ones still in L2. A GPU has no instruction for integer
// division, so FastDiv divides by the packs in a row with a multiply and a shift.
template <class floatX>
__global__ void rmsnorm_forward_kernel9(floatX* out, const float* rstd, const floatX* inp, const floatX* weight,
                                        uint32_t packs, FastDiv row_packs) {
    using x128 = Packed128<floatX>;
    const uint32_t pack = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (pack >= packs) return;
    const uint32_t n = row_packs.quotient(pack), c = row_packs.remainder(pack) * x128::size;
    const int64_t at = int64_t{pack} * x128::size;

    const float s = rstd[n];
    const x128 x = load128(inp + at), w = load128(weight + c);
    store128(out + at, x128::from([&](int i) { return x[i] * s * w[i]; }));
}

// Kernel 10 is the shipped one, forward_kernel in llmc/cuda/layernorm/forward.cuh. It is 8 for any width, with
// programmatic dependent launch (PDL) and L2 prefetch on Hopper. About 10% faster than 8.

// ---- Launching them

template <class floatX>
void launch_rmsnorm_forward(int kernel_num, const NormForward& args, int block_size, cudaStream_t stream) {
    const Forward<floatX> t(args);
    const int N = t.N, C = t.C;
    const auto run = [&](auto kernel, const Launch& how) { launch(kernel, how, t.out, t.rstd, t.inp, t.weight, N, C); };
    const Launch rows = rows_in_registers(N, C, block_size, stream);
    const bool exact = C % kWarpColumns == 0;
    const auto in_registers = [&](auto exact_kernel, auto kernel) { run(exact ? exact_kernel : kernel, rows); };

    switch (kernel_num) {
        case 1: return run(rmsnorm_forward_kernel1<floatX>, thread_per_item(N, stream, block_size));
        case 2: return run(rmsnorm_forward_kernel2<floatX>, block_per_row(N, block_size, stream));
        case 3: return run(rmsnorm_forward_kernel3<floatX>, block_per_row(N, block_size, stream));
        case 4: return run(rmsnorm_forward_kernel4<floatX>, warp_per_row(N, block_size, stream));
        case 5: return run(rmsnorm_forward_kernel5<floatX>, warp_per_row(N, block_size, stream));
        case 6: return in_registers(rmsnorm_forward_kernel6<floatX, true>, rmsnorm_forward_kernel6<floatX, false>);
        case 7: return in_registers(rmsnorm_forward_kernel7<floatX, true>, rmsnorm_forward_kernel7<floatX, false>);
        case 8: return in_registers(rmsnorm_forward_kernel8<floatX, true>, rmsnorm_forward_kernel8<floatX, false>);
        case 9: {
            launch(exact ? rmsnorm_forward_kernel9_statistics<floatX, true>
                         : rmsnorm_forward_kernel9_statistics<floatX, false>,
                   rows, t.rstd, t.inp, N, C);
            const int row_packs = C / Packed128<floatX>::size, packs = N * row_packs;
            return launch(rmsnorm_forward_kernel9<floatX>, thread_per_item(packs, stream, block_size), t.out, t.rstd,
                          t.inp, t.weight, packs, FastDiv(row_packs));
        }
        case 10: return shipped_forward(args, stream);
        default: no_kernel(kernel_num);
    }
}

Entry rmsnorm_forward_entry() {
    const std::vector<int> blocks = {64, 128, 256, 512, 1024};
    const std::vector<NormVariant> variants = {
        {1, "a thread for each row", {32, 64, 128}},
        {2, "a block for each row: coalesced, with a tree in shared memory", blocks},
        {3, "shuffles instead of the tree", blocks},
        {4, "a warp for each row: no barriers", blocks},
        {5, "4 with 128-bit accesses; each pass still reads the row", blocks, kPacks},
        {6, "4 with the row in registers: one read, by scalar loads", blocks, kRowInRegisters},
        {7, "6 with two elements in each access", blocks, kRowInRegisters | kPairs},
        {8, "6 with packed 128-bit accesses", blocks, kRowInRegisters | kPacks},
        {9, "two packed kernels: statistics, then scaling", blocks, kRowInRegisters | kPacks | kIntIndex},
        {10, "shipped: 8 for any width, in a dependent launch", {0}},
    };
    return forward_entry("rmsnorm_forward", NormKind::Rms, Residual::Absent, variants,
                         {launch_rmsnorm_forward<float>, launch_rmsnorm_forward<bf16>, launch_rmsnorm_forward<fp16>});
}

}  // namespace llmc::lab

#ifndef LLMC_LAB_NO_MAIN  // the emulator's test includes this file
int main(int argc, char** argv) { return llmc::lab::run_lab(llmc::lab::rmsnorm_forward_entry(), argc, argv); }
#endif
