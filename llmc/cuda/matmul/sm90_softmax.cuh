// Softmax and cross entropy fused into the head's GEMM, so that there is no pass over the (N,Vp) logits.
//
// Softmax usually subtracts a row's maximum, which is not known until the whole row is. Any shift gives the same
// softmax, so this takes the target's logit, which one dot product gives beforehand:
//
//   1. target_logits_kernel finds each row's shift.
//   2. The GEMM's epilogue stores e = exp(logit - shift) in place of the logits, and each tile's sums of it.
//   3. finish_rows_kernel adds those up to S. The loss is log S. It takes S off the target's entry of e,
//      and the row is then the gradient of the logits, times S / dloss.
//
// That factor is one number a row, so it is undone on tensors of (N,C), not (N,Vp): in a copy of the input before the
// weight gradient's GEMM, and in the result of the input gradient's. A row in which e overflows is done again.
#pragma once

#include "llmc/cuda/common/spans.cuh"
#include "llmc/cuda/matmul/sm90.cuh"

namespace llmc::cuda::sm90_gemm {

struct Softmax {
    bf16* weights;           // (N,Vp): e
    const bf16 *inp, *head;  // (N,C) and (Vp,C)
    const int* targets;
    float* losses;
    float dloss;
    int N, C, V, Vp;

    float* shifts = nullptr;     // (N): the target's logit in units of log2; infinite where there is no target
    float* tile_sums = nullptr;  // (N,tiles)
    float* scales = nullptr;     // (N): dloss / S
    bf16* scaled_inp = nullptr;  // (N,C)

    LLMC_HOST_DEVICE int tiles() const { return static_cast<int>(ceil_div(Vp, kTileColumns)); }

    size_t workspace_bytes() const { return round_up(int64_t{N} * (tiles() + 2) * 4, 256) + int64_t{N} * C * 2; }
    void use_workspace(void* workspace) {
        shifts = static_cast<float*>(workspace);
        scales = shifts + N;
        tile_sums = scales + N;
        scaled_inp = reinterpret_cast<bf16*>(static_cast<char*>(workspace) + workspace_bytes()) - int64_t{N} * C;
    }

    // By a whole warp, rounded as the GEMM rounds it.
    LLMC_DEVICE float logit(int64_t n, int64_t token) const {
        float dot = 0.0f;
        for (int c = 8 * lane(); c < C; c += 8 * 32) {
            const Packed128<bf16> x = load128(inp + n * C + c), y = load128(head + token * C + c);
#pragma unroll
            for (int i = 0; i < 8; i++) dot = fmaf(x[i], y[i], dot);
        }
        return to_float(from_float<bf16>(warp_sum(dot)));
    }
};

// Writes a strip's sums to its column of tile_sums (N,tiles). Of the four lanes that share two rows, the lower two add
// up the first and the upper two the second.
LLMC_DEVICE void store_row_sums(float* tile_sums, int tiles, const float (&sums)[2], const Strip& strip) {
    const bool upper = lane() & 2;
    const float own = upper ? sums[1] : sums[0], other = upper ? sums[0] : sums[1];
    const float sum = warp_reduce<2>(own + __shfl_xor_sync(kAllLanes, other, 2), Sum{});
    const int64_t row = strip.first_row + lane() / 4 + upper * 8;
    if (lane() % 2 == 0 && row < strip.M) tile_sums[row * tiles + strip.tile_column / kTileColumns] = sum;
}

// Step 2. The padding's logits become -infinity, and so add nothing.
struct Exponentials : EpilogueBase {
    static constexpr bool kBiased = false;
    struct State {
        float shifts[2], sums[2];  // of a lane's two rows
    };
    Softmax job;

    LLMC_DEVICE void begin(State& state, const Strip& strip) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            state.shifts[r] = job.shifts[min(strip.first_row + lane() / 4 + 8 * r, job.N - 1)];
            state.sums[r] = 0.0f;
        }
    }

    LLMC_DEVICE void piece(State& state, const EpilogueWarp& me, int piece, StripWords& strip) const {
        Piece& words = strip.at[piece];
        const int real_columns = job.V - me.held.tile_column - 16 * piece;
        if (real_columns < 16) {
#pragma unroll
            for (int w = 0; w < 4; w++) {
                constexpr uint32_t kMinusInfinities = 0xff80ff80;
                const int real = real_columns - w / 2 * 8 - lane() % 4 * 2;
                words[w] = __byte_perm(words[w], kMinusInfinities, real >= 2 ? 0x3210 : real == 1 ? 0x7610 : 0x7654);
            }
        }
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 logits = unpack_pair<bf16>(words[w]);
            const float left = exp2_approx(fmaf(logits.x, kLog2E, -state.shifts[w % 2])),
                        right = exp2_approx(fmaf(logits.y, kLog2E, -state.shifts[w % 2]));
            state.sums[w % 2] += left + right;
            words[w] = pack_bf16x2(left, right);
        }
        me.stages[0].put(words, piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        me.store_panel<true>(job.weights, me.stages[0], panel);
    }

    LLMC_DEVICE void end(State& state, const Strip& strip) const {
        store_row_sums(job.tile_sums, job.tiles(), state.sums, strip);
    }
};

