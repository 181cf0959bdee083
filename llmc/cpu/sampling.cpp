// Draws the next token of each row by its SamplingRule.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>

#include "llmc/base/noise.h"
#include "llmc/cpu/elementwise.h"
#include "llmc/ops/decode.h"

namespace llmc {

using namespace cpu;

namespace {

// One row's logits, their unnormalised probabilities, and room for V more values.
struct Candidates {
    const float* logits;
    float *weights, *spare;
    int V;

    double mass_from(float lowest_logit) const {
        double mass = 0;
        for (int id = 0; id < V; id++) mass += logits[id] >= lowest_logit ? weights[id] : 0.0f;
        return mass;
    }

    float kth_logit(int k) const {
        std::partial_sort_copy(logits, logits + V, spare, spare + k, std::greater<>());
        return spare[k - 1];
    }

    // The lowest logit of the fewest candidates that hold `share` of the mass from `lowest_logit` up.
    float nucleus_logit(float lowest_logit, float share) const {
        const double mass = mass_from(lowest_logit);
        // Tokens lighter than this cannot together fill what is left out, so they need no sorting.
        const double too_light = (1 - share) * mass / V;
        int *ids = reinterpret_cast<int*>(spare), count = 0;
        for (int id = 0; id < V; id++) {
            if (logits[id] >= lowest_logit && weights[id] >= too_light) ids[count++] = id;
        }
        const auto less_likely = [&](int a, int b) { return logits[a] < logits[b]; };
        std::make_heap(ids, ids + count, less_likely);
        for (double held = 0; count > 0; std::pop_heap(ids, ids + count--, less_likely)) {
            lowest_logit = logits[ids[0]];
            held += weights[ids[0]];
            if (held >= share * mass) break;
        }
        return lowest_logit;
    }

    int pick(float lowest_logit, float coin) const {
        const double target = coin * mass_from(lowest_logit);
        double held = 0;
        for (int id = 0; id < V; id++) {
            held += logits[id] >= lowest_logit ? weights[id] : 0.0f;
            if (held > target) return id;
        }
        return V - 1;
    }
};

int draw(const float* logits, int V, SamplingRule& rule) {
    const float peak = LLMC_FOR_ISA(max_of)(logits, V);
    const auto likeliest = [&] { return static_cast<int>(std::find(logits, logits + V, peak) - logits) % V; };
    if (rule.temperature == 0) return likeliest();

    const float coin = random_coin(rule.rng);
    auto* scratch = static_cast<float*>(thread_scratch(2 * sizeof(float) * V));
    const Candidates candidates{logits, scratch, scratch + V, V};
    const float sharpness = std::min(1 / rule.temperature, FLT_MAX);
    if (!std::isfinite(LLMC_FOR_ISA(sum_of_exp)(candidates.weights, logits, peak, sharpness, V))) return likeliest();
    float lowest_logit = rule.top_k > 0 && rule.top_k < V ? candidates.kth_logit(rule.top_k) : -INFINITY;
    if (rule.top_p < 1) lowest_logit = candidates.nucleus_logit(lowest_logit, rule.top_p);
    return candidates.pick(lowest_logit, coin);
}

}  // namespace

void sample_next(const DecodeRows& rows, const float* logits, int V, int Vp) {
    parallel_for(rows.N, [&](int64_t n) {
        rows.tokens[n] = draw(logits + n * Vp, V, rows.rules[n]);
        rows.drawn[int64_t{rows.slots[n]} * rows.capacity + rows.positions[n]++] = rows.tokens[n];
    });
}

void gather_drawn(int* out, const DecodeRows& rows, int steps) {
    for (int i = 0; i < rows.N * steps; i++) out[i] = rows.drawn_lately(i, steps);
}

}  // namespace llmc
