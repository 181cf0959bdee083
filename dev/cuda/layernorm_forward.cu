// LayerNorm forward, from a naive kernel to the one that ships.
//
//   make layernorm_forward
//   ./layernorm_forward 8      checks kernel 8, then times it at each block size
//   ./layernorm_forward        all of them
//
// inp and out are (N,C), where N = B * T. weight and bias are (C). mean and rstd are (N), for the backward pass.
//
//   mean = sum(x) / C     rstd = 1 / sqrt(sum((x - mean)^2) / C + eps)     out = (x - mean) * rstd * weight + bias
//
// That is little arithmetic for each byte, so the best that a kernel can do is the speed of a copy. The gains quoted
// are rounded from an H100 in bf16 at 8192 x 768, with a cold cache.
//
// floatX is fp32, bf16 or fp16, and all arithmetic is in fp32. From llmc/cuda_utils.cuh and norm/common.cuh:
//
//   to_float(x), from_float<floatX>(f)   convert one element
//   global_thread()                      blockIdx.x * blockDim.x + threadIdx.x, in 64 bits
//   warp_sum(v), block_sum(v)            give every thread the sum of v over its warp, or its block
//   row_sum(v)                           the same over the blockDim.x threads that have the same threadIdx.y
//   kLaneColumns, kWarpColumns           24, and 24 * 32 = 768
//   kEps                                 1e-5
//   rows_in_registers                    launches blocks of (a warp for every 768 columns, rows); 32 warps at most
#include "dev/cuda/norm/common.cuh"
#include "llmc/base/fastdiv.h"

