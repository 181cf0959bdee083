// The backward pass from naive to packed. dinp needs sums along rows, and dweight and dbias sums down columns.
// No variant uses atomics: all of them give the same bits on every run.
#pragma once

#include "dev/cuda/norm/access.cuh"

namespace llmc::lab {

template <class floatX, bool kIsLayer>
struct Backward {
    static constexpr bool kLayer = kIsLayer;
    static constexpr int kPack = kPacked<floatX>;

    floatX* dinp;
    float* partials;  // (strips or blocks, 3, C), as the shipped column sums take them
    const floatX *dout, *inp, *weight;
    const float *mean, *rstd;
    int N, C;

    LLMC_DEVICE float mean_of(int64_t n) const { return kLayer ? mean[n] : 0; }

    template <int kWidth>
    LLMC_DEVICE Floats<kWidth> normal(int64_t n, int c) const {
        const Floats<kWidth> x = load<kWidth>(inp + n * C + c);
        const float row_mean = mean_of(n), row_rstd = rstd[n];
        return floats_from<kWidth>([&](int i) { return (x[i] - row_mean) * row_rstd; });
    }

    // From g = dout * weight, and the row's means of g and of g * x^.
    LLMC_DEVICE float dinp_of(float row_rstd, float g, float x_hat, float2 means) const {
        return row_rstd * fmaf(-x_hat, means.y, kLayer ? g - means.x : g);
    }
    LLMC_DEVICE float2 means_of(float2 sums) const {
        return {sums.x / static_cast<float>(C), sums.y / static_cast<float>(C)};
    }

    LLMC_DEVICE float* partial(unsigned index) const { return partials + int64_t{index} * norm::kColumnSums * C; }
};

// One row of dinp in two passes, by `threads` threads. The second pass also hands each column to `on_column`.
template <int kWidth, class Sum, class Op, class TeamSum, class OnColumn>
LLMC_DEVICE void two_passes(const Op& op, int64_t n, int member, int threads, TeamSum team_sum, OnColumn on_column) {
    const auto pass = [&](auto visit) {
#pragma unroll 4
        for (int c = member * kWidth; c < op.C; c += threads * kWidth) {
            visit(c, op.template normal<kWidth>(n, c), load<kWidth>(op.dout + n * op.C + c),
                  load<kWidth>(op.weight + c));
        }
    };
    Sum g = 0, g_normal = 0;
    pass([&](int, const auto& normal, const auto& dy, const auto& w) {
#pragma unroll
        for (int i = 0; i < kWidth; i++) g += dy[i] * w[i], g_normal += dy[i] * w[i] * normal[i];
    });
    const float2 means =
        op.means_of({Op::kLayer ? team_sum(static_cast<float>(g)) : 0, team_sum(static_cast<float>(g_normal))});
    const float rstd = op.rstd[n];
    pass([&](int c, const auto& normal, const auto& dy, const auto& w) {
        store(op.dinp + n * op.C + c,
              floats_from<kWidth>([&](int i) { return op.dinp_of(rstd, dy[i] * w[i], normal[i], means); }));
        on_column(c, normal[0], dy[0]);
    });
}

struct NoColumnSums {
    LLMC_DEVICE void operator()(int, float, float) const {}
};

// The rows of 1. One thread's long sum needs double precision.
template <class Op>
__global__ void thread_per_row_backward(const Op op) {
    if (global_thread() >= op.N) return;
    two_passes<1, double>(
        op, global_thread(), 0, 1, [](float value) { return value; }, NoColumnSums{});
}

// The rows of 2.
template <class Op>
__global__ void block_per_row_backward(const Op op) {
    two_passes<1, float>(
        op, blockIdx.x, threadIdx.x, blockDim.x, [](float value) { return block_sum(value); }, NoColumnSums{});
}

// The rows of 3, 4 and 9.
template <class Op, int kWidth>
__global__ void __launch_bounds__(512) warp_per_row_backward(const Op op) {
    const int64_t n = global_thread() / kWarpSize;
    if (n >= op.N) return;
    two_passes<kWidth, float>(
        op, n, threadIdx.x % kWarpSize, kWarpSize, [](float value) { return warp_sum(value); }, NoColumnSums{});
}

// The columns of 1 to 4 and 9: a thread walks down kWidth columns of strip blockIdx.y. 1 to 3 have a single strip.
template <class Op, int kWidth>
__global__ void column_kernel(const Op op) {
    const int64_t first = global_thread() * kWidth;
    if (first >= op.C) return;
    const int c = static_cast<int>(first);
    Floats<kWidth> dweight = {}, dbias = {};
#pragma unroll 4
    for (int64_t n = op.N - 1 - static_cast<int>(blockIdx.y); n >= 0;
         n -= gridDim.y) {  // the last rows are still cached
        const Floats<kWidth> normal = op.template normal<kWidth>(n, c), dy = load<kWidth>(op.dout + n * op.C + c);
#pragma unroll
        for (int i = 0; i < kWidth; i++) dweight[i] = fmaf(dy[i], normal[i], dweight[i]), dbias[i] += dy[i];
    }
    store(op.partial(blockIdx.y) + c, dweight);
    if (Op::kLayer) store(op.partial(blockIdx.y) + op.C + c, dbias);
}

// 5. Warps are persistent, and each has its own (2, C) column sums in shared memory.
template <class Op>
__global__ void __launch_bounds__(512) shared_sums_kernel(const Op op) {
    const int warps = static_cast<int>(blockDim.x / kWarpSize), lane = static_cast<int>(threadIdx.x % kWarpSize);
    float* all = dynamic_shared<float>();
    float* mine = all + threadIdx.x / kWarpSize * 2 * op.C;
    for (int c = lane; c < op.C; c += kWarpSize) mine[c] = mine[op.C + c] = 0;
    for (int64_t n = global_thread() / kWarpSize; n < op.N; n += gridDim.x * warps) {
        two_passes<1, float>(
            op, n, lane, kWarpSize, [](float value) { return warp_sum(value); },
            [&](int c, float normal, float dy) {
                mine[c] = fmaf(dy, normal, mine[c]);
                if (Op::kLayer) mine[op.C + c] += dy;
            });
    }
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x); i < 2 * op.C; i += static_cast<int>(blockDim.x)) {
        float total = 0;
        for (int warp = 0; warp < warps; warp++) total += all[warp * 2 * op.C + i];
        op.partial(blockIdx.x)[i] = total;
    }
}

