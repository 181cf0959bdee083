// Launches the norm kernels for one element type. Only the types that a program names are compiled into it.
#pragma once

#include "llmc/cuda/layernorm/backward.cuh"
#include "llmc/cuda/layernorm/column_sums.cuh"
#include "llmc/cuda/layernorm/few_rows.cuh"
#include "llmc/cuda/layernorm/forward.cuh"
#include "llmc/cuda/layernorm/general.cuh"
#include "llmc/cuda/layernorm/plan.h"
#include "llmc/ops/norm_check.h"

namespace llmc::cuda::norm {

// Of the current device.
inline Limits current_limits() {
    const DeviceLimits& device = device_limits();
    return {
        kWarpSize,  device.sm_count, static_cast<size_t>(device.shared_per_block), device.arch >= 90 ? kMaxCluster : 1,
        0x7fffffff, device.bandwidth};
}

// Every norm kernel is launched with PDL, which GPUs before Hopper ignore.
inline Launch group_launch(const RowSplit& split, int block_rows, int64_t blocks, const Limits& limits,
                           cudaStream_t stream) {
    return {static_cast<unsigned>(blocks * split.cluster),
            dim3(split.threads, block_rows),
            reduction_bytes(split, block_rows, limits),
            stream,
            /*dependent=*/true,
            split.cluster};
}

// One group for each row, in as many launches as the grid's limit needs.
template <class Kernel, class Arguments, class... Extra>
void launch_over_rows(Kernel kernel, const ForwardPlan& plan, bool plain_form, const Limits& limits,
                      cudaStream_t stream, const Arguments& a, Extra... extra) {
    const RowSplit& split = plan.split;
    const int block_rows = plan.block_rows;
    RowGrid grid = {a.layout.count(), 0, 1.0f / static_cast<float>(a.C), split.cluster, is_aligned(a), plain_form,
                    plan.prefetch};
    while (grid.first_row < grid.rows) {
        const int64_t blocks =
            std::min(ceil_div(grid.rows - grid.first_row, block_rows), limits.max_grid / split.cluster);
        Launch how = group_launch(split, block_rows, blocks, limits, stream);
        how.shared_bytes = std::max(how.shared_bytes, plan.shared_padding);
        launch(kernel, how, a, grid, extra...);
        grid.first_row += blocks * block_rows;
    }
}

// Packs are a template argument, so that a thread's arrays have constant indices and stay in registers.
template <class T, class Out = T>
auto register_kernel_for(const RowSplit& split) {
    switch (split.packs) {
        case 1: return forward_kernel<T, 1, Out>;
        case 2: return forward_kernel<T, 2, Out>;
        case 3: return forward_kernel<T, 3, Out>;
        case 4: return forward_kernel<T, 4, Out>;
        default: return forward_kernel<T, 8, Out>;
    }
}

template <class T>
auto few_rows_kernel_for(const RowSplit& split) {
    switch (split.packs) {
        case 1: return few_rows_kernel<T, 1>;
        case 2: return few_rows_kernel<T, 2>;
        case 3: return few_rows_kernel<T, 3>;
        default: return few_rows_kernel<T, 4>;
    }
}

template <class T>
void launch_forward(const NormForward& a, const ForwardPlan& plan, const Limits& limits, cudaStream_t stream) {
    if (plan.kernel != ForwardKernel::FewRows) {
        const auto kernel =
            plan.kernel == ForwardKernel::General ? general_forward_kernel<T> : register_kernel_for<T>(plan.split);
        launch_over_rows(kernel, plan, is_plain_form(a), limits, stream, a);
        return;
    }
    // A block for each row. Threads beyond the split hold nothing.
    const auto threads = static_cast<unsigned>(std::max(plan.split.threads, kMinWarps * limits.warp_size));
    launch(few_rows_kernel_for<T>(plan.split), {static_cast<unsigned>(a.layout.count()), threads, 0, stream, true}, a,
           plan.split.threads, 1.0f / static_cast<float>(a.C));
}

template <class T, bool kFp8, int kPacks>
auto backward_form_for(const NormBackward& a) {
    const bool simple = !a.dinp_sum && a.layout.is_dense(a.C);
    if (simple && a.kind == NormKind::Rms && !a.dbias) return backward_kernel<T, kPacks, BackwardForm::Rms, kFp8>;
    constexpr BackwardForm kPlain = kFp8 ? BackwardForm::Any : BackwardForm::Plain;
    return simple && !a.dresidual ? backward_kernel<T, kPacks, kPlain, kFp8>
                                  : backward_kernel<T, kPacks, BackwardForm::Any, kFp8>;
}

template <class T, bool kFp8>
auto backward_kernel_for(const NormBackward& a, const BackwardPlan& plan) {
    switch (plan.split.packs) {
        case 1: return backward_kernel<T, 1, BackwardForm::Any, kFp8>;
        case 2: return backward_form_for<T, kFp8, 2>(a);
        default: return backward_form_for<T, kFp8, 3>(a);
    }
}

// These two return how many rows of partial sums they leave in the workspace.
template <class T, bool kFp8 = false>
int launch_packed_backward(const NormBackward& a, const BackwardPlan& plan, const Limits& limits, cudaStream_t stream,
                           Fp8Out<e5m2> dinp8 = {}) {
    const auto kernel = backward_kernel_for<T, kFp8>(a, plan);
    const int cluster = plan.split.cluster;
    Launch how = group_launch(plan.split, plan.block_rows, plan.partials, limits, stream);
    how.shared_bytes += plan.stages * stage_bytes(a, plan.split, plan.block_rows);
    // A persistent grid must be resident at once, and a cluster's SMs must share a GPC, so fewer may fit than planned.
    const int partials = cluster > 1 ? std::clamp(resident_clusters(kernel, how), 1, plan.partials) : plan.partials;
    how.grid = partials * cluster;
    // A group prefetches rows of its own. With another's, an H200 loses up to a third of its speed.
    const int step = partials * plan.block_rows;
    const Prefetch prefetch{plan.prefetch.early,
                            plan.prefetch.ahead > 0 ? std::max(1, plan.prefetch.ahead / step) * step : 0};
    const BackwardGrid grid = {
        a.layout.count(), 1.0f / static_cast<float>(a.C), cluster, plan.stages, static_cast<float*>(a.workspace), dinp8,
        prefetch,         a.layout.is_dense(a.C)};
    launch(kernel, how, a, grid);
    return partials;
}

template <class T>
int launch_general_backward(const NormBackward& a, const BackwardPlan& plan, const Limits& limits,
                            cudaStream_t stream) {
    auto* partials = static_cast<float*>(a.workspace);
    auto* row_means = reinterpret_cast<GradientMeans*>(partials + partial_floats(a, plan));
    launch_over_rows(gradient_means_kernel<T>, {plan.split, plan.block_rows, ForwardKernel::General}, false, limits,
                     stream, a, row_means);
    const dim3 grid(static_cast<unsigned>(ceil_div(a.C, kStripColumns)), plan.partials);
    launch(general_backward_kernel<T>, {grid, kStripColumns, 0, stream, true}, a, row_means, partials);
    return plan.partials;
}

// `partials` rows of the workspace become dweight, dbias and dinp_sum.
template <class T>
void launch_column_sums(const NormBackward& a, int partials, cudaStream_t stream) {
    const unsigned sums = a.dinp_sum ? 3 : a.dbias ? 2 : a.dweight ? 1 : 0;
    const dim3 grid(static_cast<unsigned>(ceil_div(a.C, kSumColumns)), sums), block(kSumColumns, kSumSlices);
    launch(column_sums_kernel<T>, {grid, block, 0, stream, true}, a, static_cast<const float*>(a.workspace), partials);
}

// With no rows, the column sums still run: they must write zeros, or leave an accumulated gradient as it is.
template <class T>
void launch_backward(const NormBackward& a, const BackwardPlan& plan, const Limits& limits, cudaStream_t stream) {
    const int partials = plan.partials == 0 ? 0
                         : plan.packed      ? launch_packed_backward<T>(a, plan, limits, stream)
                                            : launch_general_backward<T>(a, plan, limits, stream);
    launch_column_sums<T>(a, partials, stream);
}

// ---- Check, plan and launch. a.dtype must name T.

template <class T>
void forward(const NormForward& a, cudaStream_t stream, const Limits& limits = current_limits()) {
    llmc::check(a);
    launch_forward<T>(a, plan_forward(a, limits), limits, stream);
}

inline void check_with_workspace(const NormBackward& a) {
    llmc::check(a);
    if (a.layout.count() > 0 && !a.workspace) fail("norm: workspace is null; norm_backward_workspace gives its size");
    if (!are_aligned(a.workspace)) fail("norm: workspace is not aligned to %d bytes", kPackBytes);
}

template <class T>
void backward(const NormBackward& a, cudaStream_t stream, const Limits& limits = current_limits()) {
    check_with_workspace(a);
    launch_backward<T>(a, plan_backward(a, limits), limits, stream);
}

// ---- For FP8 training, with rows that the packed kernels take. The kernels are compiled for bf16 alone.

// a.out receives e4m3.
template <class T>
void forward_to_e4m3(const NormForward& a, [[maybe_unused]] cudaStream_t stream,
                     const Limits& limits = current_limits()) {
    llmc::check(a);
    ForwardPlan plan = plan_forward(a, limits);
    plan.block_rows = min_block_rows(plan.split, limits);  // the few-rows kernel has no FP8 form
    if (plan.kernel == ForwardKernel::General) fail("norm: FP8 results need aligned rows that fit in registers");
    if constexpr (dtype_of<T> == DType::BF16) {
        launch_over_rows(register_kernel_for<T, e4m3>(plan.split), plan, is_plain_form(a), limits, stream, a);
    } else {
        fail("norm: FP8 results need BF16 input, not %s", name_of(a.dtype));
    }
}

template <class T>
void backward_with_e5m2(const NormBackward& a, [[maybe_unused]] Fp8Out<e5m2> dinp8,
                        [[maybe_unused]] cudaStream_t stream, const Limits& limits = current_limits()) {
    check_with_workspace(a);
    const BackwardPlan plan = plan_backward(a, limits);
    if (!plan.packed) fail("norm: FP8 results need aligned rows that fit in registers");
    if constexpr (dtype_of<T> == DType::BF16) {
        launch_column_sums<T>(a, launch_packed_backward<T, true>(a, plan, limits, stream, dinp8), stream);
    } else {
        fail("norm: FP8 results need BF16 input, not %s", name_of(a.dtype));
    }
}

}  // namespace llmc::cuda::norm
