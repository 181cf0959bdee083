// The fallback kernels, for what the register kernels refuse: any width, any alignment, and RoPE. They read a row again
// from the cache instead of holding it, but split it among threads and sum it in the same order, so its bits are the
// same. Forward is one kernel. Backward is two: one by rows for the means that dinp needs, and one by columns for dinp
// and the column sums. Their only barriers are those of RowGroup's reductions.
#pragma once

#include "llmc/cuda/layernorm/forward.cuh"

namespace llmc::cuda::norm {

// Calls visit(column, count) for this thread's packs of a row. The last pack may be short.
template <class T, class Visit>
LLMC_DEVICE void each_pack_of(const RowGroup& group, int64_t C, Visit visit) {
    constexpr int kPack = Packed128<T>::size;
#pragma unroll 2
    for (int64_t c = group.thread_rank() * kPack; c < C; c += group.size() * kPack) {
        visit(c, static_cast<int>(C - c < kPack ? C - c : kPack));
    }
}

// One row of a forward call.
template <class T>
struct ForwardRow {
    const T *inp, *residual;
    T *sum, *out;

    LLMC_DEVICE ForwardRow(const NormForward& a, int64_t row)
        : inp(static_cast<const T*>(a.inp) + a.layout.offset(row)),
          residual(a.residual ? static_cast<const T*>(a.residual) + row * a.C : nullptr),
          sum(a.sum ? static_cast<T*>(a.sum) + row * a.C : nullptr),
          out(static_cast<T*>(a.out) + row * a.C) {}

    // x = inp + residual, rounded to T. read(pointer) gives the Floats of either.
    template <class Read>
    LLMC_DEVICE auto x(Read read) const {
        auto values = read(inp);
        if (!residual) return values;
        const auto addend = read(residual);
#pragma unroll
        for (int i = 0; i < values.size; i++) values[i] = to_float(from_float<T>(values[i] + addend[i]));
        return values;
    }

    // Stores N columns of `sum` and returns those of `out`, before RoPE.
    template <int N>
    LLMC_DEVICE Floats<N> normalize(const NormForward& a, Statistics statistics, int64_t c) const {
        const Floats<N> values = x([&](const T* row) { return load_floats<N>(row + c); });
        if (sum) store_floats(sum + c, values);
        return any_affine<T>(a, values, statistics, c);
    }

    // A thread reads all that it overwrites, both halves of a RoPE pair too, so outputs may lie over inputs.
    template <int N>
    LLMC_DEVICE void write(const NormForward& a, Statistics statistics, const float* angles,
                           const RowGroup& group) const {
        const int64_t half = a.C / 2, end = angles ? half : a.C;
        // RoPE rotates the pair (column c, column C/2 + c) by angle c, so one thread takes both.
        for (int64_t c = group.thread_rank() * N; c < end; c += group.size() * N) {
            Floats<N> low = normalize<N>(a, statistics, c);
            if (angles) {
                Floats<N> high = normalize<N>(a, statistics, half + c);
                const Floats<N> cosine = load_floats<N>(angles + c), sine = load_floats<N>(angles + half + c);
#pragma unroll
                for (int i = 0; i < N; i++) {
                    const float rotated = fmaf(low[i], cosine[i], -__fmul_rn(high[i], sine[i]));
                    high[i] = fmaf(high[i], cosine[i], __fmul_rn(low[i], sine[i]));
                    low[i] = rotated;
                }
                store_floats(out + half + c, high);
            }
            store_floats(out + c, low);
        }
    }
};

// The row's (C) entries of the RoPE table: C/2 cosines, then C/2 sines. Null without RoPE.
LLMC_DEVICE const float* rope_angles(const NormForward& a, int64_t row) {
    if (!a.rope.table) return nullptr;
    const int64_t token = row / a.rope.rows_per_token;
    return a.rope.table + (a.rope.positions ? a.rope.positions[token] : token) * a.C;
}

// Launched as forward_kernel is: a RowGroup for each row. It makes a pass over the row for each reduction, and one more
// to write it. Accesses are still vectorised where `grid.aligned` allows, as for RoPE or a row too wide for registers.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) general_forward_kernel(const NormForward a, const RowGrid grid) {
    constexpr int kPack = Packed128<T>::size;
    pdl_launch_dependents();
    RowGroup group(dynamic_shared<char>(), grid.cluster);
    if (!a.reuse_statistics) group.open();
    const GroupRow row(grid, group);
    const ForwardRow<T> data(a, row.index);
    pdl_wait();