// Step 1. It and step 3 give each row a warp. An infinite shift makes all of a row's e zero, and so its gradient.
template <class Job>
__global__ void target_logits_kernel(Job job) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t n = global_thread() / 32;
    if (n >= job.N) return;
    const int target = job.targets[n];
    const float shift = target < 0 ? INFINITY : job.logit(n, target) * kLog2E;
    if (lane() == 0) job.shifts[n] = shift;
}

// For a row whose sum is above 2^60, which is a loss above 41, so that e may have overflowed: the slow way, measured
// from the largest logit. Returns the new sum, and sets the loss.
LLMC_DEVICE float redo_row(const Softmax& job, int64_t n, float& loss) {
    bf16* row = job.weights + n * job.Vp;
    float row_max = -INFINITY, sum = 0.0f;
    for (int token = 0; token < job.V; token++) {
        const float logit = job.logit(n, token);
        row_max = fmaxf(row_max, logit);
        if (token % 32 == lane()) row[token] = from_float<bf16>(logit);
    }
    for (int token = lane(); token < job.V; token += 32) {
        const float e = exp2_approx((to_float(row[token]) - row_max) * kLog2E);
        row[token] = from_float<bf16>(e);
        sum += e;
    }
    sum = warp_sum(sum);
    __syncwarp();
    loss = (row_max - job.logit(n, job.targets[n])) + logf(sum);
    return sum;
}

// Step 3. It also makes `scaled_inp`.
template <class Job>
__global__ void finish_rows_kernel(Job job) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t n = global_thread() / 32;
    if (n >= job.N) return;
    const int target = job.targets[n];
    float sum = 0.0f, loss = 0.0f;
    for (int tile = lane(); tile < job.tiles(); tile += 32) sum += job.tile_sums[n * job.tiles() + tile];
    sum = warp_sum(sum);
    const bool redone = sum > 0x1p60f;
    if (redone) sum = redo_row(job, n, loss);
    const float scale = target < 0 ? 0.0f : job.dloss / sum;
    if (lane() == 0) {
        if (target >= 0) {
            bf16& own = job.weights[n * job.Vp + target];
            // The target's own e is 1 but for rounding, which dividing by it cancels.
            if (!redone) loss = logf(sum / to_float(own));
            own = from_float<bf16>(to_float(own) - sum);
        }
        job.losses[n] = loss;
        job.scales[n] = scale;
    }
    for (int c = 8 * lane(); c < job.C; c += 8 * 32) {
        const Packed128<bf16> x = load128(job.inp + n * job.C + c);
        store128(job.scaled_inp + n * job.C + c, Packed128<bf16>::from([&](int i) { return x[i] * scale; }));
    }
}

// rows (N,C) *= scales (N), for the input gradient.
template <class E>
__global__ void scale_rows_kernel(E* rows, const float* scales, int N, int C) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t at = global_thread() * 8, n = at / C;
    if (n >= N) return;
    const Packed128<E> x = load128(rows + at);
    store128(rows + at, Packed128<E>::from([&](int i) { return x[i] * scales[n]; }));
}

// Leaves the losses, and `weights`, `scales` and `scaled_inp` for the gradients' GEMMs.
template <class Job>
void softmax_forward(const Gemm& logits, const Job& job, cudaStream_t stream) {
    const Launch warp_per_row = with_pdl(thread_per_item(int64_t{job.N} * 32, stream));
    launch(target_logits_kernel<Job>, warp_per_row, job);
    run_gemm<OperandTypes<bf16>>(logits, Exponentials{{}, job}, stream);
    launch(finish_rows_kernel<Job>, warp_per_row, job);
}

template <class E>
void scale_rows(E* rows, const Softmax& job, cudaStream_t stream) {
    launch(scale_rows_kernel<E>, with_pdl(thread_per_item(int64_t{job.N} * job.C / 8, stream)), rows, job.scales, job.N,
           job.C);
}

}  // namespace llmc::cuda::sm90_gemm
