// LayerNorm backward, from a naive pair of kernels to the one that ships. Read layernorm_forward.cu first: it explains
// the helpers, x128, and how a row is kept in registers.
//
//   make layernorm_backward && ./layernorm_backward 8
//
// dinp, dout and inp are (N,C), mean and rstd (N), and weight, dweight and dbias (C). With x^ = (inp - mean) * rstd,
// which the code calls `normal`, and g = dout * weight:
//
//   dinp    = rstd * (g - mean(g) - x^ * mean(g * x^))     means along each row
//   dweight = sum(dout * x^)                               sums down each column
//   dbias   = sum(dout)
//
// The difficulty is that the sums run both ways. Rows are independent, but every row adds to every column's sums.
// atomicAdd would do that, in an order that changes from run to run. Instead, kernels 4 to 9 write `partials`
// (strips or blocks, 3, C), with a strip's or block's part of dweight and then of dbias, and a small shipped kernel
// adds those up in a fixed order. The third slot is for a sum that only the trainer needs.
//
// The gains quoted are rounded from an H100 in bf16 at 8192 x 768, with a cold cache.
#include "dev/cuda/norm/common.cuh"

namespace llmc::lab {

// Kernel 1: the CPU's loops. A thread for each row finds the two means in one pass, and writes dinp in a second.
// A long running sum in fp32 loses too many bits, so these are doubles.
template <class floatX>
__global__ void layernorm_backward_kernel1(floatX* dinp, const floatX* dout, const floatX* inp, const floatX* weight,
                                           const float* mean, const float* rstd, int N, int C) {
    const int64_t n = global_thread();
    if (n >= N) return;
    dinp += n * C, dout += n * C, inp += n * C;
    const float m = mean[n], s = rstd[n];

    double g_sum = 0, gx_sum = 0;
#pragma unroll 4
    for (int c = 0; c < C; c++) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        g_sum += g;
        gx_sum += g * normal;
    }
    const float g_mean = g_sum / C, gx_mean = gx_sum / C;

#pragma unroll 4
    for (int c = 0; c < C; c++) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        dinp[c] = from_float<floatX>(s * (g - g_mean - normal * gx_mean));
    }
}

// Then a thread for each column walks down all N rows. Its accesses coalesce, but C threads leave most SMs idle and
// have few loads in flight. Variants 1 to 3 all end with this kernel, and all run at under 1% of a copy.
template <class floatX>
__global__ void layernorm_backward_kernel1_columns(float* dweight, float* dbias, const floatX* dout, const floatX* inp,
                                                   const float* mean, const float* rstd, int N, int C) {
    const int64_t c = global_thread();
    if (c >= C) return;
    float dw = 0, db = 0;
#pragma unroll 4
    for (int64_t n = 0; n < N; n++) {
        const float normal = (to_float(inp[n * C + c]) - mean[n]) * rstd[n], dy = to_float(dout[n * C + c]);
        dw += dy * normal;
        db += dy;
    }
    dweight[c] = dw;
    dbias[c] = db;
}

// Kernel 2: a block for each row, so that the rows' accesses coalesce too.
// The same step made the forward pass many times faster. Here it hardly shows, since the columns take nearly all the
// time: measure before you choose what to optimise.
template <class floatX>
__global__ void layernorm_backward_kernel2(floatX* dinp, const floatX* dout, const floatX* inp, const floatX* weight,
                                           const float* mean, const float* rstd, int /*N*/, int C) {
    const int64_t n = blockIdx.x;
    dinp += n * C, dout += n * C, inp += n * C;
    const float m = mean[n], s = rstd[n];

    float g_sum = 0, gx_sum = 0;
#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        g_sum += g;
        gx_sum += g * normal;
    }
    const float g_mean = block_sum(g_sum) / C, gx_mean = block_sum(gx_sum) / C;

#pragma unroll 4
    for (int c = threadIdx.x; c < C; c += blockDim.x) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        dinp[c] = from_float<floatX>(s * (g - g_mean - normal * gx_mean));
    }
}

