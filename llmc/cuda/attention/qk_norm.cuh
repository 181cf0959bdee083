// QK-norm followed by RoPE, and their gradient, as passes over the query and key heads of qkv. For one head x:
//
//   u = x * rstd, where rstd = 1 / sqrt(mean(x^2) + eps)      y = rotate(gain * u)
//   g = gain * rotate_back(dy)                                 dx = rstd * (g - u * mean(g * u))
//
// Four lanes share a head. They go over it twice, first for the mean and then, from the cache, for the result. On
// Hopper the usual cases need neither pass: see llmc/cuda/matmul/sm90_qk.cuh and llmc/cuda/attention/sm90_backward.cuh.
#pragma once

#include "llmc/cuda/common/column_sums.cuh"
#include "llmc/ops.h"
#include "llmc/rope.cuh"

namespace llmc::cuda {

inline constexpr int kQkLanes = 4;

struct QkPass {
    QkTransform transform;
    QkStats stats;
    const int* positions;
    Heads heads;
    int64_t N;
    int T;
};

// W columns from the first half of a head, and their partners from the second.
template <int W>
struct ColumnPairs {
    Span<W> x, y;

    template <class T>
    static LLMC_DEVICE ColumnPairs load(const T* first, int half) {
        return {load_span<W>(first), load_span<W>(first + half)};
    }
    LLMC_DEVICE void store(floatX* first, int half) const { store_span(first, x), store_span(first + half, y); }

    // Pair k becomes value(k, itself).
    template <class Value>
    LLMC_DEVICE ColumnPairs map(Value value) const {
        ColumnPairs result;
#pragma unroll
        for (int k = 0; k < W; k++) {
            const float2 pair = value(k, float2{x[k], y[k]});
            result.x[k] = pair.x, result.y[k] = pair.y;
        }
        return result;
    }
    LLMC_DEVICE ColumnPairs operator*(float f) const {
        return map([&](int, float2 p) { return float2{p.x * f, p.y * f}; });
    }
    LLMC_DEVICE ColumnPairs operator*(const ColumnPairs& f) const {
        return map([&](int k, float2 p) { return float2{p.x * f.x[k], p.y * f.y[k]}; });
    }
    LLMC_DEVICE float dot(const ColumnPairs& other) const {
        float sum = 0.0f;
#pragma unroll
        for (int k = 0; k < W; k++) sum = fmaf(x[k], other.x[k], fmaf(y[k], other.y[k], sum));
        return sum;
    }
};

// One lane's share of one head. Lanes beyond the last head have no columns, but still take part in the shuffles.
template <int W>
struct QkLane {
    using Pairs = ColumnPairs<W>;
    const QkPass& pass;
    const int64_t index = global_thread() / kQkLanes, n = index / (pass.heads.NH + pass.heads.NKV);  // head, and row
    const int head = static_cast<int>(index - n * (pass.heads.NH + pass.heads.NKV)), half = pass.heads.HS / 2;

    template <class Visit>
    LLMC_DEVICE void each(Visit visit) const {
        for (int i = threadIdx.x % kQkLanes * W; n < pass.N && i < half; i += kQkLanes * W) visit(i);
    }
    LLMC_DEVICE float mean(float own_sum) const { return warp_reduce<kQkLanes>(own_sum, Sum{}) / (2.0f * half); }

