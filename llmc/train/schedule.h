// How the learning rates, Muon's momentum and a step's approximations move over a run. llm.c's schedules are in fp32,
// as it computes them.
#pragma once

#include <algorithm>
#include <cmath>

#include "llmc/gpt2.h"

namespace llmc {

enum class Decay { Cosine, Linear, Constant, Wsd, Trapezoid };

struct Schedule {
    Decay decay = Decay::Cosine;
    float peak = 3e-4f;
    int warmup_steps = 0;
    float final_fraction = 1.0f;  // of the peak, approached but not reached at the last step
    float decay_share = 0.5f;     // of the steps, over which a trapezoid falls

    // `step` counts from 0 and is below `total_steps`.
    float rate(int step, int total_steps) const {
        if (decay == Decay::Constant) return peak;
        if (step < warmup_steps) return peak * static_cast<float>(step + 1) / static_cast<float>(warmup_steps);
        const float floor = peak * final_fraction;
        const auto progress_from = [&](int start) {
            return static_cast<float>(step - start) / static_cast<float>(total_steps - start);
        };
        if (decay == Decay::Linear) return peak - progress_from(warmup_steps) * (peak - floor);
        if (decay == Decay::Trapezoid) {
            const auto falling = static_cast<int>(std::lround(double{decay_share} * total_steps));
            const int start = std::max(warmup_steps, total_steps - falling);
            return step < start ? peak : peak - progress_from(start) * (peak - floor);
        }
        if (decay == Decay::Cosine) {
            const float angle = static_cast<float>(M_PI * progress_from(warmup_steps));
            return floor + 0.5f * (1.0f + std::cos(angle)) * (peak - floor);
        }
        const int plateau_end = static_cast<int>(0.8f * static_cast<float>(total_steps));
        return step < plateau_end ? peak : floor + (1.0f - std::sqrt(progress_from(plateau_end))) * (peak - floor);
    }
};

// The momentum starts low, since the first gradients are soon out of date.
struct MuonSchedule {
    float peak = 0.01f;  // the rate; it follows AdamW's schedule
    float first_momentum = 0.85f, momentum = 0.95f;
    int ramp_steps = 300;

    float momentum_at(int step) const {
        if (step >= ramp_steps) return momentum;
        return first_momentum + (momentum - first_momentum) * static_cast<float>(step) / static_cast<float>(ramp_steps);
    }
};

// Early steps learn what is frequent and near, so they lose least by leaving the rest out. Both approximations widen
// as the run goes on, and its end has neither.
struct ApproximationSchedule {
    float vocabulary_share = 1;  // at the start; 1: the full softmax throughout
    int short_window = 0;        // at the start; 0: none

    Approximation at(int step, int total_steps) const {
        const double progress = static_cast<double>(step + 1) / total_steps;
        const int window = short_window > 0 ? short_window : kNoWindow;
        if (progress <= 0.57) return {vocabulary_share, window};
        if (progress <= 0.80) return {1.4f * vocabulary_share, 2 * std::min(window, kNoWindow / 2)};
        return {progress <= 0.92 ? 2.4f * vocabulary_share : 1, kNoWindow};
    }
};

}  // namespace llmc
