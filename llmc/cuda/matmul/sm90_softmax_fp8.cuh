// The head, its softmax and its gradients with all three GEMMs in FP8, and with any logit cap.
//
// As in sm90_softmax.cuh, the first GEMM's epilogue stores e = exp(logit - the target's logit), here in e5m2. That
// holds a token from 2^-16 to 57,344 times as likely as the target. A less likely one gets no gradient from that row,
// and a more likely one too little; the loss and the target's own gradient are exact either way.
//
// The target's term is the largest of a row's gradient, and two bits of precision are too few for it. So the epilogue
// leaves it out, and it is added apart. With R the sum of the rest, and S = 1 + R:
//
//   loss    = log S
//   dinp    = dloss / S * (e * head - R * head[target])
//   dweight = e^T * (dloss / S * inp), and then dweight[target] -= dloss * R / S * inp
//
// With a cap, each e and R are stored times the cap's derivative, but summed without it.
#pragma once

#include "llmc/cuda/matmul/sm90_activation.cuh"
#include "llmc/cuda/matmul/sm90_softmax.cuh"

namespace llmc::cuda::sm90_gemm {

struct Fp8Softmax {
    static constexpr float kInputScale = 512;  // of scaled_inp: a norm's outputs stay far below 57,344 / 512

    e5m2* weights;  // (N,Vp): e
    const bf16 *inp, *head;
    const e4m3* head8;
    const float* unscale;  // head8's
    const int* targets;
    float* losses;
    float dloss, cap;
    int N, C, V, Vp;

    float* shifts = nullptr;            // (N): the target's logit in units of log2; infinite where there is no target
    float* scales = nullptr;            // (N): dloss / S
    float* target_gradients = nullptr;  // (N): of the target's logit. Until that is known, the cap's derivative there
    float* tile_sums = nullptr;         // (N,tiles)
    int* target_rows = nullptr;         // (N): the targets, and 0 where there is none
    e4m3* inp8 = nullptr;               // (N,C)
    e5m2 *scaled_inp = nullptr, *scaled_inp_t = nullptr;  // (N,C): kInputScale / S * inp; and its transpose
    bf16* target_terms = nullptr;                         // (N,C): what each row adds to dweight[target]

    LLMC_HOST_DEVICE int tiles() const { return static_cast<int>(ceil_div(Vp, kTileColumns)); }

    // Places those in a workspace, which may be null, and returns their bytes.
    size_t lay_out(char* workspace) {
        size_t used = 0;
        const auto take = [&](auto*& array, int64_t width) {
            if (workspace) array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(workspace + used);
            used += round_up(sizeof *array * N * width, 256);
        };
        take(shifts, 1), take(scales, 1), take(target_gradients, 1), take(tile_sums, tiles()), take(target_rows, 1);
        take(inp8, C), take(scaled_inp, C), take(scaled_inp_t, C), take(target_terms, C);
        return used;
    }
};

// Rounds the input to e4m3, and takes the target's logit from the same operands as the GEMM's others. A warp has a row.
template <class Job>
__global__ void round_rows_kernel(Job job) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t n = global_thread() / 32;
    if (n >= job.N) return;
    const int target = job.targets[n], row = max(target, 0);
    float dot = 0.0f;
    for (int c = 8 * lane(); c < job.C; c += 8 * 32) {
        const uint2 rounded = pack_fp8x8<e4m3>(load128(job.inp + n * job.C + c), 1.0f);
        *reinterpret_cast<uint2*>(job.inp8 + n * job.C + c) = rounded;
        const Span<8> x = unpack_e4m3x8(rounded), w = load_span<8>(job.head8 + int64_t{row} * job.C + c);
#pragma unroll
        for (int i = 0; i < 8; i++) dot = fmaf(x[i], w[i], dot);
    }
    const float logit = warp_sum(dot) * *job.unscale, tanh = job.cap > 0 ? tanh_approx(logit / job.cap) : 0.0f;
    if (lane() != 0) return;
    job.shifts[n] = target < 0 ? INFINITY : (job.cap > 0 ? job.cap * tanh : logit) * kLog2E;
    job.target_gradients[n] = 1.0f - tanh * tanh;
    job.target_rows[n] = row;
}

template <class Job, bool kCapped>
struct Fp8Exponentials : EpilogueBase {
    static constexpr bool kBiased = false;
    struct State {
        float shifts[2], sums[2];  // of a lane's two rows
        int targets[2];            // as columns of the tile, less this lane's first
    };
    Job job;
    float inverse_cap;

