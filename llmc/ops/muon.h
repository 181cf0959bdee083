// Muon, the optimizer of the blocks' matrices. The rules of ops.h hold.
#pragma once

#include <utility>

#include "llmc/ops.h"

namespace llmc {

// A round of the Newton-Schulz iteration. With the short side as rows and R = X X^T, X becomes (a + b R + c R^2) X.
// That applies a polynomial to each singular value, and five rounds take those from 0.002 up to about 1.
struct NewtonSchulz {
    float a, b, c;

    static constexpr int kRounds = 5;
    static constexpr float kMinNorm = 1e-7f;
    // Keller Jordan's coefficients, the same in every round.
    static constexpr float kLinear = 3.4445f, kCubic = -4.7750f, kQuintic = 2.0315f;

    static NewtonSchulz of(MuonIteration iteration, int round) {
        // Polar Express (Amsel et al., 2025) has the best polynomial for each round. Taking it at x / 1.05 keeps it
        // stable where rounding has pushed a singular value past the range that it was made for.
        constexpr float kPolar[kRounds][3] = {{8.2872120f, -23.595887f, 17.300387f},
                                              {4.1070591f, -2.9478499f, 0.54484311f},
                                              {3.9486909f, -2.9089021f, 0.55181914f},
                                              {3.3184197f, -2.4884880f, 0.51004894f},
                                              {2.3006520f, -1.6689040f, 0.41880731f}};
        constexpr float kMargin = 1.05f, kSquared = kMargin * kMargin;
        const float* polar = kPolar[round];
        switch (iteration) {
            case MuonIteration::Jordan: break;
            case MuonIteration::PolarExpress:
                return {polar[0] / kMargin, polar[1] / (kMargin * kSquared),
                        polar[2] / (kMargin * kSquared * kSquared)};
        }
        return {kLinear, kCubic, kQuintic};
    }
};

// Gram Newton-Schulz (Dao lab, 2026). A round multiplies X by a + Z, where Z = b R + c R^2, and so R by that on both
// sides. Several rounds can therefore run on the small square matrices alone, gathering their factors in Q, and X is
// multiplied once. That takes four small GEMMs a round, so it pays only if X is far from square.
inline bool iterates_on_gram(const MatrixGroup& group, MuonIteration iteration) {
    return iteration == MuonIteration::PolarExpress && group.size() >= 2 * group.gram_size();
}
// How many squares of the short side `orthogonalise` needs.
inline int muon_squares(const MatrixGroup& group, MuonIteration iteration) {
    return iterates_on_gram(group, iteration) ? 4 : 2;
}

// The iteration, for either back end. It overwrites x, `next` (the same shape) and the squares, which are `stride`
// apart, and returns where the result is. `gemms` has:
//   gram(r, x)                               r = X X^T
//   multiply(out, a, b, alpha, addend, beta) out = alpha a b + beta addend, all squares
//   add_to_diagonal(q, value)
//   apply(next, q, value, x)                 next = (q + value I) X; it may change q
template <class T, class Gemms>
const T* orthogonalise(T* x, T* next, T* squares, int64_t stride, const MatrixGroup& group, MuonIteration iteration,
                       const Gemms& gemms) {
    // Rounding gives R small negative eigenvalues, which each round multiplies. So R is made anew after two.
    constexpr int kRestart = 2;
    const bool on_gram = iterates_on_gram(group, iteration);
    for (int round = 0; round < NewtonSchulz::kRounds; std::swap(x, next)) {
        const int end = !on_gram ? round + 1 : round < kRestart ? kRestart : NewtonSchulz::kRounds;
        T *r = squares, *q = r + stride, *z = on_gram ? q + stride : nullptr, *y = on_gram ? z + stride : nullptr;
        NewtonSchulz k = NewtonSchulz::of(iteration, round);
        gemms.gram(r, x);
        gemms.multiply(q, r, r, k.c, r, k.b);
        float diagonal = k.a;  // what Q still lacks
        for (const T* last_z = q; ++round < end; last_z = z) {
            gemms.multiply(y, r, last_z, 1.0f, r, k.a);
            gemms.multiply(r, last_z, y, 1.0f, y, k.a);
            if (diagonal != 0) gemms.add_to_diagonal(q, std::exchange(diagonal, 0.0f));
            k = NewtonSchulz::of(iteration, round);
            gemms.multiply(z, r, r, k.c, r, k.b);
            gemms.multiply(y, z, q, 1.0f, q, k.a);
            std::swap(q, y);
        }
        gemms.apply(next, q, diagonal, x);
    }
    return x;
}

// How many floatX muon_update needs as `spare`.
int64_t muon_spare(const std::vector<MatrixGroup>& groups, MuonIteration iteration = MuonIteration::Jordan);

// For each matrix, with g its gradient clipped by totals->grad_norm, and mu and lr the rule's Muon values:
//     m = mu m + (1 - mu) g
//     X = mu m + (1 - mu) g (Nesterov momentum), over its Frobenius norm, and then through the iteration
//     w -= lr * (sqrt(max(1, rows / cols)) X + decay * w)
// The iteration runs in floatX, except that Polar Express takes fp16 in place of bf16, for its three more bits.
// vectors.v is not touched. Rounding, and totals that are not finite, are as for adamw_update.
void muon_update(const OptimizerVectors& vectors, const std::vector<MatrixGroup>& groups, floatX* spare,
                 const UpdateState* state, const StepTotals* totals, MuonIteration iteration = MuonIteration::Jordan);

}  // namespace llmc
