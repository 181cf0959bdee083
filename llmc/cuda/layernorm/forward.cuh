// The forward pass for training and prefill: one vectorised read and one vectorised write of each row.
//
// Tile      A RowGroup owns one row, and each of its threads holds kPacks packs of it in registers. A block is
//           (threads of a row, rows). At C = 768 in bf16 that is (32, 4): a warp for each row, and 3 packs a lane.
// Pipeline  Load the row with 128-bit loads, add the residual and store the sum, reduce for the mean, reduce for the
//           variance, then scale and store from the same registers. The norm is bound by memory, so on Hopper two
//           things keep memory busy. With programmatic dependent launch (PDL) blocks start while the previous kernel is
//           still ending, and prefetch the first rows into L2. Later, each group prefetches a row a few MiB ahead of
//           its own.
// Barriers  None if a row fits in a warp. Otherwise each reduction has one: __syncthreads, or an mbarrier where the row
//           spans a thread block cluster (row_group.cuh). LayerNorm has two reductions and RMSNorm one.
//
// layernorm_forward_kernel8 in dev/cuda/layernorm_forward.cu is the same idea without the options.
#pragma once

#include "llmc/cuda/layernorm/row_math.cuh"

namespace llmc::cuda::norm {

// What a row kernel needs beside the op's own arguments.
struct RowGrid {
    int64_t rows, first_row;  // N, and where this launch starts if one grid cannot hold them all
    float inverse_width;      // 1 / C
    int cluster;              // blocks that share a row
    bool aligned;             // packs may be read whole
    bool plain_form;          // see is_plain_form
    Prefetch prefetch;
};

// Groups past the last row repeat it and store nothing, so that no barrier or shuffle is under divergence.
struct GroupRow {
    int64_t index;
    bool is_real;

    LLMC_DEVICE GroupRow(const RowGrid& grid, const RowGroup& group) {
        const int64_t wanted = grid.first_row + int64_t{group.block()} * blockDim.y + threadIdx.y;
        is_real = wanted < grid.rows;
        index = is_real ? wanted : grid.rows - 1;
    }
};

// Out is T, or e4m3 for a 16-bit T.
template <class T, int kPacks, class Out = T>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(const NormForward a, const RowGrid grid) {
    constexpr int kPack = Packed128<T>::size;

    // Until pdl_wait the inputs may not be written yet, so this part only prepares and prefetches.
    pdl_launch_dependents();
    RowGroup group(dynamic_shared<char>(), grid.cluster);
    if (!a.reuse_statistics) group.open();
    const GroupRow row(grid, group);
    const Columns<T, kPacks> columns(group, a.C);
    const int64_t dense = row.index * a.C + columns.first;  // this thread's offset in every (N,C) tensor but inp
    const T* inp = static_cast<const T*>(a.inp) + a.layout.offset(row.index) + columns.first;
    const auto prefetch_row = [&](int64_t wanted) {
        if (group.thread_rank() != 0) return;
        prefetch_l2(static_cast<const T*>(a.inp) + a.layout.offset(wanted), columns.width * sizeof(T));
        if (a.residual) prefetch_l2(static_cast<const T*>(a.residual) + wanted * a.C, columns.width * sizeof(T));
    };
    if (row.index < grid.prefetch.early) prefetch_row(row.index);
    pdl_wait();

    // x = inp + residual. It stays packed, which in 16 bits takes half the registers of floats.
    Packed128<T> x[kPacks];
    columns.each([&](int k, int at) { x[k] = load_once(inp + at); });
    if (grid.prefetch.ahead > 0 && row.index + grid.prefetch.ahead < grid.rows)
        prefetch_row(row.index + grid.prefetch.ahead);
    if (a.residual) {
        const T* residual = static_cast<const T*>(a.residual) + dense;
        columns.each([&](int k, int at) { x[k] = add(x[k], load_once(residual + at)); });
        if (a.sum && row.is_real)
            columns.each([&](int k, int at) { store128(static_cast<T*>(a.sum) + dense + at, x[k]); });
    }

    // Each thread sums its own packs, and the group adds those sums up.
    const Statistics statistics = row_statistics(a, row.index, grid.inverse_width, group, [&](auto sums_of) {
        float2 total = {-0.0f, -0.0f};
        columns.each([&](int k, int) { total += sums_of(floats_of(x[k]), kPack); });
        return total;
    });
    if (!row.is_real) return;  // only now, since it had to take part in the reductions

    // Eight packs leave no register to spare. Under nvcc 13.0, fp16 spills if this comes last and fp32 if it comes
    // first.
    constexpr bool kSavesFirst = sizeof(T) == 2;
    if (kSavesFirst && !a.reuse_statistics && group.thread_rank() == 0) save_statistics(a, row.index, statistics);

    // out = (x - mean) * rstd * weight + bias. The two usual forms get code that tests nothing for each pack.
    Out* out = static_cast<Out*>(a.out) + dense;
    const auto param = [&](const void* all, int at) {
        return load_floats<kPack>(static_cast<const T*>(all) + columns.first + at);
    };
    if (!grid.plain_form) {
        columns.each([&](int k, int at) {
            store_floats(out + at, any_affine<T>(a, floats_of(x[k]), statistics, columns.first + at));
        });
    } else if (a.kind == NormKind::Layer) {
        columns.each([&](int k, int at) {
            store_floats(out + at, affine(floats_of(x[k]), statistics, param(a.weight, at), param(a.bias, at)));
        });
    } else {
        columns.each([&](int k, int at) {
            const Floats<kPack> no_bias = filled<kPack>(kNoBias);
            store_floats(out + at, affine(floats_of(x[k]), {0, statistics.rstd}, param(a.weight, at), no_bias));
        });
    }
    if (!kSavesFirst && !a.reuse_statistics && group.thread_rank() == 0) save_statistics(a, row.index, statistics);
}

}  // namespace llmc::cuda::norm
