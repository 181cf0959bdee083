// Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration. llmc/ops/muon.h has the formulas.
//
// One weight matrix is too small to fill a GPU, so those of the same shape are taken together, as a batch in `spare`:
//
//   1. muon_momentum_kernel updates the momentum, and writes the direction X with partial sums of its squares.
//   2. muon_normalise_kernel divides X by its Frobenius norm, which brings every singular value to 1 or below.
//   3. Five rounds of three strided-batched GEMMs move the singular values towards 1.
//   4. muon_apply_kernel takes the step, with weight decay, and rounds the working weights.
//
// The three kernels are memory-bound sweeps with 128-bit accesses. The norm passes from the first to the second as a
// partial sum for each block, which needs neither atomics nor a grid barrier.
#pragma once

#include <algorithm>

#include "llmc/adamw.cuh"
#include "llmc/cuda/common/gemm.h"
#include "llmc/ops/muon.h"

namespace llmc::cuda {

// Up to 64 matrices of one shape, by their offsets in the flat parameter vector. blockIdx.y is the matrix, and the
// blocks along x stride over it.
struct MuonBatch {
    static constexpr int kThreads = 256, kMaxMatrices = 64, kMaxBlocks = 256;
    static constexpr int64_t kMaxElements = 32 << 20;  // enough for each of GPT-2 124M's three shapes to be one batch

    int64_t offsets[kMaxMatrices];
    int64_t size;
    float stretch;

    static int64_t capacity(const MatrixGroup& group) {
        const auto count = static_cast<int64_t>(group.offsets.size());
        return std::min(count, std::clamp<int64_t>(kMaxElements / group.size(), 1, kMaxMatrices));
    }

