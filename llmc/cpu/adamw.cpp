// The gradient norm, clipping and AdamW. Weights are fp32, so nothing is rounded.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "llmc/cpu/elementwise.h"
#include "llmc/device.h"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

float cpu::l2_norm(const float* values, int64_t count) {
    thread_local std::vector<float> storage;
    std::vector<float>& partials = storage;  // the workers must see this thread's
    partials.resize(ceil_div(count, kTaskElements));
    parallel_chunks(count, kTaskElements, [&](int64_t begin, int64_t end) {
        partials[begin / kTaskElements] = LLMC_FOR_ISA(sum_of_squares)(values + begin, end - begin);
    });
    return static_cast<float>(std::sqrt(std::accumulate(partials.begin(), partials.end(), 0.0)));
}

void global_norm(float* norm, const float* grads, int64_t count) {
    profile::mark_pass<float>("gradient norm", count);
    *norm = l2_norm(grads, count);
}

void adamw_update(const OptimizerVectors& vectors, const std::vector<ParamGroup>& groups, const UpdateState* state,
                  const StepTotals* totals) {
    profile::mark_adamw(groups, vectors.master != nullptr);
    if (!std::isfinite(totals->loss) || !std::isfinite(totals->grad_norm)) return;
    const UpdateRule& rule = state->rule;
    const float clip = rule.clipping(totals->grad_norm);
    for (const ParamGroup& group : groups) {
        const float rate = rule.rate_of(group.rate);
        const AdamStep step{clip,
                            rule.beta1,
                            rule.beta2,
                            state->correction1,
                            state->correction2,
                            rule.eps,
                            rate,
                            group.decay ? rule.decay_at(rate) : 0};
        parallel_chunks(group.size, kTaskElements, [&](int64_t begin, int64_t end) {
            const int64_t at = group.offset + begin, held = at - vectors.first, count = end - begin;
            float* weights = vectors.master ? vectors.master + held : vectors.params + at;
            LLMC_FOR_ISA(adamw)(weights, vectors.m + held, vectors.v + held, vectors.grads + at, step, count);
            if (vectors.master) std::copy_n(weights, count, vectors.params + at);
        });
    }
}

void round_weights(floatX* params, const float* master, uint32_t, int64_t count, int64_t) {
    device::copy(params, master, count * sizeof(float));
}

}  // namespace llmc