    LLMC_DEVICE void begin(State& state, const Strip& strip) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = min(strip.first_row + lane() / 4 + 8 * r, job.N - 1);
            state.shifts[r] = job.shifts[row];
            state.targets[r] = job.target_rows[row] - strip.tile_column - lane() % 4 * 2;
            state.sums[r] = 0.0f;
        }
    }

    LLMC_DEVICE void piece(State& state, const EpilogueWarp& me, int piece, StripWords& strip) const {
        // Value i is in word i / 2, and so in row i / 2 % 2.
        const auto column = [&](int i) { return 16 * piece + i / 4 * 8 + i % 2; };
        float e[8];
        [[maybe_unused]] float slopes[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 pair = unpack_pair<bf16>(strip.at[piece][i / 2]);
            float logit = i % 2 == 0 ? pair.x : pair.y;
            if constexpr (kCapped) {
                logit = tanh_approx(logit * inverse_cap);
                slopes[i] = fmaf(-logit, logit, 1.0f);
            }
            e[i] = exp2_approx(fmaf(logit, kCapped ? job.cap * kLog2E : kLog2E, -state.shifts[i / 2 % 2]));
        }
        // Few pieces hold a target or padding, so the others skip the tests.
        const int real_columns = job.V - me.held.tile_column - lane() % 4 * 2;
        if (state.targets[0] >> 4 == piece || state.targets[1] >> 4 == piece || real_columns < 16 * piece + 16) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                e[i] = column(i) == state.targets[i / 2 % 2] || column(i) >= real_columns ? 0 : e[i];
        }
        float2 outputs[4];
#pragma unroll
        for (int w = 0; w < 4; w++) {
            state.sums[w % 2] += e[2 * w] + e[2 * w + 1];
            outputs[w] = {e[2 * w], e[2 * w + 1]};
            if constexpr (kCapped) outputs[w].x *= slopes[2 * w], outputs[w].y *= slopes[2 * w + 1];
        }
        put_outputs<UsualActivation, e5m2>(me.stages[0], piece, outputs);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        store_outputs(job.weights, me.stages[0], me.held, panel);
    }

    LLMC_DEVICE void end(State& state, const Strip& strip) const {
        store_row_sums(job.tile_sums, job.tiles(), state.sums, strip);
    }
};

// The losses, and the two operands of the weight gradient. A warp has a row.
template <class Job>
__global__ void finish_fp8_rows_kernel(Job job) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t n = global_thread() / 32;
    if (n >= job.N) return;
    float rest = 0.0f;
    for (int tile = lane(); tile < job.tiles(); tile += 32) rest += job.tile_sums[n * job.tiles() + tile];
    const float slope = job.target_gradients[n];
    rest = warp_sum(rest);
    rest = rest > 0x1p100f ? 0x1p100f : rest;  // a loss of 69, in place of an overflow
    const float share = 1.0f / (1.0f + rest), target_gradient = -job.dloss * (rest * share) * slope;
    if (lane() == 0)
        job.losses[n] = log1pf(rest), job.scales[n] = job.dloss * share, job.target_gradients[n] = target_gradient;
    for (int c = 8 * lane(); c < job.C; c += 8 * 32) {
        const Packed128<bf16> x = load128(job.inp + n * job.C + c);
        store_fp8x8(Fp8Out<e5m2>{job.scaled_inp, Fp8Softmax::kInputScale * share}, n * job.C + c, x);
        store128(job.target_terms + n * job.C + c,
                 Packed128<bf16>::from([&](int i) { return x[i] * target_gradient; }));
    }
}

// dinp (N,C) comes in as e * head.
template <class Job>
__global__ void finish_input_gradient_kernel(bf16* dinp, Job job) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t at = global_thread() * 8, n = at / job.C;
    if (n >= job.N) return;
    const Packed128<bf16> rest = load128(dinp + at), own = load128(job.head + at + (job.target_rows[n] - n) * job.C);
    const float scale = job.scales[n], target_gradient = job.target_gradients[n];
    store128(dinp + at, Packed128<bf16>::from([&](int i) { return fmaf(rest[i], scale, own[i] * target_gradient); }));
}

// Leaves the losses, and all that the gradients' GEMMs read.
template <class Job>
void fp8_softmax_forward(const Gemm& logits, const Job& job, cudaStream_t stream) {
    const Launch warp_per_row = with_pdl(thread_per_item(int64_t{job.N} * 32, stream));
    launch(round_rows_kernel<Job>, warp_per_row, job);
    if (job.cap > 0) {
        run_gemm<OperandTypes<e4m3>>(logits, Fp8Exponentials<Job, true>{{}, job, 1 / job.cap}, stream);
    } else {
        run_gemm<OperandTypes<e4m3>>(logits, Fp8Exponentials<Job, false>{{}, job, 0}, stream);
    }
    launch(finish_fp8_rows_kernel<Job>, warp_per_row, job);
}

}  // namespace llmc::cuda::sm90_gemm