// Kernel 3: a warp for each row, which needs no barriers. The columns still hide the gain.
template <class floatX>
__global__ void __launch_bounds__(512)
    layernorm_backward_kernel3(floatX* dinp, const floatX* dout, const floatX* inp, const floatX* weight,
                               const float* mean, const float* rstd, int N, int C) {
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;
    dinp += n * C, dout += n * C, inp += n * C;
    const float m = mean[n], s = rstd[n];

    float g_sum = 0, gx_sum = 0;
#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        g_sum += g;
        gx_sum += g * normal;
    }
    const float g_mean = warp_sum(g_sum) / C, gx_mean = warp_sum(gx_sum) / C;

#pragma unroll 4
    for (int c = lane; c < C; c += kWarpSize) {
        const float normal = (to_float(inp[c]) - m) * s, g = to_float(dout[c]) * to_float(weight[c]);
        dinp[c] = from_float<floatX>(s * (g - g_mean - normal * gx_mean));
    }
}

// Kernel 4: the rows of 3, and then the columns in strips.
// Strip blockIdx.y is every gridDim.y-th row, and there are enough strips to fill the GPU. Each starts from the last
// rows, which kernel 3 has left in L2. Over 50 times the speed of 3.
template <class floatX>
__global__ void layernorm_backward_kernel4(float* partials, const floatX* dout, const floatX* inp, const float* mean,
                                           const float* rstd, int N, int C) {
    const int64_t c = global_thread();
    if (c >= C) return;
    float dw = 0, db = 0;
#pragma unroll 4
    for (int64_t n = N - 1 - int64_t{blockIdx.y}; n >= 0; n -= gridDim.y) {
        const float normal = (to_float(inp[n * C + c]) - mean[n]) * rstd[n], dy = to_float(dout[n * C + c]);
        dw += dy * normal;
        db += dy;
    }
    float* partial = partials + int64_t{blockIdx.y} * kColumnSums * C;
    partial[c] = dw;
    partial[C + c] = db;
}

// Kernel 5: rows and columns in one persistent kernel, so that inp and dout come from memory once.
// The grid is only as large as the GPU holds at once, and each warp loops over many rows. It keeps its own column sums
// in shared memory, where a lane always has the same columns and so needs no atomics. About 40% faster than 4.
template <class floatX>
__global__ void __launch_bounds__(512)
    layernorm_backward_kernel5(floatX* dinp, float* partials, const floatX* dout, const floatX* inp,
                               const floatX* weight, const float* mean, const float* rstd, int N, int C) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
    float* shared = dynamic_shared<float>();  // (warps, 2, C)
    float *dw = shared + warp * 2 * C, *db = dw + C;
    for (int c = lane; c < C; c += kWarpSize) dw[c] = db[c] = 0;

    for (int64_t n = blockIdx.x * warps + warp; n < N; n += gridDim.x * warps) {
        const floatX *x = inp + n * C, *dy = dout + n * C;
        const float m = mean[n], s = rstd[n];

        float g_sum = 0, gx_sum = 0;
#pragma unroll 4
        for (int c = lane; c < C; c += kWarpSize) {
            const float normal = (to_float(x[c]) - m) * s, g = to_float(dy[c]) * to_float(weight[c]);
            g_sum += g;
            gx_sum += g * normal;
        }
        const float g_mean = warp_sum(g_sum) / C, gx_mean = warp_sum(gx_sum) / C;

#pragma unroll 4
        for (int c = lane; c < C; c += kWarpSize) {
            const float normal = (to_float(x[c]) - m) * s, d = to_float(dy[c]), g = d * to_float(weight[c]);
            dinp[n * C + c] = from_float<floatX>(s * (g - g_mean - normal * gx_mean));
            dw[c] += d * normal;
            db[c] += d;
        }
    }
    add_up_rows(partials + int64_t{blockIdx.x} * kColumnSums * C, shared, warps, 2 * C);
}

