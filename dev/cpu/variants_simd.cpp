// The scalar loops put into vectors, pass for pass. Compiled once for each instruction set.
#include "dev/cpu/variants.h"
#include "llmc/cpu/simd/norm_row.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

template <class Add>
LLMC_INLINE Pair<float> row_means(int64_t C, bool four_sums, Add add) {
    Pair<float> totals{};
    if (four_sums) {
        totals = sum_row(C, add);
    } else {
        Pair<Vec> sums{};
        for_each_vector(C, [&](int64_t i, int n) { add(sums, i, n); });
        totals = {sum(sums.first), sum(sums.second)};
    }
    return {totals.first / static_cast<float>(C), totals.second / static_cast<float>(C)};
}

template <class T, bool kLayer>
void forward_row(const NormForward& a, int64_t row, bool four_sums) {
    const int64_t C = a.C;
    const T *weight = static_cast<const T*>(a.weight), *bias = static_cast<const T*>(a.bias);
    const T* x = static_cast<const T*>(a.inp) + row * C;
    if (a.residual != nullptr) {
        const T* residual = static_cast<const T*>(a.residual) + row * C;
        T* sum = static_cast<T*>(a.sum) + row * C;
        for_each_vector(C, [=](int64_t i, int n) { store(sum + i, load(x + i, n) + load(residual + i, n), n); });
        x = sum;
    }
    const auto add_values = [=](Pair<Vec>& sums, int64_t i, int n) { sums.first += load(x + i, n); };
    const float mean = kLayer ? row_means(C, four_sums, add_values).first : 0;
    const auto add_squares = [=](Pair<Vec>& sums, int64_t i, int n) {
        const Vec centred = n == kLanes ? load(x + i) - mean : keep_first(load(x + i, n) - mean, n);
        sums.first = fma(centred, centred, sums.first);
    };
    const float rstd = 1 / __builtin_sqrtf(row_means(C, four_sums, add_squares).first + a.eps);
    T* out = static_cast<T*>(a.out) + row * C;
    for_each_vector(C, [=](int64_t i, int n) {
        const Vec normal = (load(x + i, n) - mean) * rstd;
        store(out + i, kLayer ? fma(normal, load(weight + i, n), load(bias + i, n)) : normal * load(weight + i, n), n);
    });
    if (kLayer && a.mean != nullptr) a.mean[row] = mean;
    if (a.rstd != nullptr) a.rstd[row] = rstd;
}

template <class T, bool kLayer>
void backward_row(const NormBackward& a, int64_t row, const ColumnSums columns, bool four_sums) {
    const int64_t C = a.C;
    const T* weight = static_cast<const T*>(a.weight);
    const T *x = static_cast<const T*>(a.inp) + row * C, *dout = static_cast<const T*>(a.dout) + row * C;
    const float mean = kLayer ? a.mean[row] : 0, rstd = a.rstd[row];
    const Pair<float> means = row_means(C, four_sums, [=](Pair<Vec>& sums, int64_t i, int n) {
        const Vec g = load(dout + i, n) * load(weight + i, n);
        if (kLayer) sums.first += g;
        sums.second = fma(g, (load(x + i, n) - mean) * rstd, sums.second);
    });
    T* dinp = static_cast<T*>(a.dinp) + row * C;
    for_each_vector(C, [=](int64_t i, int n) {
        const Vec dy = load(dout + i, n), normal = (load(x + i, n) - mean) * rstd;
        store(dinp + i, fma(normal, splat(-means.second), dy * load(weight + i, n) - means.first) * rstd, n);
        store(columns.dweight + i, fma(dy, normal, load(columns.dweight + i)));
        if (kLayer) store(columns.dbias + i, dy + load(columns.dbias + i));
    });
}

}  // namespace

void simple_forward_rows(const NormForward& args, int64_t begin, int64_t end, bool four_sums) {
    with_dtype(args.dtype, [&](auto tag) {
        using T = decltype(tag);
        const auto kernel = args.kind == NormKind::Layer ? forward_row<T, true> : forward_row<T, false>;
        for (int64_t row = begin; row < end; row++) kernel(args, row, four_sums);
    });
}

void simple_backward_rows(const NormBackward& args, int64_t begin, int64_t end, const ColumnSums& sums,
                          bool four_sums) {
    with_dtype(args.dtype, [&](auto tag) {
        using T = decltype(tag);
        const auto kernel = args.kind == NormKind::Layer ? backward_row<T, true> : backward_row<T, false>;
        for (int64_t row = begin; row < end; row++) kernel(args, row, sums, four_sums);
    });
}

void copy_floats(float* to, const float* from, int64_t count, Stores stores) {
    write_row(to, count, stores, [=](int64_t i, int n) { return load(from + i, n); });
    finish(stores);
}

}  // namespace llmc::cpu::LLMC_ISA
