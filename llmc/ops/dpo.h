// The ops that direct preference optimisation (DPO) adds to ops.h, under the same rules.
#pragma once

#include <cmath>

#include "llmc/base/floatx.h"

namespace llmc {

// The rows of two replies to one prompt: the chosen one's are [first, middle), and the rejected one's [middle, end).
struct PreferencePair {
    int first, middle, end;  // all equal in a pair that is only padding
};

// A pair's margin is how much more the model has come to prefer the chosen reply than the reference does:
//
//     margin = (log p(chosen) - log p_ref(chosen)) - (log p(rejected) - log p_ref(rejected))
//     loss = -log sigmoid(beta * margin)
//
// A reply's log p is minus the sum of its tokens' cross entropies. So the loss has the gradient of cross entropy, with
// one weight for each reply.
struct DpoLoss {
    float* pair_losses;                      // (count); 0 for padding
    float* weights;                          // (N) the derivative of a pair's loss by each of its rows' cross entropy
    const float *losses, *reference_losses;  // (N) cross entropies
    const PreferencePair* pairs;             // (count)
    int count;
    float beta;

    LLMC_HOST_DEVICE void compute_pair(int index) const {
        const PreferencePair pair = pairs[index];
        float margin = 0;
        for (int n = pair.first; n < pair.middle; n++) margin += reference_losses[n] - losses[n];
        for (int n = pair.middle; n < pair.end; n++) margin -= reference_losses[n] - losses[n];
        const float x = beta * margin, weight = beta / (1 + expf(x));
        pair_losses[index] = pair.end > pair.first ? log1pf(expf(-fabsf(x))) + (x < 0 ? -x : 0) : 0;
        for (int n = pair.first; n < pair.end; n++) weights[n] = n < pair.middle ? weight : -weight;
    }
};
void dpo_loss(const DpoLoss& job);

// In place: row n of values (N,C) is multiplied by weights[n].
void weigh_rows(floatX* values, const float* weights, int64_t N, int C);

}  // namespace llmc