    const Statistics statistics = row_statistics(a, row.index, grid.inverse_width, group, [&](auto sums_of) {
        float2 total = {-0.0f, -0.0f};
        each_pack_of<T>(group, a.C, [&](int64_t c, int count) {
            const auto read = [&](const T* from) { return load_some<kPack>(from + c, count, grid.aligned); };
            total += sums_of(data.x(read), count);
        });
        return total;
    });
    if (!row.is_real) return;

    if (!a.reuse_statistics && group.thread_rank() == 0) save_statistics(a, row.index, statistics);
    if (grid.aligned) {
        data.template write<kPack>(a, statistics, rope_angles(a, row.index), group);
    } else {
        data.template write<1>(a, statistics, rope_angles(a, row.index), group);
    }
}

// Backward, first by rows. With g = dout * weight, row_means (N) receives each row's mean(g) and mean(g * x^).
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    gradient_means_kernel(const NormBackward a, const RowGrid grid, GradientMeans* row_means) {
    constexpr int kPack = Packed128<T>::size;
    pdl_launch_dependents();
    RowGroup group(dynamic_shared<char>(), grid.cluster);
    group.open();
    const GroupRow row(grid, group);
    const T* inp = static_cast<const T*>(a.inp) + a.layout.offset(row.index);
    const T* dout = static_cast<const T*>(a.dout) + row.index * a.C;
    pdl_wait();

    const Statistics statistics = saved_statistics(a, row.index);
    GradientMeans means;
    each_pack_of<T>(group, a.C, [&](int64_t c, int count) {
        const Floats<kPack> x = load_some<kPack>(inp + c, count, grid.aligned);
        const Floats<kPack> dy = load_some<kPack>(dout + c, count, grid.aligned);
        Floats<kPack> weight = filled<kPack>(kNoWeight);
        with_param_type<T>(a.param_dtype, [&](auto tag) {
            if (a.weight)
                weight = load_some<kPack>(static_cast<const decltype(tag)*>(a.weight) + c, count, grid.aligned);
        });
#pragma unroll
        for (int i = 0; i < kPack; i++) {
            if (i < count) means.add(__fmul_rn(dy[i], weight[i]), statistics.normalize(x[i]));
        }
    });
    means.finish(a.kind, grid.inverse_width, group);
    if (row.is_real && group.thread_rank() == 0) row_means[row.index] = means;
}

// Then by columns: a thread walks down one column of strip blockIdx.y, writes dinp and leaves partials (strips, 3, C).
// Neighbouring threads have neighbouring columns, so their scalar accesses coalesce at any alignment. A strip is every
// gridDim.y-th run of kRows rows.
template <class T>
__global__ void __launch_bounds__(kStripColumns)
    general_backward_kernel(const NormBackward a, const GradientMeans* row_means, float* partials) {
    constexpr int kRows = 4;  // read before the first is written, since dinp may lie over an input
    pdl_launch_dependents();
    pdl_wait();
    const int64_t c = int64_t{blockIdx.x} * kStripColumns + threadIdx.x, N = a.layout.count();
    if (c >= a.C) return;
    const float weight = load_param<T, 1>(a.weight, a.param_dtype, c, kNoWeight)[0];
    float dweight = 0, dbias = 0, dinp_sum = 0;

    for (int64_t first = int64_t{blockIdx.y} * kRows; first < N; first += int64_t{gridDim.y} * kRows) {
        T x[kRows], dy[kRows], dresidual[kRows];
        Statistics statistics[kRows];
        GradientMeans means[kRows];
#pragma unroll
        for (int r = 0; r < kRows; r++) {
            const int64_t row = first + r < N ? first + r : N - 1;
            x[r] = static_cast<const T*>(a.inp)[a.layout.offset(row) + c];
            dy[r] = static_cast<const T*>(a.dout)[row * a.C + c];
            dresidual[r] = a.dresidual ? static_cast<const T*>(a.dresidual)[row * a.C + c] : T{};
            statistics[r] = saved_statistics(a, row);
            means[r] = row_means[row];
        }
#pragma unroll
        for (int r = 0; r < kRows; r++) {
            if (first + r >= N) break;
            const float normal = statistics[r].normalize(to_float(x[r])), upstream = to_float(dy[r]);
            const T dx = from_float<T>(means[r].dinp(__fmul_rn(upstream, weight), normal, statistics[r].rstd * a.scale,
                                                     to_float(dresidual[r])));
            static_cast<T*>(a.dinp)[(first + r) * a.C + c] = dx;
            dweight = fmaf(upstream, normal, dweight);
            dbias += upstream;
            dinp_sum += to_float(dx);
        }
    }
    float* strip = partials + int64_t{blockIdx.y} * kColumnSums * a.C + c;
    strip[0] = dweight;
    strip[a.C] = dbias;
    strip[2 * a.C] = dinp_sum;
}

}  // namespace llmc::cuda::norm