namespace llmc::lab {

// Kernel 1: the CPU's loop, with a thread for each row.
// Neighbouring threads read addresses a whole row apart, so no access coalesces, and N threads are too few to fill the
// GPU. It reaches about 5% of a copy's speed. A long running sum in fp32 loses too many bits, so these are doubles.
template <class floatX>
__global__ void layernorm_forward_kernel1(floatX* out, float* mean, float* rstd, const floatX* inp,
                                          const floatX* weight, const floatX* bias, int N, int C) {
    const int64_t n = global_thread();
    if (n >= N) return;
    inp += n * C;
    out += n * C;

    double total = 0;
    for (int c = 0; c < C; c++) total += to_float(inp[c]);
    const float m = total / C;

    double squares = 0;
    for (int c = 0; c < C; c++) {
        const float centred = to_float(inp[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(static_cast<float>(squares) / C + kEps);

    for (int c = 0; c < C; c++) {
        out[c] = from_float<floatX>((to_float(inp[c]) - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    mean[n] = m;
    rstd[n] = s;
}

// Kernel 2: a block for each row.
// Neighbouring threads now read neighbouring elements, so a warp's 32 accesses coalesce into a few memory sectors. Each
// thread sums every blockDim.x-th element, and tree_sum adds those sums pairwise in shared memory, with a barrier at
// each level of the tree. About 11 times the speed of 1.
template <class floatX>
__global__ void layernorm_forward_kernel2(floatX* out, float* mean, float* rstd, const floatX* inp,
                                          const floatX* weight, const floatX* bias, int /*N*/, int C) {
    const int64_t n = blockIdx.x;
    inp += n * C;
    out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) total += to_float(inp[c]);
    const float m = tree_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float centred = to_float(inp[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(tree_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        out[c] = from_float<floatX>((to_float(inp[c]) - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 3: 2 with warp shuffles instead of the tree.
// A shuffle passes a register from lane to lane, with no shared memory and no barrier. block_sum sums each warp that
// way and then joins the warps, so a sum has two barriers at any block size. Under 10% faster than 2.
template <class floatX>
__global__ void layernorm_forward_kernel3(floatX* out, float* mean, float* rstd, const floatX* inp,
                                          const floatX* weight, const floatX* bias, int /*N*/, int C) {
    const int64_t n = blockIdx.x;
    inp += n * C;
    out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) total += to_float(inp[c]);
    const float m = block_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float centred = to_float(inp[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(block_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        out[c] = from_float<floatX>((to_float(inp[c]) - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 4: a warp for each row.
// A row of 768 is too short to be worth a block. One warp needs no barrier at all, and each lane has more elements over
// which to spread the cost of the shuffles. About 20% faster than 3.
// __launch_bounds__ keeps the compiler to as few registers as a block of 1024 threads can have.
template <class floatX>
__global__ void __launch_bounds__(1024)
    layernorm_forward_kernel4(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int N, int C) {
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;  // a whole warp leaves together, so no shuffle misses a lane
    inp += n * C;
    out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) total += to_float(inp[c]);
    const float m = warp_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float centred = to_float(inp[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        out[c] = from_float<floatX>((to_float(inp[c]) - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (lane == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 5: 4 with vectorised 128-bit accesses.
// An x128 is a pack of 16 bytes, which load128 and store128 move in one instruction: 8 elements of bf16, or 4 of fp32.
// pack[i] is element i as a float, and x128::from(f) rounds f(0), f(1), ... into a pack. In bf16 that leaves an eighth
// of the memory instructions. The row is still read three times, twice from the cache. About 20% faster than 4.
// The 1 in the launch bounds says that one block on an SM is enough. Without it nvcc 13.0 spills to fit two.
template <class floatX>
__global__ void __launch_bounds__(1024, 1)
    layernorm_forward_kernel5(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int N, int C) {
    using x128 = Packed128<floatX>;
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;
    inp += n * C;
    out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c);
        for (int i = 0; i < x128::size; i++) total += x[i];
    }
    const float m = warp_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c);
        for (int i = 0; i < x128::size; i++) squares += (x[i] - m) * (x[i] - m);
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c), w = load128(weight + c), b = load128(bias + c);
        store128(out + c, x128::from([&](int i) { return (x[i] - m) * s * w[i] + b[i]; }));
    }
    if (lane == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 6: 4 with the row in registers, so that it is read once.
// An array stays in registers only if every index is a constant, so a lane holds a fixed 24 elements and the loops are
// unrolled. One warp then holds 768 columns, a wider row takes more warps, and a block is (threads of a row, rows).
// kExact says that C is a multiple of 768, which compiles the bounds tests away.
// By itself this gains nothing over 4 on the small tensor, and over 10% at 65536 x 768: each access still moves only 2
// bytes. It is the baseline for 7 and 8, which differ from it in the width of an access alone.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    layernorm_forward_kernel6(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int N, int C) {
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

    float total = 0;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) total += x[k];
    const float m = row_sum(total) / C;

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        if (kExact || first + k * kWarpSize < C) squares += (x[k] - m) * (x[k] - m);
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        const int c = first + k * kWarpSize;
        if (kExact || c < C) out[c] = from_float<floatX>((x[k] - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 7: 6 with two elements in each access.
// In bf16 a warp's load now fills a 128-byte cache line, and there are half as many. Over 25% faster than 6, which is
// most of what packing has to give.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    layernorm_forward_kernel7(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int N, int C) {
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

    float total = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) total += x[k].x + x[k].y;
    const float m = row_sum(total) / C;

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        if (!kExact && first + k * kStride >= C) continue;
        squares += (x[k].x - m) * (x[k].x - m);
        squares += (x[k].y - m) * (x[k].y - m);
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        if (!kExact && c >= C) continue;
        const float2 w = load_pair(weight + c), b = load_pair(bias + c);
        store_pair(out + c, (x[k].x - m) * s * w.x + b.x, (x[k].y - m) * s * w.y + b.y);
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 8: the row in registers, as in 6, moved as x128 packs, as in 5. The shipped kernel is built on this one.
// In bf16 a lane's 24 elements are 3 packs of 8, and a warp's load covers 512 adjacent bytes:
//
//            lane 0     lane 1     ...   lane 31
//   k = 0    0..7       8..15            248..255
//   k = 1    256..263   264..271         504..511
//   k = 2    512..519   520..527         760..767
//
// So a row of 768 costs each lane 3 loads and 3 stores, besides weight and bias, which stay in the cache. The loads are
// all issued before the first is used, so their latencies overlap. C must be a multiple of x128::size, which keeps
// every pack aligned and wholly inside or outside the row. About 35% faster than 6, and 90% of a copy's speed.
// As in 6, kExact says that C is a multiple of 768, and `first` is the first column of this lane's first pack.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    layernorm_forward_kernel8(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int N, int C) {
    using x128 = Packed128<floatX>;
    constexpr int kLoads = kLaneColumns / x128::size;  // packs that a lane holds
    constexpr int kStride = kWarpSize * x128::size;    // columns from one of them to the next

    // A block is (threads of a row, rows). Threads past the last row repeat it, so that they reach row_sum's barriers.
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    inp += n * C;
    out += n * C;

    // The one read of the row. A pack beyond its end is zeros.
    x128 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? load128(inp + c) : x128{};
    }

    // Each lane sums its own elements, and row_sum gives every lane the sum over the row.
    float total = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        for (int i = 0; i < x128::size; i++) total += x[k][i];
    }
    const float m = row_sum(total) / C;

    // The variance, from squares about the mean. E[x^2] - m^2 would need no second sum, but it cancels badly where the
    // mean is large, and a second pass over registers costs no memory traffic.
    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        if (!kExact && first + k * kStride >= C) continue;
        for (int i = 0; i < x128::size; i++) squares += (x[k][i] - m) * (x[k][i] - m);
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);

    // The one write. Each result is computed in fp32 and rounded once, as it is packed.
    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        if (!kExact && c >= C) continue;
        const x128 w = load128(weight + c), b = load128(bias + c);
        store128(out + c, x128::from([&](int i) { return (x[k][i] - m) * s * w[i] + b[i]; }));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 9: 8 split in two, the statistics and then the scaling.
// The second half is a pure elementwise kernel, with no reduction and a single pack for each thread. But the row now
// comes from memory twice, so three tensors move instead of two, and packing cannot make up for that. It is over 20%
// slower than 8, and a third slower at 65536 x 768, where L2 keeps little of inp between the two kernels.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    layernorm_forward_kernel9_statistics(float* mean, float* rstd, const floatX* inp, int N, int C) {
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

    float total = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        for (int i = 0; i < x128::size; i++) total += x[k][i];
    }
    const float m = row_sum(total) / C;

    float squares = 0;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        if (!kExact && first + k * kStride >= C) continue;
        for (int i = 0; i < x128::size; i++) squares += (x[k][i] - m) * (x[k][i] - m);
    }
    const float s = rsqrtf(row_sum(squares) / C + kEps);
    if (row < N && threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// The blocks take the last rows first, since those are the ones still in L2. A GPU has no instruction for integer
// division, so FastDiv divides by the packs in a row with a multiply and a shift.
template <class floatX>
__global__ void layernorm_forward_kernel9(floatX* out, const float* mean, const float* rstd, const floatX* inp,
                                          const floatX* weight, const floatX* bias, uint32_t packs, FastDiv row_packs) {
    using x128 = Packed128<floatX>;
    const uint32_t pack = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (pack >= packs) return;
    const uint32_t n = row_packs.quotient(pack), c = row_packs.remainder(pack) * x128::size;
    const int64_t at = int64_t{pack} * x128::size;

    const float m = mean[n], s = rstd[n];
    const x128 x = load128(inp + at), w = load128(weight + c), b = load128(bias + c);
    store128(out + at, x128::from([&](int i) { return (x[i] - m) * s * w[i] + b[i]; }));
}

// Kernel 10 is the shipped one, forward_kernel in llmc/cuda/layernorm/forward.cuh. It is 8 for any width, with the
// packs for each thread chosen by C. On Hopper it also starts while the previous kernel is still ending (programmatic
// dependent launch, PDL), and prefetches later rows into L2. About 10% faster than 8, and level with a copy.

// ---- Launching them. launch(kernel, how, arguments...) is kernel<<<grid, block, shared, stream>>>(arguments...) in a
// form that the emulator can also run.

template <class floatX>
void launch_layernorm_forward(int kernel_num, const NormForward& args, int block_size, cudaStream_t stream) {
    const Forward<floatX> t(args);
    const int N = t.N, C = t.C;
    const auto run = [&](auto kernel, const Launch& how) {
        launch(kernel, how, t.out, t.mean, t.rstd, t.inp, t.weight, t.bias, N, C);
    };
    const Launch rows = rows_in_registers(N, C, block_size, stream);
    const bool exact = C % kWarpColumns == 0;
    const auto in_registers = [&](auto exact_kernel, auto kernel) { run(exact ? exact_kernel : kernel, rows); };

    switch (kernel_num) {
        case 1: return run(layernorm_forward_kernel1<floatX>, thread_per_item(N, stream, block_size));
        case 2: return run(layernorm_forward_kernel2<floatX>, block_per_row(N, block_size, stream));
        case 3: return run(layernorm_forward_kernel3<floatX>, block_per_row(N, block_size, stream));
        case 4: return run(layernorm_forward_kernel4<floatX>, warp_per_row(N, block_size, stream));
        case 5: return run(layernorm_forward_kernel5<floatX>, warp_per_row(N, block_size, stream));
        case 6: return in_registers(layernorm_forward_kernel6<floatX, true>, layernorm_forward_kernel6<floatX, false>);
        case 7: return in_registers(layernorm_forward_kernel7<floatX, true>, layernorm_forward_kernel7<floatX, false>);
        case 8: return in_registers(layernorm_forward_kernel8<floatX, true>, layernorm_forward_kernel8<floatX, false>);
        case 9: {
            launch(exact ? layernorm_forward_kernel9_statistics<floatX, true>
                         : layernorm_forward_kernel9_statistics<floatX, false>,
                   rows, t.mean, t.rstd, t.inp, N, C);
            const int row_packs = C / Packed128<floatX>::size, packs = N * row_packs;
            return launch(layernorm_forward_kernel9<floatX>, thread_per_item(packs, stream, block_size), t.out, t.mean,
                          t.rstd, t.inp, t.weight, t.bias, packs, FastDiv(row_packs));
        }
        case 10: return shipped_forward(args, stream);
        default: no_kernel(kernel_num);
    }
}

Entry layernorm_forward_entry() {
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
    return forward_entry(
        "layernorm_forward", NormKind::Layer, Residual::Absent, variants,
        {launch_layernorm_forward<float>, launch_layernorm_forward<bf16>, launch_layernorm_forward<fp16>});
}

}  // namespace llmc::lab

#ifndef LLMC_LAB_NO_MAIN  // the emulator's test includes this file
int main(int argc, char** argv) { return llmc::lab::run_lab(llmc::lab::layernorm_forward_entry(), argc, argv); }
#endif
