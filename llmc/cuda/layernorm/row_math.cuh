// The arithmetic of a row. The register kernels and the general ones share it, and so give the same bits.
// A multiplication that the compiler could contract into an FMA in one kernel and not in another is spelt __fmul_rn.
#pragma once

#include "llmc/cuda/layernorm/row_group.cuh"
#include "llmc/cuda/layernorm/values.cuh"
#include "llmc/norm.h"

namespace llmc::cuda::norm {

struct Statistics {
    float mean, rstd;  // rstd = 1 / sqrt(variance + eps)
    LLMC_DEVICE float normalize(float x) const { return __fmul_rn(x - mean, rstd); }
};

template <class Arguments>
LLMC_DEVICE Statistics saved_statistics(const Arguments& a, int64_t row) {
    return {a.kind == NormKind::Layer ? a.mean[row] : 0.0f, a.rstd[row]};
}

LLMC_DEVICE void save_statistics(const NormForward& a, int64_t row, Statistics statistics) {
    if (a.mean && a.kind == NormKind::Layer) a.mean[row] = statistics.mean;
    if (a.rstd) a.rstd[row] = statistics.rstd;
}

// sum_packs(f) adds up f(values, count), a float2, over this thread's packs of the row, in order. `group` then sums
// over the threads. `inverse_width` is 1 / C.
template <class Group, class SumPacks>
LLMC_DEVICE Statistics rms_statistics(float eps, float inverse_width, Group& group, SumPacks sum_packs) {
    const float2 squares = sum_packs([](const auto& x, int count) {
        float sum = __fmul_rn(x[0], x[0]);
#pragma unroll
        for (int i = 1; i < x.size; i++) {
            if (i < count) sum = fmaf(x[i], x[i], sum);
        }
        return float2{sum, 0};
    });
    return {0, rsqrtf(fmaf(group.sum(squares.x), inverse_width, eps))};
}

// The two-pass variance: the mean first, then squares about it. E[x^2] - mean^2 would save a reduction, but cancels
// badly where the mean is large, and a second pass over registers costs no memory traffic.
template <class Group, class SumPacks>
LLMC_DEVICE Statistics layer_statistics(float eps, float inverse_width, Group& group, SumPacks sum_packs) {
    const float2 total = sum_packs([](const auto& x, int count) {
        float sum = x[0];
#pragma unroll
        for (int i = 1; i < x.size; i++) {
            if (i < count) sum += x[i];
        }
        return float2{sum, 0};
    });
    const float centre = __fmul_rn(group.sum(total.x), inverse_width);

    // What the deviations still sum to is the rounding error of `centre`. Taking it out makes a constant row exact.
    const float2 mine = sum_packs([centre](const auto& x, int count) {
        float deviations = x[0] - centre, squares = __fmul_rn(deviations, deviations);
#pragma unroll
        for (int i = 1; i < x.size; i++) {
            if (i >= count) continue;
            const float deviation = x[i] - centre;
            deviations += deviation;
            squares = fmaf(deviation, deviation, squares);
        }
        return float2{deviations, squares};
    });
    const float2 sums = group.sum(mine.x, mine.y);
    const float drift = __fmul_rn(sums.x, inverse_width);
    const float variance = fmaf(-drift, drift, __fmul_rn(sums.y, inverse_width));
    return {centre + drift, rsqrtf((variance < 0 ? 0 : variance) + eps)};  // not fmaxf, which would drop a NaN
}

// Every thread of the group gets the row's statistics. These branches are uniform over the grid, so none diverges.
template <class SumPacks>
LLMC_DEVICE Statistics row_statistics(const NormForward& a, int64_t row, float inverse_width, RowGroup& group,
                                      SumPacks sum_packs) {
    if (a.reuse_statistics) return saved_statistics(a, row);
    if (a.kind == NormKind::Rms) return rms_statistics(a.eps, inverse_width, group, sum_packs);
    return layer_statistics(a.eps, inverse_width, group, sum_packs);
}

LLMC_DEVICE void operator+=(float2& total, float2 term) { total = {total.x + term.x, total.y + term.y}; }

inline constexpr float kNoWeight = 1.0f, kNoBias = -0.0f;  // adding -0 changes no bit

// x^ * weight + bias, where x^ = (x - mean) * rstd.
template <int N>
LLMC_DEVICE Floats<N> affine(const Floats<N>& x, Statistics statistics, const Floats<N>& weight,
                             const Floats<N>& bias) {
    return floats_from<N>([&](int i) { return fmaf(statistics.normalize(x[i]), weight[i], bias[i]); });
}

// N columns of `out` before RoPE, for any parameters.
template <class T, int N>
LLMC_DEVICE Floats<N> any_affine(const NormForward& a, const Floats<N>& x, Statistics statistics, int64_t column) {
    const Floats<N> y = affine(x, statistics, load_param<T, N>(a.weight, a.param_dtype, column, kNoWeight),
                               load_param<T, N>(a.bias, a.param_dtype, column, kNoBias));
    return floats_from<N>([&](int i) { return __fmul_rn(y[i], a.scale); });
}

// With g = dout * weight, dinp = rstd * scale * (g - mean(g) - x^ * mean(g * x^)). RMSNorm has no mean(g).
// A thread calls `add` for each of its elements, `finish` once with its group, and then `dinp` for each element.
struct GradientMeans {
    float g = 0, g_normal = 0;

    LLMC_DEVICE void add(float gradient, float normal) {
        g += gradient;
        g_normal = fmaf(gradient, normal, g_normal);
    }
    LLMC_DEVICE void finish(NormKind kind, float inverse_width, RowGroup& group) {
        const float2 sums = group.sum<true>(g, g_normal);
        g = kind == NormKind::Layer ? __fmul_rn(sums.x, inverse_width) : 0;
        g_normal = __fmul_rn(sums.y, inverse_width);
    }
    // `factor` is rstd * scale.
    LLMC_DEVICE float dinp(float gradient, float normal, float factor, float dresidual) const {
        return fmaf(fmaf(-normal, g_normal, gradient - g), factor, dresidual);
    }
};

}  // namespace llmc::cuda::norm
