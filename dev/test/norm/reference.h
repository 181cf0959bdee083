// LayerNorm and RMSNorm in double precision, on host memory: what every back end and lab variant is checked against.
// Only inputs are read, so compute the reference before an in-place call.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/norm.h"

namespace llmc::norm_test {

inline double element(const void* array, DType type, int64_t i) {
    return with_dtype(type, [&](auto tag) { return widen(static_cast<const decltype(tag)*>(array)[i]); });
}

inline double element_or(const void* array, DType type, int64_t i, double absent) {
    return array != nullptr ? element(array, type, i) : absent;
}

// The largest error of rounding x to nearest in `type`.
inline double rounding_error(double x, DType type) {
    if (type == DType::FP16) return std::fmax(std::fabs(x) * 0x1p-11, 0x1p-25);
    return std::fmax(std::fabs(x) * (type == DType::BF16 ? 0x1p-8 : 0x1p-24), 0x1p-126);
}

// What fp32 arithmetic may lose, as a share of the magnitudes that went into a result: 16 roundings.
inline constexpr double kArithmeticError = 0x1p-20;

// Exact values, and how far from each a right kernel may be before it rounds to the output's type.
struct Expected {
    std::vector<double> value, tolerance;

    explicit Expected(int64_t count = 0) : value(count), tolerance(count) {}

    void add(int64_t i, double term, double magnitude) {
        value[i] += term;
        tolerance[i] += magnitude * kArithmeticError;
    }

