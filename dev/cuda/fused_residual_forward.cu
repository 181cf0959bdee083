// The residual add and the LayerNorm after it, fused, from a naive kernel to the one that ships. The steps and their
// numbers are those of layernorm_forward.cu, which explains them and the helpers at more length.
//
//   make fused_residual_forward && ./fused_residual_forward 8
//
// inp, residual, sum and out are (N,C), weight and bias (C), and mean and rstd (N).
//
//   sum = inp + residual     out = LayerNorm(sum)
//
// In a transformer every norm but the first follows such an add. Done apart, the two move five tensors: the add reads
// two and writes `sum`, and the norm reads `sum` back and writes `out`. Fused, they move four. Kernel 9 is the unfused
// pair, so 8 against 9 measures the fusion.
#include "dev/cuda/norm/common.cuh"

namespace llmc::lab {

// x is rounded to floatX before it is normalized, as it would be if it had been stored and read back. So the result
// does not depend on whether the add is fused, and the backward pass, which reads `sum`, sees the same x.
template <class floatX>
LLMC_DEVICE float rounded(float x) {
    return to_float(from_float<floatX>(x));
}

template <class floatX>
LLMC_DEVICE float rounded_sum(floatX a, floatX b) {
    return rounded<floatX>(to_float(a) + to_float(b));
}

template <class floatX>
LLMC_DEVICE Packed128<floatX> rounded_sum(Packed128<floatX> a, Packed128<floatX> b) {
    return Packed128<floatX>::from([&](int i) { return a[i] + b[i]; });
}

// Kernel 1: the CPU's loop, with a thread for each row.
// No access coalesces, and each of the three passes reads both inputs and adds them again. A long running sum in fp32
// loses too many bits, so these are doubles.
template <class floatX>
__global__ void fused_residual_forward_kernel1(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                               const floatX* residual, const floatX* weight, const floatX* bias, int N,
                                               int C) {
    const int64_t n = global_thread();
    if (n >= N) return;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    double total = 0;
    for (int c = 0; c < C; c++) total += rounded_sum(inp[c], residual[c]);
    const float m = total / C;

    double squares = 0;
    for (int c = 0; c < C; c++) {
        const float centred = rounded_sum(inp[c], residual[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(static_cast<float>(squares) / C + kEps);

    for (int c = 0; c < C; c++) {
        const float x = rounded_sum(inp[c], residual[c]);
        sum[c] = from_float<floatX>(x);
        out[c] = from_float<floatX>((x - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    mean[n] = m;
    rstd[n] = s;
}

// Kernel 2: a block for each row.
// Neighbouring threads read neighbouring elements, so accesses coalesce. tree_sum adds the threads' sums pairwise in
// shared memory, with a barrier at each level.
template <class floatX>
__global__ void fused_residual_forward_kernel2(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                               const floatX* residual, const floatX* weight, const floatX* bias,
                                               int /*N*/, int C) {
    const int64_t n = blockIdx.x;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) total += rounded_sum(inp[c], residual[c]);
    const float m = tree_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float centred = rounded_sum(inp[c], residual[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(tree_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float x = rounded_sum(inp[c], residual[c]);
        sum[c] = from_float<floatX>(x);
        out[c] = from_float<floatX>((x - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 3: 2 with warp shuffles instead of the tree, which leaves a sum two barriers at any block size.
template <class floatX>
__global__ void fused_residual_forward_kernel3(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                               const floatX* residual, const floatX* weight, const floatX* bias,
                                               int /*N*/, int C) {
    const int64_t n = blockIdx.x;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) total += rounded_sum(inp[c], residual[c]);
    const float m = block_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float centred = rounded_sum(inp[c], residual[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(block_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float x = rounded_sum(inp[c], residual[c]);
        sum[c] = from_float<floatX>(x);
        out[c] = from_float<floatX>((x - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 4: a warp for each row, which needs no barrier at all.
template <class floatX>
__global__ void __launch_bounds__(1024, 1)
    fused_residual_forward_kernel4(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int N, int C) {
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;  // a whole warp leaves together, so no shuffle misses a lane
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) total += rounded_sum(inp[c], residual[c]);
    const float m = warp_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float centred = rounded_sum(inp[c], residual[c]) - m;
        squares += centred * centred;
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float x = rounded_sum(inp[c], residual[c]);
        sum[c] = from_float<floatX>(x);
        out[c] = from_float<floatX>((x - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (lane == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 5: 4 with vectorised 128-bit accesses, as x128 packs of 8 bf16 or 4 fp32.
// In bf16 that leaves an eighth of the memory instructions. Each pass still reads both inputs and adds them.
template <class floatX>
__global__ void __launch_bounds__(1024)
    fused_residual_forward_kernel5(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int N, int C) {
    using x128 = Packed128<floatX>;
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float total = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = rounded_sum(load128(inp + c), load128(residual + c));
        for (int i = 0; i < x128::size; i++) total += x[i];
    }
    const float m = warp_sum(total) / C;

    float squares = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = rounded_sum(load128(inp + c), load128(residual + c));
        for (int i = 0; i < x128::size; i++) squares += (x[i] - m) * (x[i] - m);
    }
    const float s = rsqrtf(warp_sum(squares) / C + kEps);

#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = rounded_sum(load128(inp + c), load128(residual + c));
        const x128 w = load128(weight + c), b = load128(bias + c);
        store128(sum + c, x);
        store128(out + c, x128::from([&](int i) { return (x[i] - m) * s * w[i] + b[i]; }));
    }
    if (lane == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 6: 4 with x in registers, so that each input is read once and added once, instead of three times.
// A lane holds 24 elements, a warp 768 columns, and a block is (threads of a row, rows). kExact says that C is a
// multiple of 768, which compiles the bounds tests away.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    fused_residual_forward_kernel6(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int N, int C) {
    // Threads past the last row repeat it and store nothing. They cannot leave, since row_sum may have a barrier.
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize;  // this lane's first column
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float x[kLaneColumns];
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        const int c = first + k * kWarpSize;
        x[k] = kExact || c < C ? rounded_sum(inp[c], residual[c]) : 0.0f;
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
        if (!kExact && c >= C) continue;
        sum[c] = from_float<floatX>(x[k]);
        out[c] = from_float<floatX>((x[k] - m) * s * to_float(weight[c]) + to_float(bias[c]));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 7: 6 with two elements in each access, which halves the memory instructions.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    fused_residual_forward_kernel7(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int N, int C) {
    constexpr int kLoads = kLaneColumns / 2, kStride = kWarpSize * 2;
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * 2;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    float2 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        const bool inside = kExact || c < C;
        const float2 a = inside ? load_pair(inp + c) : float2{}, b = inside ? load_pair(residual + c) : float2{};
        x[k] = {rounded<floatX>(a.x + b.x), rounded<floatX>(a.y + b.y)};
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
        store_pair(sum + c, x[k].x, x[k].y);
        const float2 w = load_pair(weight + c), b = load_pair(bias + c);
        store_pair(out + c, (x[k].x - m) * s * w.x + b.x, (x[k].y - m) * s * w.y + b.y);
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 8: x in registers, as in 6, moved as x128 packs, as in 5.
// In bf16 a row of 768 costs each lane 6 loads and 6 stores, besides weight and bias, where 6 needs 48 of each.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    fused_residual_forward_kernel8(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int N, int C) {
    using x128 = Packed128<floatX>;
    constexpr int kLoads = kLaneColumns / x128::size;  // packs that a lane holds
    constexpr int kStride = kWarpSize * x128::size;    // columns from one of them to the next

    // A block is (threads of a row, rows). Threads past the last row repeat it, so that they reach row_sum's barriers.
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    inp += n * C, residual += n * C, sum += n * C, out += n * C;

    // The one read of both inputs. A pack beyond the row's end is zeros.
    x128 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? rounded_sum(load128(inp + c), load128(residual + c)) : x128{};
    }

    // Each lane sums its own elements, and row_sum gives every lane the sum over the row.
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

    // Both outputs come from the same registers.
    if (row >= N) return;
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        if (!kExact && c >= C) continue;
        store128(sum + c, x[k]);
        const x128 w = load128(weight + c), b = load128(bias + c);
        store128(out + c, x128::from([&](int i) { return (x[k][i] - m) * s * w[i] + b[i]; }));
    }
    if (threadIdx.x == 0) mean[n] = m, rstd[n] = s;
}

// Kernel 9: no fusion. An elementwise add, with a pack for each thread, and then the plain LayerNorm of kernel 8.
// That costs a second launch and a read of `sum`, which is a quarter more traffic unless L2 still holds it.
template <class floatX>
__global__ void fused_residual_forward_kernel9_add(floatX* sum, const floatX* inp, const floatX* residual,
                                                   int64_t count) {
    const int64_t at = global_thread() * Packed128<floatX>::size;
    if (at < count) store128(sum + at, rounded_sum(load128(inp + at), load128(residual + at)));
}

template <class floatX, bool kExact>
__global__ void __launch_bounds__(1024)
    fused_residual_forward_kernel9(floatX* out, float* mean, float* rstd, const floatX* sum, const floatX* weight,
                                   const floatX* bias, int N, int C) {
    using x128 = Packed128<floatX>;
    constexpr int kLoads = kLaneColumns / x128::size, kStride = kWarpSize * x128::size;
    const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, n = row < N ? row : N - 1;
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    sum += n * C;
    out += n * C;

    x128 x[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; k++) {
        const int c = first + k * kStride;
        x[k] = kExact || c < C ? load128(sum + c) : x128{};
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

// Kernel 10 is the shipped one, forward_kernel in llmc/cuda/layernorm/forward.cuh, given a residual. It is 8 for any
// width, with programmatic dependent launch (PDL) and L2 prefetch on Hopper.

// ---- Launching them

template <class floatX>
void launch_fused_residual_forward(int kernel_num, const NormForward& args, int block_size, cudaStream_t stream) {
    const Forward<floatX> t(args);
    const int N = t.N, C = t.C;
    const auto run = [&](auto kernel, const Launch& how) {
        launch(kernel, how, t.sum, t.out, t.mean, t.rstd, t.inp, t.residual, t.weight, t.bias, N, C);
    };
    const Launch rows = rows_in_registers(N, C, block_size, stream);
    const bool exact = C % kWarpColumns == 0;
    const auto in_registers = [&](auto exact_kernel, auto kernel) { run(exact ? exact_kernel : kernel, rows); };

    switch (kernel_num) {
        case 1: return run(fused_residual_forward_kernel1<floatX>, thread_per_item(N, stream, block_size));
        case 2: return run(fused_residual_forward_kernel2<floatX>, block_per_row(N, block_size, stream));
        case 3: return run(fused_residual_forward_kernel3<floatX>, block_per_row(N, block_size, stream));
        case 4: return run(fused_residual_forward_kernel4<floatX>, warp_per_row(N, block_size, stream));
        case 5: return run(fused_residual_forward_kernel5<floatX>, warp_per_row(N, block_size, stream));
        case 6:
            return in_registers(fused_residual_forward_kernel6<floatX, true>,
                                fused_residual_forward_kernel6<floatX, false>);
        case 7:
            return in_registers(fused_residual_forward_kernel7<floatX, true>,
                                fused_residual_forward_kernel7<floatX, false>);
        case 8:
            return in_registers(fused_residual_forward_kernel8<floatX, true>,
                                fused_residual_forward_kernel8<floatX, false>);
        case 9: {
            const int64_t count = int64_t{N} * C;
            launch(fused_residual_forward_kernel9_add<floatX>,
                   thread_per_item(count / Packed128<floatX>::size, stream, block_size), t.sum, t.inp, t.residual,
                   count);
            return launch(
                exact ? fused_residual_forward_kernel9<floatX, true> : fused_residual_forward_kernel9<floatX, false>,
                rows, t.out, t.mean, t.rstd, t.sum, t.weight, t.bias, N, C);
        }
        case 10: return shipped_forward(args, stream);
        default: no_kernel(kernel_num);
    }
}

Entry fused_residual_forward_entry() {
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
        {9, "two packed kernels: the add, then 8", blocks, kRowInRegisters | kPacks},
        {10, "shipped: 8 for any width, in a dependent launch", {0}},
    };
    return forward_entry("fused_residual_forward", NormKind::Layer, Residual::Added, variants,
                         {launch_fused_residual_forward<float>, launch_fused_residual_forward<bf16>,
                          launch_fused_residual_forward<fp16>});
}

}  // namespace llmc::lab

#ifndef LLMC_LAB_NO_MAIN  // the emulator's test includes this file
int main(int argc, char** argv) { return llmc::lab::run_lab(llmc::lab::fused_residual_forward_entry(), argc, argv); }
#endif