// A lane of kernels 6 to 8 holds five arrays of 24 floats. With 384 threads, each can have 168 of an SM's 65,536
// registers.
inline constexpr int kLayerNormBackwardThreads = 384;

// Kernel 6: 5 with everything in registers: the row, the weights and the column sums.
// A block is (threads of a row, rows), and a lane keeps the same 24 columns for every row. The row is read once, and
// shared memory is used only at the end, to join the block's sums. kExact says that C is a multiple of 768, which
// compiles the bounds tests away. Otherwise columns beyond the row have dy = 0 and add nothing. About 40% faster
// than 5.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(kLayerNormBackwardThreads)
    layernorm_backward_kernel6(floatX* dinp, float* partials, const floatX* dout, const floatX* inp,
                               const floatX* weight, const float* mean, const float* rstd, int N, int C) {
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize;
    float w[kLaneColumns] = {}, dw[kLaneColumns] = {}, db[kLaneColumns] = {};
#pragma unroll
    for (int k = 0; k < kLaneColumns; k++) {
        if (kExact || first + k * kWarpSize < C) w[k] = to_float(weight[first + k * kWarpSize]);
    }

    // The whole block loops together, since row_sum may have a barrier. Threads past the last row repeat it.
    for (int64_t top = blockIdx.x * blockDim.y; top < N; top += gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y, n = row < N ? row : N - 1, start = n * C + first;
        const float m = mean[n], s = rstd[n];
        float normal[kLaneColumns] = {}, dy[kLaneColumns] = {};
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            if (!kExact && first + k * kWarpSize >= C) continue;
            normal[k] = (to_float(inp[start + k * kWarpSize]) - m) * s;
            dy[k] = to_float(dout[start + k * kWarpSize]);
        }

        float g_sum = 0, gx_sum = 0;
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            g_sum += dy[k] * w[k];
            gx_sum += dy[k] * w[k] * normal[k];
        }
        const float2 sums = row_sum(g_sum, gx_sum);
        const float g_mean = sums.x / C, gx_mean = sums.y / C;

        if (row >= N) continue;
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            if (!kExact && first + k * kWarpSize >= C) continue;
            dinp[start + k * kWarpSize] = from_float<floatX>(s * (dy[k] * w[k] - g_mean - normal[k] * gx_mean));
            dw[k] += dy[k] * normal[k];
            db[k] += dy[k];
        }
    }

    float* partial = partials + int64_t{blockIdx.x} * kColumnSums * C;
    store_column_sums<1>(partial, dw, first, C);
    store_column_sums<1>(partial + C, db, first, C);
}

// Kernel 7: 6 with two elements in each access, which halves the memory instructions. About 10% faster than 6.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(kLayerNormBackwardThreads)
    layernorm_backward_kernel7(floatX* dinp, float* partials, const floatX* dout, const floatX* inp,
                               const floatX* weight, const float* mean, const float* rstd, int N, int C) {
    // Element k of a lane, where k is even, and the one after it are at column first + k * 32.
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * 2;
    float w[kLaneColumns] = {}, dw[kLaneColumns] = {}, db[kLaneColumns] = {};
#pragma unroll
    for (int k = 0; k < kLaneColumns; k += 2) {
        if (!kExact && first + k * kWarpSize >= C) continue;
        const float2 pair = load_pair(weight + first + k * kWarpSize);
        w[k] = pair.x, w[k + 1] = pair.y;
    }

    for (int64_t top = blockIdx.x * blockDim.y; top < N; top += gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y, n = row < N ? row : N - 1, start = n * C + first;
        const float m = mean[n], s = rstd[n];
        float normal[kLaneColumns] = {}, dy[kLaneColumns] = {};
#pragma unroll
        for (int k = 0; k < kLaneColumns; k += 2) {
            if (!kExact && first + k * kWarpSize >= C) continue;
            const float2 x = load_pair(inp + start + k * kWarpSize), d = load_pair(dout + start + k * kWarpSize);
            normal[k] = (x.x - m) * s, normal[k + 1] = (x.y - m) * s;
            dy[k] = d.x, dy[k + 1] = d.y;
        }

        float g_sum = 0, gx_sum = 0;
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            g_sum += dy[k] * w[k];
            gx_sum += dy[k] * w[k] * normal[k];
        }
        const float2 sums = row_sum(g_sum, gx_sum);
        const float g_mean = sums.x / C, gx_mean = sums.y / C;

        if (row >= N) continue;
        const auto dx = [&](int k) { return s * (dy[k] * w[k] - g_mean - normal[k] * gx_mean); };
#pragma unroll
        for (int k = 0; k < kLaneColumns; k += 2) {
            if (kExact || first + k * kWarpSize < C) store_pair(dinp + start + k * kWarpSize, dx(k), dx(k + 1));
        }
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            dw[k] += dy[k] * normal[k];
            db[k] += dy[k];
        }
    }

    float* partial = partials + int64_t{blockIdx.x} * kColumnSums * C;
    store_column_sums<2>(partial, dw, first, C);
    store_column_sums<2>(partial + C, db, first, C);
}