    // Calls visit(index in the flat vector, index in the batch) for this thread's spans.
    template <int W, class Visit>
    LLMC_DEVICE void each(Visit visit) const {
        for (int64_t i = global_thread() * W; i < size; i += int64_t{gridDim.x} * kThreads * W) {
            visit(offsets[blockIdx.y] + i, blockIdx.y * size + i);
        }
    }
};
inline constexpr size_t kMuonWorkspace = MuonBatch::kMaxMatrices * MuonBatch::kMaxBlocks * sizeof(float);

// x = the Nesterov direction, and squares (matrix, block) = each block's share of its squared norm.
template <int W>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_momentum_kernel(floatX* x, float* squares, OptimizerVectors vectors, const __grid_constant__ MuonBatch batch,
                         const UpdateState* state, const StepTotals* totals) {
    if (!isfinite(totals->grad_norm) || !isfinite(totals->loss)) return;
    const float mu = state->rule.muon_momentum, share = (1.0f - mu) * state->rule.clipping(totals->grad_norm);
    float sum = 0.0f;
    batch.each<W>([&](int64_t at, int64_t in_batch) {
        float* momentum = vectors.m + (at - vectors.first);
        Span<W> m = load_span<W>(momentum), direction = load_span<W>(vectors.grads + at);
#pragma unroll
        for (int i = 0; i < W; i++) {
            m[i] = mu * m[i] + share * direction[i];
            direction[i] = mu * m[i] + share * direction[i];
            sum = fmaf(direction[i], direction[i], sum);
        }
        store_span(momentum, m);
        store_span(x + in_batch, direction);
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0) squares[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

// Every block adds up its matrix's partial sums for itself.
template <int W>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_normalise_kernel(floatX* x, const float* squares, const __grid_constant__ MuonBatch batch) {
    static_assert(MuonBatch::kMaxBlocks <= MuonBatch::kThreads);
    const float sum = block_sum(threadIdx.x < gridDim.x ? squares[blockIdx.y * gridDim.x + threadIdx.x] : 0.0f);
    const float scale = 1.0f / fmaxf(sqrtf(sum), NewtonSchulz::kMinNorm);
    batch.each<W>([&](int64_t, int64_t in_batch) {
        Span<W> values = load_span<W>(x + in_batch);
#pragma unroll
        for (int i = 0; i < W; i++) values[i] *= scale;
        store_span(x + in_batch, values);
    });
}

// w -= lr * (stretch * X + decay * w), on the master weights if there are any.
template <int W>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_apply_kernel(OptimizerVectors vectors, const floatX* x, const __grid_constant__ MuonBatch batch,
                      const UpdateState* state, const StepTotals* totals) {
    if (!isfinite(totals->grad_norm) || !isfinite(totals->loss)) return;
    const UpdateState step = *state;
    batch.each<W>([&](int64_t at, int64_t in_batch) {
        const int64_t held = at - vectors.first;
        const Span<W> direction = load_span<W>(x + in_batch);
        Span<W> weights = vectors.master ? load_span<W>(vectors.master + held) : load_span<W>(vectors.params + at);
        WeightSpan<W, floatX> rounded;
#pragma unroll
        for (int i = 0; i < W; i++) {
            weights[i] -= step.rule.muon_rate * (batch.stretch * direction[i] + step.rule.weight_decay * weights[i]);
            rounded.values[i] = round_stochastically<floatX>(weights[i], step.rounding_seed, at + i);
        }
        if (vectors.master) store_span(vectors.master + held, weights);
        *reinterpret_cast<WeightSpan<W, floatX>*>(vectors.params + at) = rounded;
    });
}

// Two batches of matrices and two of their Gram matrices, each starting on a multiple of 256 bytes.
struct MuonSpare {
    int64_t matrices, grams;

    explicit MuonSpare(const MatrixGroup& group)
        : matrices(round_up(MuonBatch::capacity(group) * group.size(), 128)),
          grams(round_up(MuonBatch::capacity(group) * group.gram_size(), 128)) {}
    int64_t size() const { return 2 * (matrices + grams); }
};

// The iteration on the `count` matrices at the start of `spare`. Returns where the results are. A round is A = X X^T,
// then P = kQuintic A A + kCubic A, then X = P X + kLinear X, with the additions done by each GEMM's alpha and beta. A
// tall matrix is multiplied from the right, which spares transposing it. A and P are symmetric.
template <class RunGemm>
const floatX* orthogonalise(floatX* spare, const MatrixGroup& group, int count, RunGemm run_gemm) {
    const MuonSpare sizes(group);
    const bool tall = group.rows > group.cols;
    const int64_t side = std::min(group.rows, group.cols);
    floatX *x = spare, *next = x + sizes.matrices, *gram = next + sizes.matrices, *polynomial = gram + sizes.grams;
    const auto batched_gemm = [&](floatX* out, Operand a, Operand b, int64_t M, int64_t N, int64_t K,
                                  AlphaBeta alpha_beta) {
        Gemm batched{out, dtype_of<floatX>, a, b, dtype_of<floatX>, M, N, K};
        batched.batch = count;
        batched.alpha_beta = alpha_beta;
        run_gemm(batched);
    };
    for (int round = 0; round < NewtonSchulz::kRounds; round++, std::swap(x, next)) {
        batched_gemm(gram, {x, tall}, {x, tall}, side, side, std::max(group.rows, group.cols), {});
        batched_gemm(polynomial, {gram, false}, {gram, false}, side, side, side,
                     {NewtonSchulz::kQuintic, gram, NewtonSchulz::kCubic});
        batched_gemm(next, {tall ? x : polynomial, false}, {tall ? polynomial : x, !tall}, group.rows, group.cols, side,
                     {1.0f, x, NewtonSchulz::kLinear});
    }
    return x;
}

template <class RunGemm>
void muon_update(const OptimizerVectors& vectors, const MatrixGroup& group, floatX* spare, const UpdateState* state,
                 const StepTotals* totals, void* workspace, RunGemm run_gemm, cudaStream_t stream) {
    auto* squares = static_cast<float*>(workspace);
    const auto blocks = static_cast<unsigned>(std::min<int64_t>(MuonBatch::kMaxBlocks, ceil_div(group.size(), 8192)));
    const auto total = static_cast<int64_t>(group.offsets.size());
    for (int64_t done = 0; done < total; done += MuonBatch::capacity(group)) {
        const auto count = static_cast<unsigned>(std::min(MuonBatch::capacity(group), total - done));
        MuonBatch batch{{}, group.size(), group.stretch()};
        int64_t edges = group.size() | vectors.first;
        for (unsigned i = 0; i < count; i++) edges |= batch.offsets[i] = group.offsets[done + i];
        const Launch sweep{{blocks, count}, MuonBatch::kThreads, 0, stream};
        const auto run = [&](auto W) {
            launch(muon_momentum_kernel<W()>, sweep, spare, squares, vectors, batch, state, totals);
            launch(muon_normalise_kernel<W()>, sweep, spare, squares, batch);
            const floatX* x = orthogonalise(spare, group, static_cast<int>(count), run_gemm);
            launch(muon_apply_kernel<W()>, sweep, vectors, x, batch, state, totals);
        };
        with_span_width<floatX>(run, edges, vectors.params, vectors.master, vectors.m, vectors.grads, spare);
    }
}

}  // namespace llmc::cuda
