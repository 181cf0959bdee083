// The ops of LoRA and DPO for floatX, with their small kernels.
#include "llmc/base/noise.h"
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/common/spans.cuh"
#include "llmc/cuda/matmul/lora_gradient.cuh"
#include "llmc/ops/dpo.h"
#include "llmc/ops/lora.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

using cuda::global_thread;
using cuda::load_span;
using cuda::Span;
using cuda::store_span;

constexpr int kMergeRows = 8;

// A thread has kMergeRows rows of W columns, so that each value that it loads of a or b is used eight times. A warp's
// threads have neighbouring columns, and so all read the same values of b.
template <int W>
__global__ void __launch_bounds__(128)
    add_low_rank_kernel(floatX* out, const floatX* weight, const floatX* b, const floatX* a, int rows, int C, int rank,
                        float scale, uint32_t seed, int64_t first_index) {
    const int64_t across = C / W, first_row = global_thread() / across * kMergeRows;
    const int64_t column = global_thread() % across * W;
    if (first_row >= rows) return;
    const int own_rows = rows - first_row < kMergeRows ? static_cast<int>(rows - first_row) : kMergeRows;
    const floatX* const own_b = b + first_row * rank;
    Span<W> sums[kMergeRows] = {};
    for (int k = 0; k < rank; k++) {
        const Span<W> from_a = load_span<W>(a + int64_t{k} * C + column);
#pragma unroll
        for (int row = 0; row < kMergeRows; row++) {
            const float from_b = row < own_rows ? cuda::to_float(own_b[row * rank + k]) : 0.0f;
#pragma unroll
            for (int i = 0; i < W; i++) sums[row][i] += from_b * from_a[i];
        }
    }
    // All loads come before any store, which the compiler could not arrange itself, since `out` may be `weight`.
    const int64_t first = first_row * C + column;
#pragma unroll
    for (int row = 0; row < kMergeRows; row++) {
        const Span<W> old = load_span<W>(weight + first + (row < own_rows ? int64_t{row} * C : 0));
#pragma unroll
        for (int i = 0; i < W; i++) sums[row][i] = old[i] + scale * sums[row][i];
    }
#pragma unroll
    for (int row = 0; row < kMergeRows; row++) {
        const int64_t at = first + int64_t{row} * C;
#pragma unroll
        for (int i = 0; i < W; i++)
            sums[row][i] = cuda::to_float(round_stochastically<floatX>(sums[row][i], seed, first_index + at + i));
        if (row < own_rows) store_span(out + at, sums[row]);
    }
}

// Both of these have a thread for each element of the dense matrix.
__global__ void expand_b_kernel(floatX* dense, const floatX* adapter, LoraShape shape) {
    const int64_t i = global_thread(), R = shape.width();
    if (i >= shape.OC * R) return;
    const int64_t place = shape.place_of(static_cast<int>(i / R), static_cast<int>(i % R));
    dense[i] = cuda::from_float<floatX>(place < 0 ? 0.0f : shape.scale * cuda::to_float(adapter[place]));
}

__global__ void expand_b_backward_kernel(float* dadapter, const float* ddense, LoraShape shape, bool accumulate) {
    const int64_t i = global_thread(), R = shape.width();
    if (i >= shape.OC * R) return;
    const int64_t place = shape.place_of(static_cast<int>(i / R), static_cast<int>(i % R));
    if (place >= 0) dadapter[place] = shape.scale * ddense[i] + (accumulate ? dadapter[place] : 0.0f);
}

__global__ void dpo_loss_kernel(DpoLoss job) {
    if (global_thread() < job.count) job.compute_pair(static_cast<int>(global_thread()));
}

template <int W>
__global__ void weigh_rows_kernel(floatX* values, const float* weights, int64_t count, int C) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const float weight = weights[at / C];
    Span<W> span = load_span<W>(values + at);
#pragma unroll
    for (int i = 0; i < W; i++) span[i] *= weight;
    store_span(values + at, span);
}

