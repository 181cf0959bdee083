// The scalar loops, and the threading that the lab's own kernels share.
#include "dev/cpu/variants.h"

#include <algorithm>

#include "llmc/cpu/norm.h"
#include "llmc/cpu/threads.h"

namespace llmc::lab {
namespace {

template <class T, bool kLayer>
void scalar_forward_rows(const NormForward& a, int64_t begin, int64_t end) {
    const int64_t C = a.C;
    const T *weight = static_cast<const T*>(a.weight), *bias = static_cast<const T*>(a.bias);
    for (int64_t n = begin; n < end; n++) {
        const T* x = static_cast<const T*>(a.inp) + n * C;
        if (a.residual != nullptr) {
            const T* residual = static_cast<const T*>(a.residual) + n * C;
            T* sum = static_cast<T*>(a.sum) + n * C;
            for (int64_t c = 0; c < C; c++) sum[c] = narrow<T>(widen(x[c]) + widen(residual[c]));
            x = sum;
        }
        // One running sum in fp32 is not accurate enough to pass the check. In double it is no slower.
        double total = 0, squares = 0;
        for (int64_t c = 0; kLayer && c < C; c++) total += widen(x[c]);
        const auto mean = static_cast<float>(total / static_cast<double>(C));
        for (int64_t c = 0; c < C; c++) squares += (widen(x[c]) - mean) * (widen(x[c]) - mean);
        const float rstd = 1 / std::sqrt(static_cast<float>(squares / static_cast<double>(C)) + a.eps);
        T* out = static_cast<T*>(a.out) + n * C;
        for (int64_t c = 0; c < C; c++) {
            const float scaled = (widen(x[c]) - mean) * rstd * widen(weight[c]);
            out[c] = narrow<T>(kLayer ? scaled + widen(bias[c]) : scaled);
        }
        if (kLayer && a.mean != nullptr) a.mean[n] = mean;
        if (a.rstd != nullptr) a.rstd[n] = rstd;
    }
}

template <class T, bool kLayer>
void scalar_backward_rows(const NormBackward& a, int64_t begin, int64_t end, const cpu::ColumnSums& sums) {
    const int64_t C = a.C;
    const T* weight = static_cast<const T*>(a.weight);
    for (int64_t n = begin; n < end; n++) {
        const T *x = static_cast<const T*>(a.inp) + n * C, *dout = static_cast<const T*>(a.dout) + n * C;
        const float mean = kLayer ? a.mean[n] : 0, rstd = a.rstd[n];
        double g_total = 0, gx_total = 0;
        for (int64_t c = 0; c < C; c++) {
            const float g = widen(dout[c]) * widen(weight[c]);
            if (kLayer) g_total += g;
            gx_total += g * ((widen(x[c]) - mean) * rstd);
        }
        const auto g_mean = static_cast<float>(g_total / static_cast<double>(C));
        const auto gx_mean = static_cast<float>(gx_total / static_cast<double>(C));
        T* dinp = static_cast<T*>(a.dinp) + n * C;
        for (int64_t c = 0; c < C; c++) {
            const float dy = widen(dout[c]), normal = (widen(x[c]) - mean) * rstd;
            dinp[c] = narrow<T>((dy * widen(weight[c]) - g_mean - normal * gx_mean) * rstd);
            sums.dweight[c] += dy * normal;
            if (kLayer) sums.dbias[c] += dy;
        }
    }
}

// How many of `count` items go to one thread, with the shipped kernels' threshold.
int64_t share(int64_t count, int64_t elements) {
    return count * elements < cpu::kNormThreadedElements ? count : ceil_div(count, cpu::thread_count());
}

int64_t partial_width(const NormBackward& a) { return round_up(a.C, 16); }

}  // namespace

void forward(Step step, const NormForward& a) {
    if (step == Step::Shipped) return cpu::norm_forward(a);
    cpu::parallel_chunks(a.layout.rows, share(a.layout.rows, a.C), [&](int64_t begin, int64_t end) {
        switch (step) {                  // with no default, so that a step with no kernel does not compile
            case Step::Shipped: return;  // done above
            case Step::ShippedUnstreamed: return LLMC_FOR_ISA(norm_forward_rows)(a, begin, end, cpu::Stores::Cached);
            case Step::OneSum: return LLMC_FOR_ISA(simple_forward_rows)(a, begin, end, false);
            case Step::FourSums: return LLMC_FOR_ISA(simple_forward_rows)(a, begin, end, true);
            case Step::Scalar: break;
        }
        with_dtype(a.dtype, [&](auto tag) {
            using T = decltype(tag);
            (a.kind == NormKind::Layer ? scalar_forward_rows<T, true> : scalar_forward_rows<T, false>)(a, begin, end);
        });
    });
}

size_t backward_workspace(const NormBackward& a) {
    return std::max(cpu::norm_backward_workspace(a), sizeof(float) * 2 * partial_width(a) * cpu::thread_count());
}

// Unlike the shipped kernels, these keep column sums for each thread, so their bits depend on the threads.
void backward(Step step, const NormBackward& a) {
    if (step == Step::Shipped) return cpu::norm_backward(a);
    const int64_t rows = share(a.layout.rows, a.C), width = partial_width(a);
    auto* partials = static_cast<float*>(a.workspace);
    cpu::parallel_chunks(a.layout.rows, rows, [&](int64_t begin, int64_t end) {
        float* own = partials + begin / rows * 2 * width;
        const cpu::ColumnSums sums{own, a.dbias != nullptr ? own + width : nullptr, nullptr};
        if (step != Step::ShippedUnstreamed) std::fill_n(own, 2 * width, 0.0f);  // the shipped kernel clears its own
        switch (step) {
            case Step::Shipped: return;  // done above
            case Step::ShippedUnstreamed:
                return LLMC_FOR_ISA(norm_backward_rows)(a, begin, end, sums, cpu::Stores::Cached);
            case Step::OneSum: return LLMC_FOR_ISA(simple_backward_rows)(a, begin, end, sums, false);
            case Step::FourSums: return LLMC_FOR_ISA(simple_backward_rows)(a, begin, end, sums, true);
            case Step::Scalar: break;
        }
        with_dtype(a.dtype, [&](auto tag) {
            using T = decltype(tag);
            const auto kernel =
                a.kind == NormKind::Layer ? scalar_backward_rows<T, true> : scalar_backward_rows<T, false>;
            kernel(a, begin, end, sums);
        });
    });
    const auto add = LLMC_FOR_ISA(norm_add_partials);
    add(a, a.dweight, partials, ceil_div(a.layout.rows, rows), 2 * width, 0, a.C);
    if (a.dbias != nullptr) add(a, a.dbias, partials + width, ceil_div(a.layout.rows, rows), 2 * width, 0, a.C);
}

void copy_bytes(void* to, const void* from, size_t bytes, Copy how) {
    const auto floats = static_cast<int64_t>(bytes / sizeof(float));
    cpu::parallel_chunks(floats, round_up(share(floats, 1) + 1, 16), [&](int64_t begin, int64_t end) {
        float* target = static_cast<float*>(to) + begin;
        const float* source = static_cast<const float*>(from) + begin;
        if (how == Copy::Library) {
            std::memcpy(target, source, (end - begin) * sizeof(float));
        } else {
            const cpu::Stores stores = how == Copy::Cached ? cpu::Stores::Cached : cpu::Stores::Streamed;
            LLMC_FOR_ISA(copy_floats)(target, source, end - begin, stores);
        }
    });
}

}  // namespace llmc::lab
