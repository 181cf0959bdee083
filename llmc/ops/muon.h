// Muon, the optimizer of the blocks' matrices. The rules of ops.h hold.
#pragma once

#include "llmc/ops.h"

namespace llmc {

// Newton-Schulz iteration: with the short side as rows and A = X X^T, X becomes (kLinear + kCubic A + kQuintic A^2) X.
// Five rounds of Keller Jordan's coefficients take singular values from 0.002 up to between about 0.7 and 1.2.
struct NewtonSchulz {
    static constexpr int kRounds = 5;
    static constexpr float kLinear = 3.4445f, kCubic = -4.7750f, kQuintic = 2.0315f;
    static constexpr float kMinNorm = 1e-7f;
};

// How many floatX muon_update needs as `spare`.
int64_t muon_spare(const std::vector<MatrixGroup>& groups);

// For each matrix, with g its gradient clipped by totals->grad_norm, and mu and lr the rule's Muon values:
//     m = mu m + (1 - mu) g
//     X = mu m + (1 - mu) g (Nesterov momentum), over its Frobenius norm, and then through the iteration in floatX
//     w -= lr * (sqrt(max(1, rows / cols)) X + decay * w)
// vectors.v is not touched. Rounding, and totals that are not finite, are as for adamw_update.
void muon_update(const OptimizerVectors& vectors, const std::vector<MatrixGroup>& groups, floatX* spare,
                 const UpdateState* state, const StepTotals* totals);

}  // namespace llmc
