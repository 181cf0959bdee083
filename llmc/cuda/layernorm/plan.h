// Chooses how the norm kernels are launched, from the shape and the device's limits alone. Its tests need no CUDA.
#pragma once

#include <algorithm>

#include "llmc/cuda/layernorm/tiles.h"
#include "llmc/norm.h"

namespace llmc::cuda::norm {

inline constexpr int kMinWarps = 4;  // in a block

// Of a GPU. Tests make up their own.
struct Limits {
    int warp_size = 32;
    int sm_count = 1;
    size_t shared_bytes = 48 << 10;  // the most that one block may have
    int max_cluster = 1;             // 1 unless both the device and the compiled kernels have clusters
    int64_t max_grid = 0x7fffffff;
    double bandwidth = 3.35e12;  // of memory, in bytes a second

    // What must be on its way at any time to keep memory busy (Little's law), at the latency of a loaded H100 or H200.
    int64_t bytes_in_flight() const { return static_cast<int64_t>(bandwidth * 1e-6); }
    // Whether memory outruns what an SM's instructions can do with it, as on an H200 and not on an H100.
    bool has_fast_memory() const { return bandwidth / sm_count > 30e9; }
};

// How one row is spread over threads: pack p of the row belongs to thread p % (threads * cluster). This fixes the
// order of every sum over a row, so it depends on the width and the type, and never on the row count or alignment.
struct RowSplit {
    int threads;  // in one block: a power of two up to a warp, or whole warps
    int cluster;  // blocks, a power of two
    int packs;    // per thread, held in registers; 0 if the row is too wide for that
};

enum class ForwardKernel { Registers, FewRows, General };

struct ForwardPlan {
    RowSplit split;
    int block_rows;  // rows in a block
    ForwardKernel kernel;
    Prefetch prefetch{};
    size_t shared_padding = 0;  // bytes of shared memory that are asked for only to cap occupancy
};

struct BackwardPlan {
    RowSplit split;
    int block_rows;
    bool packed;   // backward.cuh; otherwise general.cuh
    int partials;  // blocks, or clusters, that each leave one row of column sums
    int stages;    // packed only: rows that a thread has in shared memory or on their way there
    Prefetch prefetch{};
};

// The 16-byte packs in a row, of which the last may be short.
inline int64_t row_packs(int64_t C, DType dtype) { return ceil_div(C * size_of(dtype), kPackBytes); }

constexpr int ceil_pow2(int64_t n) {
    int power = 1;
    while (power < n) power *= 2;
    return power;
}

// The fewest threads in each of `cluster` blocks that hold a row with at most `packs` packs each.
inline RowSplit spread(int64_t row_packs, int packs, int cluster, int warp_size) {
    const int64_t needed = ceil_div(row_packs, int64_t{packs} * cluster);
    const int64_t threads = needed < warp_size ? ceil_pow2(needed) : round_up(needed, warp_size);
    const int used = static_cast<int>(ceil_div(row_packs, threads * cluster));
    return {static_cast<int>(threads), cluster, used > 4 ? 8 : used};
}

// From dev/cuda/norm_launch_sweep on an H100. Up to 4 packs a thread is best, in one block or else in a cluster, and 8
// is the last resort before the general kernel. With fast memory a cluster's barriers cost more than 8 packs do.
inline RowSplit forward_split(int64_t C, DType dtype, const Limits& limits) {
    const int64_t packs = row_packs(C, dtype);
    if (packs <= 64) return spread(packs, 2, 1, limits.warp_size);
    if (packs <= 4 * 512) return spread(packs, 4, 1, limits.warp_size);
    for (int cluster = 2; cluster <= limits.max_cluster && !limits.has_fast_memory(); cluster *= 2) {
        // Four to eight warps, so that a block of a cluster holds one row: its mbarriers serve no more.
        if (packs <= 4 * 8 * limits.warp_size * cluster) return spread(packs, 4, cluster, limits.warp_size);
    }
    for (int cluster = 1; cluster <= limits.max_cluster; cluster *= 2) {
        if (packs <= 8 * 512 * cluster) return spread(packs, 8, cluster, limits.warp_size);
    }
    if (packs <= 8 * 1024 * limits.max_cluster) return spread(packs, 8, limits.max_cluster, limits.warp_size);
    return {kMaxThreads, 1, 0};
}

// Likewise. A thread has fewer packs here, since each also costs it the registers of three column sums. With fast
// memory blocks of 256 threads come first, because an SM holds two of them, and one works while the other waits at its
// barrier.
inline RowSplit backward_split(int64_t C, DType dtype, const Limits& limits) {
    const int64_t packs = row_packs(C, dtype);
    if (packs <= 64) return spread(packs, 1, 1, limits.warp_size);
    if (packs <= 96) return spread(packs, 3, 1, limits.warp_size);
    for (const int threads : {limits.has_fast_memory() ? 8 * limits.warp_size : 512, 512}) {
        for (int cluster = 1; cluster <= limits.max_cluster; cluster *= 2) {
            if (packs <= 2 * threads * cluster) return spread(packs, 2, cluster, limits.warp_size);
        }
    }
    return {kMaxThreads, 1, 0};
}

// The fewest rows that make a block of whole warps, and of at least kMinWarps.
inline int min_block_rows(const RowSplit& split, const Limits& limits) {
    return static_cast<int>(ceil_div(kMinWarps * limits.warp_size, split.threads));
}

inline size_t reduction_bytes(const RowSplit& split, int block_rows, const Limits& limits) {
    return reduction_bytes(split.threads * split.cluster * block_rows, limits.warp_size);
}

template <class... Pointers>
bool are_aligned(const Pointers*... pointers) {
    return ((reinterpret_cast<uintptr_t>(pointers) | ...) % kPackBytes) == 0;
}

// Whether the width, and each stride that is in use, is a whole number of packs.
inline bool is_whole_packs(int64_t C, const RowLayout& layout, DType dtype) {
    const int64_t lengths = C | (layout.rows > 1 ? layout.row_stride : 0) |
                            (layout.channels > 1 ? layout.channel_stride : 0) |
                            (layout.samples > 1 ? layout.sample_stride : 0);
    return lengths % static_cast<int64_t>(kPackBytes / size_of(dtype)) == 0;
}

// Whether every row of every tensor can move as whole packs. Under RoPE, so must each half of a row.
inline bool is_aligned(const NormForward& a) {
    const int64_t run = a.rope.table ? a.C / 2 : a.C;
    return is_whole_packs(run, a.layout, a.dtype) &&
           are_aligned(a.inp, a.residual, a.weight, a.bias, a.rope.table, a.out, a.sum);
}

inline bool is_aligned(const NormBackward& a) {
    return is_whole_packs(a.C, a.layout, a.dtype) && are_aligned(a.dout, a.inp, a.weight, a.dresidual, a.dinp);
}

// What nearly every model asks for, and the kernels have straight code for: a weight of the input's type, a bias for
// LayerNorm alone, and no scale.
inline bool is_plain_form(const NormForward& a) {
    return a.weight && (a.bias != nullptr) == (a.kind == NormKind::Layer) && a.param_dtype == a.dtype && a.scale == 1;
}

// Turns prefetch distances in bytes into rows, for a kernel that reads `tensors` tensors. Too short a distance does not
// cover memory's latency, and with too long a one L2 evicts rows before they are read. The sizes are the best of a
// sweep on an H100 and an H200.
inline Prefetch plan_prefetch(int64_t C, DType dtype, int tensors, int64_t ahead_bytes = 5 << 20,
                              int64_t early_bytes = 14 << 20) {
    const auto row_bytes = static_cast<int64_t>(C * size_of(dtype) * tensors);
    if (row_bytes < 512) return {};  // too short to be worth an instruction each
    return {static_cast<int>(early_bytes / row_bytes), static_cast<int>(ahead_bytes / row_bytes)};
}

// Prefetched rows arrive in time only while the memory system's queues are short. With a residual, an SM at full
// occupancy has twice as many bytes in flight as is best on an H100. So each block asks for enough shared memory, which
// it does not use, to keep an SM to about `resident_bytes` of rows.
inline size_t occupancy_padding(const RowSplit& split, int block_rows, const Limits& limits,
                                int64_t resident_bytes = 64 << 10) {
    const int64_t blocks = resident_bytes / (int64_t{2} * kPackBytes * split.packs * split.threads * block_rows);
    return limits.max_cluster > 1 && blocks >= 2 ? limits.shared_bytes / (blocks + 1) : 0;
}

inline bool fits_few_rows(const RowSplit& split, const Limits& limits) {
    return split.packs <= 4 && split.cluster == 1 && split.threads <= kFewRowsWarps * limits.warp_size;
}

// The first kernel that takes the call, of: few rows, registers, general. All three get the same split.
inline ForwardPlan plan_forward(const NormForward& a, const Limits& limits) {
    const RowSplit split = forward_split(a.C, a.dtype, limits);
    const int block_rows = min_block_rows(split, limits);
    if (split.packs == 0 || a.rope.table || !is_aligned(a)) return {split, block_rows, ForwardKernel::General};
    const bool few_rows =
        a.layout.count() <= limits.sm_count && is_plain_form(a) && !a.reuse_statistics && fits_few_rows(split, limits);
    if (few_rows) return {split, 1, ForwardKernel::FewRows};
    const Prefetch prefetch = plan_prefetch(a.C, a.dtype, a.residual ? 2 : 1);
    const bool caps_occupancy = a.residual && prefetch.ahead > 0 && a.layout.count() > prefetch.ahead;
    return {split, block_rows, ForwardKernel::Registers, prefetch,
            caps_occupancy ? occupancy_padding(split, block_rows, limits) : 0};
}

// One stage of the ring: a block's share of inp, dout and dresidual.
inline size_t stage_bytes(const NormBackward& a, const RowSplit& split, int block_rows) {
    return size_t{kPackBytes} * split.packs * split.threads * block_rows * (a.dresidual ? 3 : 2);
}

// Enough strips of rows for 8 blocks on each SM, but no strip of fewer than 8 rows.
inline BackwardPlan plan_general_backward(const NormBackward& a, const Limits& limits) {
    BackwardPlan plan{};
    plan.split = backward_split(a.C, a.dtype, limits);
    plan.block_rows = min_block_rows(plan.split, limits);
    const int64_t strips = ceil_div(8 * limits.sm_count, ceil_div(a.C, kStripColumns));
    plan.partials = static_cast<int>(std::min(strips, ceil_div(a.layout.count(), 8)));
    return plan;
}

// Not `packed` if the row does not fit in registers and shared memory.
inline BackwardPlan plan_packed_backward(const NormBackward& a, const Limits& limits) {
    BackwardPlan plan{};
    const RowSplit split = plan.split = backward_split(a.C, a.dtype, limits);
    if (split.packs == 0) return plan;
    // Large blocks keep the partial sums few. A small batch gets smaller blocks, to reach every SM.
    const bool in_pairs =
        split.packs == 2 && (split.cluster > 1 ? split.threads <= 256 : split.threads <= 128 && !a.dresidual);
    const int resident = in_pairs ? 2 : 1, groups = std::max(1, resident * limits.sm_count / split.cluster);
    const int min_rows = min_block_rows(split, limits), warp_rows = std::max(1, limits.warp_size / split.threads);
    const int max_rows = split.cluster > 1 ? 1 : max_backward_threads(split.packs) / resident / split.threads;
    const int64_t wanted = round_up(ceil_div(a.layout.count(), groups), warp_rows);
    plan.block_rows = static_cast<int>(std::max<int64_t>(min_rows, std::min<int64_t>(wanted, max_rows)));
    plan.partials = static_cast<int>(std::min<int64_t>(groups, ceil_div(a.layout.count(), plan.block_rows)));
    // The rest is from norm_launch_sweep on an H100 and an H200.
    const int tensors = a.dresidual ? 3 : 2;
    const int64_t in_flight = limits.bytes_in_flight();
    // A large cluster waits for the thread that prefetches, which costs more than it gains where memory is fast.
    const bool prefetches = limits.max_cluster > 1 && (split.cluster <= 2 || !limits.has_fast_memory());
    plan.prefetch = plan_prefetch(a.C, a.dtype, tensors, prefetches ? in_flight : 0, 2 * in_flight);
    // One stage is being worked on, and the others hold what is in flight. Behind a prefetch that is nothing, unless
    // the call is short or the SMs can barely keep up. The driver keeps 1 KiB of shared memory for each block.
    const auto stage = static_cast<int64_t>(stage_bytes(a, split, plan.block_rows));
    const auto spare = static_cast<int64_t>((limits.shared_bytes + 1024) / resident - 1024 -
                                            reduction_bytes(split, plan.block_rows, limits));
    const bool is_short = a.layout.count() < 4 * int64_t{plan.prefetch.early};
    int64_t stages = limits.has_fast_memory() || split.cluster > 1 ? 2 : 1;
    if (plan.prefetch.ahead == 0 || is_short) stages = 1 + ceil_div(in_flight, stage * resident * limits.sm_count);
    plan.stages = static_cast<int>(std::min({stages, spare / stage, int64_t{kMaxStages}}));
    plan.packed = plan.stages > 0;
    return plan;
}

inline BackwardPlan plan_backward(const NormBackward& a, const Limits& limits) {
    const BackwardPlan plan = plan_packed_backward(a, limits);
    return plan.packed && is_aligned(a) ? plan : plan_general_backward(a, limits);
}

// The workspace holds the partial column sums, then for the general kernels two means per row.
inline int64_t partial_floats(const NormBackward& a, const BackwardPlan& plan) {
    return round_up(a.C * kColumnSums * plan.partials, kPackBytes / sizeof(float));
}

// Enough for either path, so that the answer holds for any pointers and strides.
inline size_t workspace_bytes(NormBackward a, const Limits& limits) {
    a.dresidual = nullptr;  // which never has fewer partial sums
    const int64_t general = partial_floats(a, plan_general_backward(a, limits)) + 2 * a.layout.count();
    return sizeof(float) * std::max(general, partial_floats(a, plan_packed_backward(a, limits)));
}

}  // namespace llmc::cuda::norm
