// Muon: momentum, made nearly orthogonal by a Newton-Schulz iteration. llmc/ops/muon.h has the formulas.
//
// One weight matrix is too small to fill a GPU, so those of the same shape are taken together, as a batch in `spare`:
//
//   1. muon_momentum_kernel updates the momentum, and writes the direction X with partial sums of its squares.
//   2. muon_normalise_kernel divides X by its Frobenius norm, which brings every singular value to 1 or below.
//   3. Five rounds of strided-batched GEMMs move the singular values towards 1.
//   4. muon_apply_kernel takes the step, with weight decay, and rounds the working weights.
//
// The three kernels are memory-bound sweeps with 128-bit accesses. The norm passes from the first to the second as a
// partial sum for each block, which needs neither atomics nor a grid barrier.
#pragma once

#include <algorithm>
#include <type_traits>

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

// Until it is normalised, X is as small as a gradient, and would underflow in fp16.
using MuonDirection = std::conditional_t<sizeof(floatX) == 2, bf16, float>;

// x = the Nesterov direction, and squares (matrix, block) = each block's share of its squared norm.
template <int W>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_momentum_kernel(MuonDirection* x, float* squares, OptimizerVectors vectors,
                         const __grid_constant__ MuonBatch batch, const UpdateState* state, const StepTotals* totals) {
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

// Every block adds up its matrix's partial sums for itself. X becomes the iteration's type T in place.
template <int W, class T>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_normalise_kernel(MuonDirection* x, const float* squares, const __grid_constant__ MuonBatch batch) {
    static_assert(MuonBatch::kMaxBlocks <= MuonBatch::kThreads);
    const float sum = block_sum(threadIdx.x < gridDim.x ? squares[blockIdx.y * gridDim.x + threadIdx.x] : 0.0f);
    const float scale = 1.0f / fmaxf(sqrtf(sum), NewtonSchulz::kMinNorm);
    batch.each<W>([&](int64_t, int64_t in_batch) {
        Span<W> values = load_span<W>(x + in_batch);
#pragma unroll
        for (int i = 0; i < W; i++) values[i] *= scale;
        store_span(reinterpret_cast<T*>(x) + in_batch, values);
    });
}

// w -= lr * (stretch * X + decay * w), on the master weights if there are any.
template <int W, class T>
__global__ void __launch_bounds__(MuonBatch::kThreads)
    muon_apply_kernel(OptimizerVectors vectors, const T* x, const __grid_constant__ MuonBatch batch,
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

// Two batches of matrices and several of squares, each starting on a multiple of 256 bytes.
struct MuonSpare {
    int64_t matrices, grams, squares;

    MuonSpare(const MatrixGroup& group, MuonIteration iteration)
        : matrices(round_up(MuonBatch::capacity(group) * group.size(), 128)),
          grams(round_up(MuonBatch::capacity(group) * group.gram_size(), 128)),
          squares(muon_squares(group, iteration)) {}
    int64_t size() const { return 2 * matrices + squares * grams; }
};

// A thread for each row of a batch of squares.
template <class T>
__global__ void add_to_diagonal_kernel(T* squares, float value, int64_t side, int64_t rows) {
    const int64_t row = global_thread(), at = row * side + row % side;
    if (row < rows) squares[at] = from_float<T>(to_float(squares[at]) + value);
}

// The GEMMs of llmc/ops/muon.h's `orthogonalise`, on `count` matrices at once. Each GEMM's alpha and beta do the
// additions. A tall matrix is multiplied from the right, which spares transposing it; the squares are symmetric.
template <class T>
struct MuonGemms {
    int64_t rows, cols;
    int count;
    cudaStream_t stream;
    int64_t side = std::min(rows, cols);
    bool tall = rows > cols;

    void run(T* out, Operand a, Operand b, int64_t M, int64_t N, int64_t K, AlphaBeta alpha_beta) const {
        Gemm batched{out, dtype_of<T>, a, b, dtype_of<T>, M, N, K};
        batched.batch = count;
        batched.alpha_beta = alpha_beta;
        run_gemm(batched);
    }
    void gram(T* r, const T* x) const { run(r, {x, tall}, {x, tall}, side, side, std::max(rows, cols), {}); }
    void multiply(T* out, const T* a, const T* b, float alpha, const T* addend, float beta) const {
        run(out, {a, false}, {b, a != b}, side, side, side, {alpha, addend, beta});
    }
    void add_to_diagonal(T* q, float value) const {
        launch(add_to_diagonal_kernel<T>, thread_per_item(count * side, stream), q, value, side, count * side);
    }
    void apply(T* next, const T* q, float value, const T* x) const {
        const AlphaBeta identity = value == 0 ? AlphaBeta{} : AlphaBeta{1.0f, x, value};
        run(next, {tall ? x : q, false}, {tall ? q : x, !tall}, rows, cols, side, identity);
    }
};

// T is the iteration's type, which is as wide as floatX.
template <class T>
void muon_update(const OptimizerVectors& vectors, const MatrixGroup& group, MuonIteration iteration, floatX* spare,
                 const UpdateState* state, const StepTotals* totals, void* workspace, cudaStream_t stream) {
    const MuonSpare sizes(group, iteration);
    T* const first = reinterpret_cast<T*>(spare);
    auto* direction = reinterpret_cast<MuonDirection*>(spare);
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
            launch(muon_momentum_kernel<W()>, sweep, direction, squares, vectors, batch, state, totals);
            launch(muon_normalise_kernel<W(), T>, sweep, direction, squares, batch);
            const T* x =
                orthogonalise(first, first + sizes.matrices, first + 2 * sizes.matrices, sizes.grams, group, iteration,
                              MuonGemms<T>{group.rows, group.cols, static_cast<int>(count), stream});
            launch(muon_apply_kernel<W(), T>, sweep, vectors, x, batch, state, totals);
        };
        with_span_width<floatX>(run, edges, vectors.params, vectors.master, vectors.m, vectors.grads, spare);
    }
}

}  // namespace llmc::cuda