// Kernel 8: 6 with x128 packs. In bf16 a row of 768 costs each lane 6 loads and 3 stores.
// It is 2% faster than 7, and over 10% faster than 6. Packing gains less here than in the forward pass.
template <class floatX, bool kExact>
__global__ void __launch_bounds__(kLayerNormBackwardThreads)
    layernorm_backward_kernel8(floatX* dinp, float* partials, const floatX* dout, const floatX* inp,
                               const floatX* weight, const float* mean, const float* rstd, int N, int C) {
    using x128 = Packed128<floatX>;
    // The pack that starts with a lane's element k is at column first + k * 32.
    const int first = threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * x128::size;
    float w[kLaneColumns] = {}, dw[kLaneColumns] = {}, db[kLaneColumns] = {};
#pragma unroll
    for (int k = 0; k < kLaneColumns; k += x128::size) {
        if (!kExact && first + k * kWarpSize >= C) continue;
        const x128 pack = load128(weight + first + k * kWarpSize);
        for (int i = 0; i < x128::size; i++) w[k + i] = pack[i];
    }

    for (int64_t top = blockIdx.x * blockDim.y; top < N; top += gridDim.x * blockDim.y) {
        const int64_t row = top + threadIdx.y, n = row < N ? row : N - 1, start = n * C + first;
        const float m = mean[n], s = rstd[n];

        // The one read of inp and dout.
        float normal[kLaneColumns] = {}, dy[kLaneColumns] = {};
#pragma unroll
        for (int k = 0; k < kLaneColumns; k += x128::size) {
            if (!kExact && first + k * kWarpSize >= C) continue;
            const x128 x = load128(inp + start + k * kWarpSize), d = load128(dout + start + k * kWarpSize);
            for (int i = 0; i < x128::size; i++) normal[k + i] = (x[i] - m) * s, dy[k + i] = d[i];
        }

        // Along the row.
        float g_sum = 0, gx_sum = 0;
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            g_sum += dy[k] * w[k];
            gx_sum += dy[k] * w[k] * normal[k];
        }
        const float2 sums = row_sum(g_sum, gx_sum);
        const float g_mean = sums.x / C, gx_mean = sums.y / C;

        // The one write of dinp.
        if (row >= N) continue;
        const auto dx = [&](int k) { return s * (dy[k] * w[k] - g_mean - normal[k] * gx_mean); };
#pragma unroll
        for (int k = 0; k < kLaneColumns; k += x128::size) {
            if (!kExact && first + k * kWarpSize >= C) continue;
            store128(dinp + start + k * kWarpSize, x128::from([&](int i) { return dx(k + i); }));
        }

        // Down the columns.
#pragma unroll
        for (int k = 0; k < kLaneColumns; k++) {
            dw[k] += dy[k] * normal[k];
            db[k] += dy[k];
        }
    }

    float* partial = partials + int64_t{blockIdx.x} * kColumnSums * C;
    store_column_sums<x128::size>(partial, dw, first, C);
    store_column_sums<x128::size>(partial + C, db, first, C);
}

