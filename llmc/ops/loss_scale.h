// Dynamic loss scaling, with which an FP16 build trains. fp16 loses bits below 2^-14 and holds nothing below 2^-24,
// which is where most gradients of a mean over many tokens lie. So the backward pass starts from a larger loss, and the
// parameters' gradients, which are fp32, are scaled back before anything reads them. If the scale is too large, some
// gradient passes 65,504 and the gradient norm is not finite. The update then skips itself, and the scale is halved.
//
// The scale multiplies the sum of the targets' losses, not their mean, so that one value suits every size of step.
#pragma once

#include <algorithm>
#include <cmath>

#include "llmc/ops/types.h"

namespace llmc {

struct LossScaleRule {
    // A probability of 2^-22 then still has a normal gradient, and gradients may grow 256 times on their way back.
    float initial = 256;
    int window = 1000;  // the scale doubles after this many steps without an overflow
};

// It follows from the steps' totals alone, which are the same on every rank.
struct LossScale {
    // A logit's gradient is at most the scale, so twice kMost would always overflow. At kLeast, most are already lost.
    static constexpr float kLeast = 0x1p-8f, kMost = 0x1p15f;

    float value = 0;  // 0 in the builds that need none
    int steps_held = 0;

    // Whether a smaller scale may mend a step. It cannot mend the loss, which the forward pass alone makes.
    bool overflowed(const StepTotals& totals) const {
        return value > kLeast && std::isfinite(totals.loss) && !std::isfinite(totals.grad_norm);
    }

    LossScale after(const StepTotals& totals, const LossScaleRule& rule) const {
        if (overflowed(totals)) return {std::max(value / 2, kLeast), 0};
        if (value == 0 || !std::isfinite(totals.loss) || !std::isfinite(totals.grad_norm)) return *this;
        if (steps_held + 1 < rule.window) return {value, steps_held + 1};
        return {2 * value <= kMost ? 2 * value : value, 0};
    }
};

// grads[i] *= factor. Only a back end that has an FP16 build has it.
void unscale_gradients(float* grads, float factor, int64_t count);

}  // namespace llmc