    LLMC_DEVICE int64_t in_qkv(int i) const { return n * pass.heads.qkv_width() + head * pass.heads.HS + i; }
    LLMC_DEVICE floatX* normed(int i) const {
        return pass.stats.normed + pass.heads.normed_row(pass.N, n, head) * pass.heads.HS + i;
    }
    LLMC_DEVICE Pairs times_gain(const Pairs& pairs, int i) const {
        const floatX* gains = pass.transform.gains;
        return gains ? pairs * Pairs::load(gains + (head < pass.heads.NH ? 0 : pass.heads.HS) + i, half)
                     : pairs * kQkGain;
    }
    // `direction` is 1, or -1 to turn back.
    LLMC_DEVICE Pairs turned(const Pairs& pairs, int i, float direction) const {
        if (pass.transform.rope_table == nullptr) return pairs;
        const int64_t position = pass.positions ? pass.positions[n] : n % pass.T;
        const Pairs turns = Pairs::load(pass.transform.rope_table + position * pass.heads.HS + i, half);
        return pairs.map([&](int k, float2 pair) { return rotated(pair, {turns.x[k], direction * turns.y[k]}); });
    }
};

template <int W>
__global__ void qk_norm_forward_kernel(floatX* qkv, const __grid_constant__ QkPass pass) {
    using Pairs = ColumnPairs<W>;
    const QkLane<W> me{pass};
    float squares = 0.0f;
    me.each([&](int i) {
        const Pairs x = Pairs::load(qkv + me.in_qkv(i), me.half);
        squares += x.dot(x);
    });
    const float rstd = rsqrtf(me.mean(squares) + pass.transform.eps);
    me.each([&](int i) {
        if (i == 0) pass.stats.rstd[me.index] = rstd;
        const Pairs unit = Pairs::load(qkv + me.in_qkv(i), me.half) * rstd;
        if (pass.transform.gains) unit.store(me.normed(i), me.half);
        me.turned(me.times_gain(unit, i), i, 1.0f).store(qkv + me.in_qkv(i), me.half);
    });
}

// With the fixed gain, u is found again from y. A learned gain may be 0, so then u was saved. It is replaced by this
// head's term of the gains' gradient.
template <int W>
__global__ void qk_norm_backward_kernel(floatX* dqkv, const floatX* qkv, const __grid_constant__ QkPass pass) {
    using Pairs = ColumnPairs<W>;
    const QkLane<W> me{pass};
    const auto unturned = [&](const floatX* tensor, int i) {
        return me.turned(Pairs::load(tensor + me.in_qkv(i), me.half), i, -1.0f);
    };
    const auto unit_at = [&](int i) {
        return pass.transform.gains ? Pairs::load(me.normed(i), me.half) : unturned(qkv, i) * (1.0f / kQkGain);
    };
    float dot = 0.0f;
    me.each([&](int i) { dot += me.times_gain(unturned(dqkv, i), i).dot(unit_at(i)); });
    const float along = me.mean(dot);
    me.each([&](int i) {
        const Pairs dy = unturned(dqkv, i), unit = unit_at(i);
        const Pairs across = me.times_gain(dy, i).map([&](int k, float2 g) {
            return float2{fmaf(-along, unit.x[k], g.x), fmaf(-along, unit.y[k], g.y)};
        });
        (across * pass.stats.rstd[me.index]).store(dqkv + me.in_qkv(i), me.half);
        if (pass.transform.gains) (dy * unit).store(me.normed(i), me.half);
    });
}

// Calls body(W, launch).
template <class Body, class... Pointers>
void with_qk_launch(const QkPass& pass, cudaStream_t stream, Body body, Pointers... pointers) {
    const Launch how = thread_per_item(pass.N * (pass.heads.NH + pass.heads.NKV) * kQkLanes, stream);
    with_span_width<floatX>([&](auto W) { body(W, how); }, pass.heads.HS / 2, pass.transform.rope_table,
                            pass.transform.gains, pass.stats.normed, pointers...);
}

inline void qk_norm_forward(floatX* qkv, const QkPass& pass, cudaStream_t stream) {
    const auto run = [&](auto W, const Launch& how) { launch(qk_norm_forward_kernel<W()>, how, qkv, pass); };
    with_qk_launch(pass, stream, run, qkv);
}

// The workspace is for column sums of width HS.
inline void qk_norm_backward(floatX* dqkv, float* dgains, const floatX* qkv, const QkPass& pass, void* workspace,
                             cudaStream_t stream) {
    const auto run = [&](auto W, const Launch& how) { launch(qk_norm_backward_kernel<W()>, how, dqkv, qkv, pass); };
    with_qk_launch(pass, stream, run, dqkv, qkv);
    if (pass.transform.gains == nullptr) return;
    const Heads& heads = pass.heads;
    const floatX* of_keys = pass.stats.normed + pass.N * heads.out_width();
    bias_backward(dgains, pass.stats.normed, pass.N * heads.NH, heads.HS, workspace, stream);
    bias_backward(dgains + heads.HS, of_keys, pass.N * heads.NKV, heads.HS, workspace, stream);
}

}  // namespace llmc::cuda