// Kernel 9: 4 with x128 packs, so two kernels again, rows and then columns.
// Each is simple and needs few registers, but both read inp and dout, so five tensors move instead of three. It is over
// 40% faster than 4, and over a third slower than 8.
template <class floatX>
__global__ void __launch_bounds__(512)
    layernorm_backward_kernel9(floatX* dinp, const floatX* dout, const floatX* inp, const floatX* weight,
                               const float* mean, const float* rstd, int N, int C) {
    using x128 = Packed128<floatX>;
    const int64_t n = global_thread() / kWarpSize;
    const int lane = threadIdx.x % kWarpSize;
    if (n >= N) return;
    dinp += n * C, dout += n * C, inp += n * C;
    const float m = mean[n], s = rstd[n];

    float g_sum = 0, gx_sum = 0;
#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c), dy = load128(dout + c), w = load128(weight + c);
        for (int i = 0; i < x128::size; i++) {
            g_sum += dy[i] * w[i];
            gx_sum += dy[i] * w[i] * ((x[i] - m) * s);
        }
    }
    const float g_mean = warp_sum(g_sum) / C, gx_mean = warp_sum(gx_sum) / C;

#pragma unroll 4
    for (int c = lane * x128::size; c < C; c += kWarpSize * x128::size) {
        const x128 x = load128(inp + c), dy = load128(dout + c), w = load128(weight + c);
        store128(dinp + c, x128::from([&](int i) { return s * (dy[i] * w[i] - g_mean - (x[i] - m) * s * gx_mean); }));
    }
}

// A thread walks down one pack's columns of strip blockIdx.y.
template <class floatX>
__global__ void layernorm_backward_kernel9_columns(float* partials, const floatX* dout, const floatX* inp,
                                                   const float* mean, const float* rstd, int N, int C) {
    using x128 = Packed128<floatX>;
    const int64_t c = global_thread() * x128::size;
    if (c >= C) return;
    float dw[x128::size] = {}, db[x128::size] = {};
#pragma unroll 4
    for (int64_t n = N - 1 - int64_t{blockIdx.y}; n >= 0; n -= gridDim.y) {
        const x128 x = load128(inp + n * C + c), dy = load128(dout + n * C + c);
        const float m = mean[n], s = rstd[n];
        for (int i = 0; i < x128::size; i++) {
            dw[i] += dy[i] * ((x[i] - m) * s);
            db[i] += dy[i];
        }
    }
    float* partial = partials + int64_t{blockIdx.y} * kColumnSums * C + c;
    for (int i = 0; i < x128::size; i += f128::size) {
        store128(partial + i, f128::from([&](int j) { return dw[i + j]; }));
        store128(partial + C + i, f128::from([&](int j) { return db[i + j]; }));
    }
}

// Kernel 10 is the shipped one, backward_kernel in llmc/cuda/layernorm/backward.cuh. It is 8 for any width, stride and
// fused form, with the next rows copied ahead into shared memory by cp.async. At this one width, 8 is up to 5% faster.

// ---- Launching them

