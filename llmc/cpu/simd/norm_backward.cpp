// The norms' backward pass. With g = dout * weight, dinp = scale * rstd * (g - mean(g) - x^ * mean(g * x^)), where Rms
// drops mean(g). One pass along a row finds the two means and adds to dweight and dbias; a second writes dinp.
#include "llmc/cpu/simd/norm_row.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

template <class T, class P>
struct Row {
    const T *x, *dout;
    const P* weight;
    float mean, rstd;

    Row(const NormBackward& a, int64_t row)
        : x(static_cast<const T*>(a.inp) + a.layout.offset(row)),
          dout(static_cast<const T*>(a.dout) + row * a.C),
          weight(static_cast<const P*>(a.weight)),
          mean(a.kind == NormKind::Layer ? a.mean[row] : 0),
          rstd(a.rstd[row]) {}

    // 0 past the row's end, where -mean * rstd might overflow.
    LLMC_INLINE Vec normal(int64_t i, int n) const {
        const Vec value = (load(x + i, n) - mean) * rstd;
        return n == kLanes ? value : keep_first(value, n);
    }
    LLMC_INLINE Vec weighted(Vec dy, int64_t i, int n) const {
        return weight != nullptr ? dy * load(weight + i, n) : dy;
    }
};

// mean(g) and mean(g * x^). The column sums are padded to whole vectors.
template <class T, class P>
Pair<float> measure(const NormBackward& a, const Row<T, P> row, const ColumnSums columns) {
    const Pair<float> totals = sum_row(a.C, [=](Pair<Vec>& sums, int64_t i, int n) {
        const Vec dy = load(row.dout + i, n), normal = row.normal(i, n), g = row.weighted(dy, i, n);
        sums.first += g;
        sums.second = fma(g, normal, sums.second);
        if (columns.dweight != nullptr) store(columns.dweight + i, fma(dy, normal, load(columns.dweight + i)));
        if (columns.dbias != nullptr) store(columns.dbias + i, dy + load(columns.dbias + i));
    });
    const auto width = static_cast<float>(a.C);
    return {a.kind == NormKind::Layer ? totals.first / width : 0, totals.second / width};
}

// Meanwhile it prefetches the row `ahead`, so that memory is read and written at once.
template <class T, class P>
void write(const NormBackward& a, const Row<T, P> row, int64_t index, Pair<float> means, const Row<T, P> ahead,
           float* dinp_sum, Stores stores) {
    const T* dresidual = a.dresidual != nullptr ? static_cast<const T*>(a.dresidual) + index * a.C : nullptr;
    const float factor = row.rstd * a.scale;
    write_row(static_cast<T*>(a.dinp) + index * a.C, a.C, stores, [=](int64_t i, int n) {
        prefetch_l2(ahead.x + i);
        prefetch_l2(ahead.dout + i);
        const Vec g = row.weighted(load(row.dout + i, n), i, n);
        Vec dx = fma(row.normal(i, n), splat(-means.second), g - means.first) * factor;
        if (dresidual != nullptr) dx += load(dresidual + i, n);
        if (dinp_sum != nullptr) store(dinp_sum + i, load(dinp_sum + i, n) + rounded<T>(dx), n);
        return dx;
    });
}

template <class T, class P>
void backward_rows(const NormBackward& a, int64_t begin, int64_t end, const ColumnSums& columns, Stores stores) {
    if (a.dinp == a.dout || a.dinp == a.dresidual) stores = Stores::Cached;                   // dinp is in the cache
    const int64_t last = a.layout.count() - 1, lead = ceil_div(rows_to_prefetch<T>(a.C), 2);  // of two tensors
    for (int64_t n = begin; n < end; n++) {
        const Row<T, P> row(a, n), ahead(a, min(n + lead, last));
        write(a, row, n, measure(a, row, columns), ahead, columns.dinp_sum, stores);
    }
    finish(stores);
}

void clear(float* sums, int64_t C) {
    if (sums != nullptr) memset(sums, 0, round_up(C, kLanes) * sizeof(float));
}

template <class G>
void add_partials(G* total, const float* partials, int64_t count, int64_t pitch, int64_t columns, float scale,
                  bool accumulate) {
    for_each_vector(columns, [=](int64_t i, int n) {
        Vec sums{};
        for (int64_t chunk = 0; chunk < count; chunk++) sums += load(partials + chunk * pitch + i);
        store(total + i, fma(sums, splat(scale), accumulate ? load(total + i, n) : Vec{}), n);
    });
}

}  // namespace

void norm_backward_rows(const NormBackward& args, int64_t begin, int64_t end, const ColumnSums& sums, Stores stores) {
    clear(sums.dweight, args.C);
    clear(sums.dbias, args.C);
    clear(sums.dinp_sum, args.C);
    with_types(args.dtype, args.param_dtype, [&](auto element, auto parameter) {
        backward_rows<decltype(element), decltype(parameter)>(args, begin, end, sums, stores);
    });
}

void norm_add_partials(const NormBackward& args, void* total, const float* partials, int64_t count, int64_t pitch,
                       int64_t begin, int64_t end) {
    const float scale = total == args.dinp_sum ? 1 : args.scale;  // dinp is scaled already
    with_dtype(args.grad_dtype, [&](auto tag) {
        add_partials(static_cast<decltype(tag)*>(total) + begin, count > 0 ? partials + begin : nullptr, count, pitch,
                     end - begin, scale, args.accumulate);
    });
}

}  // namespace llmc::cpu::LLMC_ISA
