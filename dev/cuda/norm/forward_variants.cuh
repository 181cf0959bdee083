// The forward pass from naive to packed. Each kernel serves LayerNorm, RMSNorm, and add + LayerNorm.
#pragma once

#include "dev/cuda/norm/access.cuh"
#include "llmc/base/fastdiv.h"

namespace llmc::lab {

template <class floatX, bool kIsLayer, bool kIsFused>
struct Forward {
    static constexpr bool kLayer = kIsLayer, kFused = kIsFused;
    static constexpr int kPack = kPacked<floatX>;

    floatX *out, *sum;
    float *mean, *rstd;
    const floatX *inp, *residual, *weight, *bias;
    int N, C;
    float eps;

    // The same call, moved on so that row n starts at 0 and column c comes first.
    LLMC_DEVICE Forward at(int64_t n, int c = 0) const {
        const int64_t i = n * C + c;
        return {out + i,
                kFused ? sum + i : sum,
                kLayer ? mean + n : mean,
                rstd + n,
                inp + i,
                kFused ? residual + i : residual,
                weight + c,
                kLayer ? bias + c : bias,
                N,
                C,
                eps};
    }

    template <int kWidth = 1>
    LLMC_DEVICE Floats<kWidth> x(int c) const {
        const Floats<kWidth> values = load<kWidth>(inp + c);
        if (!kFused) return values;
        const Floats<kWidth> addend = load<kWidth>(residual + c);
        return floats_from<kWidth>([&](int i) { return to_float(from_float<floatX>(values[i] + addend[i])); });
    }

    template <int kWidth>
    LLMC_DEVICE void write(int c, const Floats<kWidth>& values, float row_mean, float row_rstd) const {
        if (kFused) store(sum + c, values);
        const Floats<kWidth> w = load<kWidth>(weight + c), b = kLayer ? load<kWidth>(bias + c) : Floats<kWidth>{};
        store(out + c, floats_from<kWidth>([&](int i) {
                  const float normal = (values[i] - row_mean) * row_rstd;
                  return kLayer ? fmaf(normal, w[i], b[i]) : normal * w[i];
              }));
    }

    LLMC_DEVICE float rstd_of(float squares) const { return rsqrtf(squares / static_cast<float>(C) + eps); }

    LLMC_DEVICE void save(float row_mean, float row_rstd) const {
        if (kLayer) *mean = row_mean;
        *rstd = row_rstd;
    }
};

// Three passes over a row in global memory, by `threads` threads whose sums `team_sum` joins.
template <int kWidth, class Op, class TeamSum>
LLMC_DEVICE void three_passes(const Op& row, int member, int threads, TeamSum team_sum) {
    const auto pass = [&](auto visit) {
#pragma unroll 4
        for (int c = member * kWidth; c < row.C; c += threads * kWidth) visit(c, row.template x<kWidth>(c));
    };
    float total = 0, squares = 0;
    if (Op::kLayer) {
        pass([&](int, const auto& x) {
            for (const float value : x.values) total += value;
        });
    }
    const float mean = Op::kLayer ? team_sum(total) / static_cast<float>(row.C) : 0;
    pass([&](int, const auto& x) {
        for (const float value : x.values) squares = fmaf(value - mean, value - mean, squares);
    });
    const float rstd = row.rstd_of(team_sum(squares));
    pass([&](int c, const auto& x) { row.write(c, x, mean, rstd); });
    if (member == 0) row.save(mean, rstd);
}

// 1. Neighbouring threads read a row apart, so nothing coalesces. One thread's long sum needs double precision.
template <class Op>
__global__ void thread_per_row_kernel(const Op op) {
    if (global_thread() >= op.N) return;
    const Op row = op.at(global_thread());
    double total = 0, squares = 0;
    for (int c = 0; Op::kLayer && c < op.C; c++) total += row.x(c)[0];
    const auto mean = static_cast<float>(total / op.C);
    for (int c = 0; c < op.C; c++) squares += (row.x(c)[0] - mean) * (row.x(c)[0] - mean);
    const float rstd = row.rstd_of(static_cast<float>(squares));
    for (int c = 0; c < op.C; c++) row.write(c, row.x(c), mean, rstd);
    row.save(mean, rstd);
}

// 2. The block's size is a power of two.
template <class Op>
__global__ void shared_tree_kernel(const Op op) {
    three_passes<1>(op.at(blockIdx.x), threadIdx.x, blockDim.x, [](float value) {
        float* tree = dynamic_shared<float>();
        __syncthreads();
        tree[threadIdx.x] = value;
        for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) tree[threadIdx.x] += tree[threadIdx.x + half];
        }
        __syncthreads();
        return tree[0];
    });
}

// 3.
template <class Op>
__global__ void block_shuffle_kernel(const Op op) {
    three_passes<1>(op.at(blockIdx.x), threadIdx.x, blockDim.x, [](float value) { return block_sum(value); });
}

// 4 and 5.
template <class Op, int kWidth>
__global__ void __launch_bounds__(1024) warp_per_row_kernel(const Op op) {
    const int64_t n = global_thread() / kWarpSize;
    if (n >= op.N) return;
    three_passes<kWidth>(op.at(n), threadIdx.x % kWarpSize, kWarpSize, [](float value) { return warp_sum(value); });
}

// 6, 7 and 8 differ in kWidth alone. Without kWrites it is the first half of 9.
template <class Op, int kWidth, bool kFull, bool kWrites = true>
__global__ void __launch_bounds__(1024) held_row_kernel(const Op op) {
    const int64_t n = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    const HeldColumns<kWidth, kFull> columns(op.C);
    const Op row = op.at(n < op.N ? n : op.N - 1, columns.first);
    RowTeam team(dynamic_shared<char>(), 1);

    Floats<kWidth> x[kHeld / kWidth];
    columns.each([&](int k, int c) { x[k] = row.template x<kWidth>(c); });
    float total = 0, squares = 0;
    columns.each([&](int k, int) {
        for (const float value : x[k].values) total += value;
    });
    const float mean = Op::kLayer ? team.sum(total) / static_cast<float>(op.C) : 0;
    columns.each([&](int k, int) {
        for (const float value : x[k].values) squares = fmaf(value - mean, value - mean, squares);
    });
    const float rstd = row.rstd_of(team.sum(squares));
    if (n >= op.N) return;
    if (kWrites) columns.each([&](int k, int c) { row.write(c, x[k], mean, rstd); });
    if (threadIdx.x == 0) row.save(mean, rstd);
}

// The second half of 9, a pack for each thread. It runs last row first, since those are still in the cache.
template <class Op>
__global__ void scale_kernel(const Op op, FastDiv row_packs, uint32_t packs) {
    const uint32_t pack = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (pack >= packs) return;
    const Op row = op.at(row_packs.quotient(pack), static_cast<int>(row_packs.remainder(pack)) * Op::kPack);
    row.write(0, row.template x<Op::kPack>(0), Op::kLayer ? *row.mean : 0, *row.rstd);
}

// The first half of 9 where there is a residual.
template <class floatX>
__global__ void add_kernel(floatX* sum, const floatX* inp, const floatX* residual, int64_t count) {
    const int64_t i = global_thread() * kPacked<floatX>;
    if (i < count) store128(sum + i, norm::add(load128(inp + i), load128(residual + i)));
}

}  // namespace llmc::lab