template <class floatX>
void launch_layernorm_backward(int kernel_num, const NormBackward& args, int block_size, cudaStream_t stream) {
    const Backward<floatX> t(args);
    const int N = t.N, C = t.C;
    const auto rows = [&](auto kernel, const Launch& how) {
        launch(kernel, how, t.dinp, t.dout, t.inp, t.weight, t.mean, t.rstd, N, C);
    };
    const auto whole_columns = [&] {
        launch(layernorm_backward_kernel1_columns<floatX>, thread_per_item(C, stream, 96), t.dweight, t.dbias, t.dout,
               t.inp, t.mean, t.rstd, N, C);
    };
    const auto strips = [&](auto kernel, int threads) {
        const Launch how = column_strips(N, threads, stream);
        launch(kernel, how, t.partials, t.dout, t.inp, t.mean, t.rstd, N, C);
        shipped_column_sums(args, static_cast<int>(how.grid.y), stream);
    };
    const auto one_kernel = [&](auto kernel, const Launch& all_rows, size_t shared_bytes) {
        const Launch how = persistent(kernel, all_rows, shared_bytes, N);
        launch(kernel, how, t.dinp, t.partials, t.dout, t.inp, t.weight, t.mean, t.rstd, N, C);
        shipped_column_sums(args, static_cast<int>(how.grid.x), stream);
    };
    const auto in_registers = [&](auto exact_kernel, auto kernel) {
        const Launch how = rows_in_registers(N, C, block_size, stream);
        one_kernel(C % kWarpColumns == 0 ? exact_kernel : kernel, how, sizeof(float) * how.block.y * C);
    };

    switch (kernel_num) {
        case 1:
            rows(layernorm_backward_kernel1<floatX>, thread_per_item(N, stream, block_size));
            return whole_columns();
        case 2: rows(layernorm_backward_kernel2<floatX>, block_per_row(N, block_size, stream)); return whole_columns();
        case 3: rows(layernorm_backward_kernel3<floatX>, warp_per_row(N, block_size, stream)); return whole_columns();
        case 4:
            rows(layernorm_backward_kernel3<floatX>, warp_per_row(N, block_size, stream));
            return strips(layernorm_backward_kernel4<floatX>, C);
        case 5:
            return one_kernel(layernorm_backward_kernel5<floatX>, warp_per_row(N, block_size, stream),
                              shared_sums_bytes(args.kind, C, block_size));
        case 6:
            return in_registers(layernorm_backward_kernel6<floatX, true>, layernorm_backward_kernel6<floatX, false>);
        case 7:
            return in_registers(layernorm_backward_kernel7<floatX, true>, layernorm_backward_kernel7<floatX, false>);
        case 8:
            return in_registers(layernorm_backward_kernel8<floatX, true>, layernorm_backward_kernel8<floatX, false>);
        case 9:
            rows(layernorm_backward_kernel9<floatX>, warp_per_row(N, block_size, stream));
            return strips(layernorm_backward_kernel9_columns<floatX>, C / Packed128<floatX>::size);
        case 10: return shipped_backward(args, stream);
        default: no_kernel(kernel_num);
    }
}

Entry layernorm_backward_entry() {
    const std::vector<int> blocks = {128, 256, 512}, small_blocks = {128, 192, kLayerNormBackwardThreads};
    const std::vector<NormVariant> variants = {
        {1, "a thread for each row, then one for each column", {64}},
        {2, "a block for each row: coalesced", {128}},
        {3, "a warp for each row: no barriers", {256}},
        {4, "columns summed in strips, which fills the GPU", blocks},
        {5, "one persistent kernel, with column sums in shared memory", blocks, kSharedSums},
        {6, "the row and the column sums in registers, by scalar loads", small_blocks, kRowInRegisters},
        {7, "6 with two elements in each access", small_blocks, kRowInRegisters | kPairs},
        {8, "6 with packed 128-bit accesses", small_blocks, kRowInRegisters | kPacks},
        {9, "4 with packed accesses: two kernels, rows and then columns", blocks, kPacks},
        {10, "shipped: 8 with rows copied ahead, in a dependent launch", {0}},
    };
    return backward_entry(
        "layernorm_backward", NormKind::Layer, variants,
        {launch_layernorm_backward<float>, launch_layernorm_backward<bf16>, launch_layernorm_backward<fp16>});
}

}  // namespace llmc::lab

#ifndef LLMC_LAB_NO_MAIN  // the emulator's test includes this file
int main(int argc, char** argv) { return llmc::lab::run_lab(llmc::lab::layernorm_backward_entry(), argc, argv); }
#endif