    // Empty if all of `actual` is right; otherwise its first wrong element. NaN is always wrong.
    std::string mismatch(const char* name, const void* actual, DType type) const {
        for (size_t i = 0; i < value.size(); i++) {
            const double got = element(actual, type, static_cast<int64_t>(i));
            const double allowed =
                tolerance[i] + (tolerance[i] > 0 ? rounding_error(std::fabs(value[i]) + tolerance[i], type) : 0);
            if (!(std::fabs(got - value[i]) <= allowed)) {
                return format("%s[%zu] is %.9g, expected %.9g within %.3g", name, i, got, value[i], allowed);
            }
        }
        return {};
    }
};

struct ForwardReference {
    Expected out, sum;    // (N,C); `sum` must be exact
    Expected mean, rstd;  // (N)
};

struct BackwardReference {
    Expected dinp;                      // (N,C)
    Expected dweight, dbias, dinp_sum;  // (C)
};

inline void rotate_row(Expected& out, const NormRope& rope, int64_t n, int64_t C) {
    const int64_t token = n / rope.rows_per_token, half = C / 2;
    const float* angles = rope.table + (rope.positions != nullptr ? rope.positions[token] : token) * C;
    for (int64_t i = 0; i < half; i++) {
        const int64_t low = n * C + i, high = low + half;
        const double a = out.value[low], b = out.value[high], cosine = angles[i], sine = angles[half + i];
        out.value[low] = a * cosine - b * sine;
        out.value[high] = b * cosine + a * sine;
        out.tolerance[low] = out.tolerance[high] = out.tolerance[low] + out.tolerance[high];
    }
}

// Computes the statistics itself, even if `reuse_statistics` is set.
inline ForwardReference reference_forward(const NormForward& a) {
    const int64_t N = a.layout.count(), C = a.C;
    ForwardReference result{Expected(N * C), Expected(N * C), Expected(N), Expected(N)};
    for (int64_t n = 0; n < N; n++) {
        double* x = result.sum.value.data() + n * C;
        const int64_t start = a.layout.offset(n);
        double mean = 0, mean_magnitude = 0, variance = 0;
        for (int64_t c = 0; c < C; c++) {
            x[c] = element(a.inp, a.dtype, start + c);
            if (a.residual != nullptr) {
                const auto sum = static_cast<float>(x[c] + element(a.residual, a.dtype, n * C + c));
                x[c] = with_dtype(a.dtype, [&](auto tag) { return widen(narrow<decltype(tag)>(sum)); });
            }
            mean += x[c];
            mean_magnitude += std::fabs(x[c]);
        }
        const auto width = static_cast<double>(C);
        mean = a.kind == NormKind::Layer ? mean / width : 0;
        mean_magnitude = a.kind == NormKind::Layer ? mean_magnitude / width / 4 : 0;  // a mean may lose 4 roundings
        for (int64_t c = 0; c < C; c++) variance += (x[c] - mean) * (x[c] - mean);
        const double rstd = 1 / std::sqrt(variance / width + a.eps);
        const double drift = mean_magnitude * rstd;  // an error in the mean moves x^, and the variance by its square
        result.mean.add(n, mean, mean_magnitude);
        result.rstd.add(n, rstd, rstd * (1 + drift * drift * kArithmeticError));
        for (int64_t c = 0; c < C; c++) {
            const double weight = element_or(a.weight, a.param_dtype, c, 1);
            const double bias = element_or(a.bias, a.param_dtype, c, 0), normal = (x[c] - mean) * rstd;
            const double magnitude = (std::fabs(normal) + drift) * std::fabs(weight) + std::fabs(bias);
            result.out.add(n * C + c, (normal * weight + bias) * a.scale, magnitude * std::fabs(a.scale));
        }
        if (a.rope.table != nullptr) rotate_row(result.out, a.rope, n, C);
    }
    return result;
}

// Takes `mean` and `rstd` as given. With `accumulate`, it also reads the three column sums.
inline BackwardReference reference_backward(const NormBackward& a) {
    const int64_t N = a.layout.count(), C = a.C;
    const bool centred = a.kind == NormKind::Layer;
    BackwardReference result{Expected(N * C), Expected(C), Expected(C), Expected(C)};
    const auto start_from = [&](Expected& sums, const void* before) {
        for (int64_t c = 0; a.accumulate && before != nullptr && c < C; c++) {
            sums.add(c, element(before, a.grad_dtype, c), std::fabs(element(before, a.grad_dtype, c)));
        }
    };
    start_from(result.dweight, a.dweight);
    start_from(result.dbias, a.dbias);
    start_from(result.dinp_sum, a.dinp_sum);
    std::vector<double> normal(C), g(C);
    const auto width = static_cast<double>(C);
    for (int64_t n = 0; n < N; n++) {
        const double mean = centred ? a.mean[n] : 0, rstd = a.rstd[n];
        const int64_t start = a.layout.offset(n);
        double g_mean = 0, gx_mean = 0, g_magnitude = 0, gx_magnitude = 0;
        for (int64_t c = 0; c < C; c++) {
            const double dy = element(a.dout, a.dtype, n * C + c) * a.scale;
            normal[c] = (element(a.inp, a.dtype, start + c) - mean) * rstd;
            g[c] = dy * element_or(a.weight, a.param_dtype, c, 1);
            result.dweight.add(c, dy * normal[c], std::fabs(dy * normal[c]));
            result.dbias.add(c, dy, std::fabs(dy));
            g_mean += centred ? g[c] / width : 0;
            g_magnitude += centred ? std::fabs(g[c]) / width : 0;
            gx_mean += g[c] * normal[c] / width;
            gx_magnitude += std::fabs(g[c] * normal[c]) / width;
        }
        for (int64_t c = 0; c < C; c++) {
            const double incoming = element_or(a.dresidual, a.dtype, n * C + c, 0);
            const double dx = rstd * (g[c] - g_mean - normal[c] * gx_mean) + incoming;
            const double magnitude =
                rstd * (std::fabs(g[c]) + g_magnitude + std::fabs(normal[c]) * gx_magnitude) + std::fabs(incoming);
            result.dinp.add(n * C + c, dx, magnitude);
            result.dinp_sum.add(c, dx, magnitude);
            result.dinp_sum.tolerance[c] += rounding_error(dx, a.dtype);  // dinp may be summed before or after rounding
        }
    }
    return result;
}

}  // namespace llmc::norm_test
