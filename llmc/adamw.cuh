// Gradient clipping, AdamW and the rounding of the working weights, fused into one multi-tensor kernel.
//
// It is bound by memory: a parameter costs 30 bytes in bf16, for its gradient, both moments, its fp32 master weight and
// its working weight. So there is one sweep over all the parameter groups, in which a thread takes four parameters by
// 128-bit accesses. It needs no shared memory and no barrier. The learning rate and the gradient norm are read from
// device memory, so the host never waits for them, and a replayed CUDA graph sees each step's own.
#pragma once

#include "llmc/base/noise.h"
#include "llmc/cuda/common/spans.cuh"
#include "llmc/ops.h"

namespace llmc::cuda {

inline constexpr int kAdamThreads = 256;

// A block works within one group, which it finds in this table. That spares a launch for each group.
struct GroupTable {
    ParamGroup groups[kMaxParamGroups];
    unsigned first_block[kMaxParamGroups + 1];
};

// W working weights, which are only 8 bytes in bf16: the fp32 arrays set the width.
template <int W, class E>
struct alignas(W * sizeof(E)) WeightSpan {
    E values[W];
};

template <int W>
__global__ void __launch_bounds__(kAdamThreads)
    adamw_kernel(OptimizerVectors vectors, const __grid_constant__ GroupTable table, const UpdateState* state,
                 const StepTotals* totals) {
    int g = 0;
    while (blockIdx.x >= table.first_block[g + 1]) g++;
    const int64_t within = (int64_t{blockIdx.x - table.first_block[g]} * kAdamThreads + threadIdx.x) * W;
    if (within >= table.groups[g].size) return;
    // `held` indexes the optimizer's state, of which a rank may keep only its shard (ZeRO-1).
    const int64_t at = table.groups[g].offset + within, held = at - vectors.first;

    auto* working = reinterpret_cast<WeightSpan<W, floatX>*>(vectors.params + at);
    const Span<W> grads = load_span<W>(vectors.grads + at);
    Span<W> m = load_span<W>(vectors.m + held), v = load_span<W>(vectors.v + held), weights;
    if (vectors.master) {
        weights = load_span<W>(vectors.master + held);
    } else {
        const WeightSpan<W, floatX> stored = *working;
#pragma unroll
        for (int i = 0; i < W; i++) weights[i] = to_float(stored.values[i]);
    }

    const UpdateState step = *state;
    const UpdateRule& rule = step.rule;
    const float norm = totals->grad_norm;
    if (!isfinite(norm) || !isfinite(totals->loss)) return;  // one bad batch must not spoil the weights
    const float clipping = rule.clipping(norm);
    const float rate = rule.rate_of(table.groups[g].rate), decay = table.groups[g].decay ? rule.decay_at(rate) : 0.0f;
    const float unbias1 = 1.0f / step.correction1, unbias2 = 1.0f / step.correction2;
    WeightSpan<W, floatX> rounded;
#pragma unroll
    for (int i = 0; i < W; i++) {
        // m and v are running means of the gradient and of its square. They start at 0, which `unbias` corrects for.
        // Weight decay is applied to the weight and not through the gradient, which is the W of AdamW.
        const float grad = grads[i] * clipping;
        m[i] = rule.beta1 * m[i] + (1.0f - rule.beta1) * grad;
        v[i] = rule.beta2 * v[i] + (1.0f - rule.beta2) * grad * grad;
        weights[i] -= rate * (m[i] * unbias1 / (sqrtf(v[i] * unbias2) + rule.eps) + decay * weights[i]);
        // Stochastic rounding keeps, on average, a step that is smaller than bf16's last place.
        rounded.values[i] = round_stochastically<floatX>(weights[i], step.rounding_seed, at + i);
    }
    store_span(vectors.m + held, m);
    store_span(vectors.v + held, v);
    if (vectors.master) store_span(vectors.master + held, weights);
    *working = rounded;
}

template <int W>
void launch_adamw(const OptimizerVectors& vectors, const std::vector<ParamGroup>& groups, const UpdateState* state,
                  const StepTotals* totals, cudaStream_t stream) {
    if (groups.size() > kMaxParamGroups) fail("%zu parameter groups are more than %d", groups.size(), kMaxParamGroups);
    GroupTable table{};
    for (size_t g = 0; g < groups.size(); g++) {
        table.groups[g] = groups[g];
        table.first_block[g + 1] = table.first_block[g] + ceil_div(groups[g].size, kAdamThreads * W);
    }
    launch(adamw_kernel<W>, {table.first_block[groups.size()], kAdamThreads, 0, stream}, vectors, table, state, totals);
}

inline void adamw_update(const OptimizerVectors& vectors, const std::vector<ParamGroup>& groups,
                         const UpdateState* state, const StepTotals* totals, cudaStream_t stream) {
    int64_t edges = vectors.first;  // a multiple of 4 only if every offset and size is
    for (const ParamGroup& group : groups) edges |= group.offset | group.size;
    const auto run = [&](auto W) { launch_adamw<W()>(vectors, groups, state, totals, stream); };
    with_span_width<float>(run, edges, vectors.params, vectors.master, vectors.m, vectors.v, vectors.grads);
}

template <int W>
__global__ void scale_in_place_kernel(float* values, float factor, int64_t count) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    Span<W> x = load_span<W>(values + at);
#pragma unroll
    for (int i = 0; i < W; i++) x[i] *= factor;
    store_span(values + at, x);
}

inline void scale_in_place(float* values, float factor, int64_t count, cudaStream_t stream) {
    const auto run = [&](auto W) {
        launch(scale_in_place_kernel<W()>, thread_per_item(count / W(), stream), values, factor, count);
    };
    with_span_width<float>(run, count, values);
}

template <class E>
__global__ void round_weights_kernel(E* params, const float* master, uint32_t seed, int64_t count, int64_t first) {
    const int64_t i = global_thread();
    if (i < count) params[i] = round_stochastically<E>(master[i], seed, first + i);
}

template <class E>
__global__ void widen_weights_kernel(float* master, const E* params, int64_t count) {
    const int64_t i = global_thread();
    if (i < count) master[i] = to_float(params[i]);
}

}  // namespace llmc::cuda