// A template, so that a build compiles only the kernels for its own floatX.
template <class E>
bool lora_backward_on_tensor_cores([[maybe_unused]] const cuda::lora::Job<E>& job, [[maybe_unused]] const E* dout,
                                   [[maybe_unused]] const E* inp, [[maybe_unused]] const Fp8Layer& fp8) {
    if constexpr (sizeof(E) == 2) {
        const LoraShape& shape = job.shape;
        const auto run = [&](auto x, auto dy) {
            const cuda::lora::Launcher launcher(job, x, dy);
            profile::mark_pass<char>("LoRA's gradients", launcher.bytes_read());
            launcher.run(cuda::scratch(launcher.workspace_bytes()), cuda::stream());
            return true;
        };
        using cuda::lora::Operand;
        if constexpr (dtype_of<E> == DType::BF16) {
            if (fp8.dout.data) {
                return run(Operand<e4m3>{reinterpret_cast<const e4m3*>(inp), 1 / fp8.inp_scale},
                           Operand<e5m2>{fp8.dout.data, 1 / fp8.dout.scale});
            }
        }
        // A higher rank takes the kernel's three passes again and again, where the GEMMs take four in all.
        const bool suits = shape.rank <= cuda::lora::kRanks && (shape.C | shape.OC) % 8 == 0;
        if (suits && cuda::aligned16(dout, inp) && cuda::device_limits().arch >= 80)
            return run(Operand<E>{inp}, Operand<E>{dout});
    }
    return false;
}

}  // namespace

void add_low_rank(floatX* out, const floatX* weight, const floatX* b, const floatX* a, int rows, int C, int rank,
                  float scale, uint32_t seed, int64_t first) {
    profile::mark_pass("LoRA merge", int64_t{2} * rows * C);
    const auto run = [&](auto W) {
        const cuda::Launch how = cuda::thread_per_item(ceil_div(rows, kMergeRows) * (C / W()), cuda::stream(), 128);
        cuda::launch(add_low_rank_kernel<W()>, how, out, weight, b, a, rows, C, rank, scale, seed, first);
    };
    cuda::with_span_width<floatX>(run, C, out, weight, a);
}

void expand_lora_b(floatX* dense, const floatX* adapter, const LoraShape& shape) {
    const int64_t count = int64_t{shape.OC} * shape.width();
    profile::mark_pass("LoRA's B", 2 * count);
    cuda::launch(expand_b_kernel, cuda::thread_per_item(count, cuda::stream()), dense, adapter, shape);
}

void expand_lora_b_backward(float* dadapter, const float* ddense, const LoraShape& shape, bool accumulate) {
    const int64_t count = int64_t{shape.OC} * shape.width();
    profile::mark_pass<float>("LoRA's B backward", 2 * count);
    cuda::launch(expand_b_backward_kernel, cuda::thread_per_item(count, cuda::stream()), dadapter, ddense, shape,
                 accumulate);
}

bool fused_lora_backward(float* dadapter, const floatX* dout, const floatX* inp, const floatX* adapter,
                         const LoraShape& shape, int64_t N, bool accumulate, const Fp8Layer& fp8) {
    return lora_backward_on_tensor_cores<floatX>({dadapter, adapter, shape, N, accumulate}, dout, inp, fp8);
}

void dpo_loss(const DpoLoss& job) {
    profile::mark({"DPO loss"});
    cuda::launch(dpo_loss_kernel, cuda::thread_per_item(job.count, cuda::stream()), job);
}

void weigh_rows(floatX* values, const float* weights, int64_t N, int C) {
    profile::mark_pass("weigh rows", 2 * N * C);
    const auto run = [&](auto W) {
        cuda::launch(weigh_rows_kernel<W()>, cuda::thread_per_item(N * C / W(), cuda::stream()), values, weights, N * C,
                     C);
    };
    cuda::with_span_width<floatX>(run, C, values);
}

}  // namespace llmc
