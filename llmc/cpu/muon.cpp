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

// The GEMMs of llmc/ops/muon.h's `orthogonalise`. A tall matrix is multiplied from the right, which spares transposing
// it.
struct Gemms {
    int64_t rows, cols, side = std::min(rows, cols);
    bool tall = rows > cols;

    void gram(float* r, const float* x) const {
        run_gemm({r, {x, tall}, {x, !tall}, side, side, std::max(rows, cols)});
    }
    void multiply(float* out, const float* a, const float* b, float alpha, const float* addend, float beta) const {
        const auto finish = [&](const Block& block) {
            for (int64_t row = block.row; row < block.row + block.rows; row++) {
                const int64_t at = row * side + block.col;
                LLMC_FOR_ISA(blend)(out + at, alpha, addend + at, beta, block.cols);
            }
        };
        run_gemm({out, {a, false}, {b, false}, side, side, side}, Epilogue(&finish));
    }
    void add_to_diagonal(float* q, float value) const {
        for (int64_t i = 0; i < side; i++) q[i * side + i] += value;
    }
    void apply(float* next, float* q, float value, const float* x) const {
        add_to_diagonal(q, value);
        run_gemm({next, {tall ? x : q, false}, {tall ? q : x, false}, rows, cols, side});
    }
};

template <class Body>
void for_each_element(int64_t count, Body body) {
    parallel_chunks(count, kTaskElements, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++) body(i);
    });
}

}  // namespace

int64_t muon_spare(const std::vector<MatrixGroup>& groups, MuonIteration iteration) {
    int64_t most = 0;
    for (const MatrixGroup& group : groups) {
        most = std::max(most, 2 * group.size() + muon_squares(group, iteration) * group.gram_size());
    }
    return most;
}

void muon_update(const OptimizerVectors& vectors, const std::vector<MatrixGroup>& groups, floatX* spare,
                 const UpdateState* state, const StepTotals* totals, MuonIteration iteration) {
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

            const float* x = orthogonalise(spare, spare + size, spare + 2 * size, group.gram_size(), group, iteration,
                                           Gemms{group.rows, group.cols});
            float* weights = vectors.master ? vectors.master + (offset - vectors.first) : params;
            for_each_element(size, [=](int64_t i) {
                params[i] = weights[i] -= rule.muon_rate * (stretch * x[i] + rule.weight_decay * weights[i]);
            });
        }
    }
}

}  // namespace llmc