inline constexpr int kHeldBackwardThreads = 384;  // at 168 registers each

// 6, 7 and 8 differ in kWidth alone. Teams are persistent, with the row and the column sums in registers.
template <class Op, int kWidth, bool kFull>
__global__ void __launch_bounds__(kHeldBackwardThreads) held_row_backward(const Op op) {
    constexpr int kLoads = kHeld / kWidth;
    const HeldColumns<kWidth, kFull> columns(op.C);
    RowTeam team(dynamic_shared<char>(), 1);
    Floats<kWidth> weight[kLoads], dweight[kLoads] = {}, dbias[kLoads] = {};
    columns.each([&](int k, int c) { weight[k] = load<kWidth>(op.weight + columns.first + c); });

    for (int64_t wanted = blockIdx.x * blockDim.y + threadIdx.y; wanted - threadIdx.y < op.N;
         wanted += gridDim.x * blockDim.y) {
        const int64_t n = wanted < op.N ? wanted : op.N - 1, start = n * op.C + columns.first;
        const float mean = op.mean_of(n), rstd = op.rstd[n];
        Floats<kWidth> x[kLoads], dy[kLoads];
        columns.each(
            [&](int k, int c) { x[k] = load<kWidth>(op.inp + start + c), dy[k] = load<kWidth>(op.dout + start + c); });
        float g = 0, g_normal = 0;
        columns.each([&](int k, int) {
#pragma unroll
            for (int i = 0; i < kWidth; i++) {
                x[k][i] = (x[k][i] - mean) * rstd;
                g = fmaf(dy[k][i], weight[k][i], g);
                g_normal = fmaf(dy[k][i] * weight[k][i], x[k][i], g_normal);
            }
        });
        const float2 means = op.means_of(team.sum(g, g_normal));
        if (wanted >= op.N) continue;
        columns.each([&](int k, int c) {
            store(op.dinp + start + c, floats_from<kWidth>([&](int i) {
                      dweight[k][i] = fmaf(dy[k][i], x[k][i], dweight[k][i]);
                      if (Op::kLayer) dbias[k][i] += dy[k][i];
                      return op.dinp_of(rstd, dy[k][i] * weight[k][i], x[k][i], means);
                  }));
        });
    }

    float* shared = dynamic_shared<float>();  // (teams, C), once the teams have no more sums to take
    const auto join_teams = [&](const auto& sums, float* partial) {
        __syncthreads();
        columns.each([&](int k, int c) { store(shared + threadIdx.y * op.C + columns.first + c, sums[k]); });
        __syncthreads();
        for (int c = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x); c < op.C; c += blockDim.x * blockDim.y) {
            float total = 0;
            for (unsigned other = 0; other < blockDim.y; other++) total += shared[other * op.C + c];
            partial[c] = total;
        }
    };
    join_teams(dweight, op.partial(blockIdx.x));
    if (Op::kLayer) join_teams(dbias, op.partial(blockIdx.x) + op.C);
}

}  // namespace llmc::lab
