// The forward pass with the row in registers: one 128-bit read and one 128-bit write for each pack.
#pragma once

#include "llmc/cuda/layernorm/row_math.cuh"

namespace llmc::cuda::norm {

// What a row kernel needs beside the op's own arguments.
struct RowGrid {
    int64_t rows, first_row;
    float inverse_width;
    int cluster;
    bool aligned;     // packs may be read whole
    bool plain_form;  // see is_plain_form
    Lookahead lookahead;
};

// Teams past the last row repeat it and store nothing, so that no barrier or shuffle is under divergence.
struct TeamRow {
    int64_t index;
    bool is_real;

    LLMC_DEVICE TeamRow(const RowGrid& grid, const RowTeam& team) {
        const int64_t wanted = grid.first_row + int64_t{team.block()} * blockDim.y + threadIdx.y;
        is_real = wanted < grid.rows;
        index = is_real ? wanted : grid.rows - 1;
    }
};

// Out is T, or e4m3 for a 16-bit T.
template <class T, int kPacks, class Out = T>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(const NormForward a, const RowGrid grid) {
    constexpr int kPack = Packed128<T>::size;
    pdl_launch_dependents();
    RowTeam team(dynamic_shared<char>(), grid.cluster);
    if (!a.reuse_statistics) team.open();
    const TeamRow row(grid, team);
    const Columns<T, kPacks> columns(team, a.C);
    const int64_t dense = row.index * a.C + columns.first;
    const T* inp = static_cast<const T*>(a.inp) + a.layout.offset(row.index) + columns.first;
    const auto send_for = [&](int64_t wanted) {
        if (team.member() != 0) return;
        prefetch_l2(static_cast<const T*>(a.inp) + a.layout.offset(wanted), columns.width * sizeof(T));
        if (a.residual) prefetch_l2(static_cast<const T*>(a.residual) + wanted * a.C, columns.width * sizeof(T));
    };
    if (row.index < grid.lookahead.early) send_for(row.index);
    pdl_wait();

    Packed128<T> x[kPacks];
    columns.each([&](int k, int at) { x[k] = load_once(inp + at); });
    if (grid.lookahead.ahead > 0 && row.index + grid.lookahead.ahead < grid.rows)
        send_for(row.index + grid.lookahead.ahead);
    if (a.residual) {
        const T* residual = static_cast<const T*>(a.residual) + dense;
        columns.each([&](int k, int at) { x[k] = add(x[k], load_once(residual + at)); });
        if (a.sum && row.is_real)
            columns.each([&](int k, int at) { store128(static_cast<T*>(a.sum) + dense + at, x[k]); });
    }

    const Statistics statistics = row_statistics(a, row.index, grid.inverse_width, team, [&](auto sums_of) {
        float2 total = {-0.0f, -0.0f};
        columns.each([&](int k, int) { total += sums_of(floats_of(x[k]), kPack); });
        return total;
    });
    if (!row.is_real) return;
    // Eight packs leave no register to spare. Under nvcc 13.0, fp16 spills if this comes last and fp32 if it comes
    // first.
    constexpr bool kSavesFirst = sizeof(T) == 2;
    if (kSavesFirst && !a.reuse_statistics && team.member() == 0) save_statistics(a, row.index, statistics);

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
    if (!kSavesFirst && !a.reuse_statistics && team.member() == 0) save_statistics(a, row.index, statistics);
}

}  // namespace llmc::cuda::norm
