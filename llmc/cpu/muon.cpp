// Muon, one matrix at a time on all threads.
#include "llmc/ops/muon.h"

#include <algorithm>
#include <cmath>

#include "llmc/cpu/elementwise.h"
#include "llmc/cpu/gemm.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

namespace {

// The Newton-Schulz iteration of llmc/ops/muon.h. Returns where the result is. `spare` holds another (rows,cols), and
// two squares of the short side.
const float* orthogonalise(float* x, float* spare, int64_t rows, int64_t cols) {
    const bool tall = rows > cols;
    const int64_t side = std::min(rows, cols);
    float *next = spare, *gram = next + rows * cols, *polynomial = gram + side * side;
    for (int round = 0; round < NewtonSchulz::kRounds; round++, std::swap(x, next)) {
        run_gemm({gram, {x, tall}, {x, !tall}, side, side, std::max(rows, cols)});
        const auto finish_polynomial = [&](const Block& block) {
            for (int64_t row = block.row; row < block.row + block.rows; row++) {
                for (int64_t col = block.col; col < block.col + block.cols; col++) {
                    const int64_t at = row * side + col;
                    polynomial[at] = NewtonSchulz::kQuintic * polynomial[at] + NewtonSchulz::kCubic * gram[at] +
                                     (row == col ? NewtonSchulz::kLinear : 0);
                }
            }
        };
        run_gemm({polynomial, {gram, false}, {gram, false}, side, side, side}, Epilogue(&finish_polynomial));
        run_gemm({next, {tall ? x : polynomial, false}, {tall ? polynomial : x, false}, rows, cols, side});
    }
    return x;
}

template <class Body>
void for_each_element(int64_t count, Body body) {
    parallel_chunks(count, kTaskElements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++) body(i);
    });
}

}  // namespace

int64_t muon_spare(const std::vector<MatrixGroup>& groups) {
    int64_t most = 0;
    for (const MatrixGroup& group : groups) most = std::max(most, 2 * (group.size() + group.gram_size()));
    return most;
}

void muon_update(const OptimizerVectors& vectors, const std::vector<MatrixGroup>& groups, floatX* spare,
                 const UpdateState* state, const StepTotals* totals) {
    profile::mark({"Muon"});
    if (!std::isfinite(totals->loss) || !std::isfinite(totals->grad_norm)) return;
    const UpdateRule rule = state->rule;
    const float mu = rule.muon_momentum, share = (1 - mu) * rule.clipping(totals->grad_norm);
    for (const MatrixGroup& group : groups) {
        const int64_t size = group.size();
        const float stretch = group.stretch();
        for (const int64_t offset : group.offsets) {
            const float* grads = vectors.grads + offset;
            float *m = vectors.m + (offset - vectors.first), *params = vectors.params + offset;
            for_each_element(size, [=](int64_t i) {
                m[i] = mu * m[i] + share * grads[i];
                spare[i] = mu * m[i] + share * grads[i];
            });
            const float scale = 1 / std::max(l2_norm(spare, size), NewtonSchulz::kMinNorm);
            for_each_element(size, [=](int64_t i) { spare[i] *= scale; });

            const float* x = orthogonalise(spare, spare + size, group.rows, group.cols);
            float* weights = vectors.master ? vectors.master + (offset - vectors.first) : params;
            for_each_element(size, [=](int64_t i) {
                params[i] = weights[i] -= rule.muon_rate * (stretch * x[i] + rule.weight_decay * weights[i]);
            });
        }
    }
}

}  // namespace llmc
