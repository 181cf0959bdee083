// An ungated activation and its gradient as epilogues of the Hopper GEMM, which saves a pass over the MLP's (N,H)
// activations in each direction. F is an ActivationFunctor. In bf16 they give the bits of the separate passes. A gated
// activation cannot be an epilogue, because a gate and its `up` are H columns apart, in different tiles.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/matmul/sm90.cuh"

namespace llmc::cuda::sm90_gemm {

template <class F>
LLMC_DEVICE uint32_t packed_derivatives(float2 x) {
    return pack_fp16x2(F::derivative(x.x), F::derivative(x.y));
}

// Stores two results: `pre`, or the derivative in its place, through stage 0, and `act` through stage 1. Nothing reads
// `pre` before the backward pass, so its stores are streaming ones. Act is bf16 or e4m3.
template <class F, class Act, Saved kSaved>
struct ActivationForward : EpilogueBase {
    static_assert(!F::gated);
    bf16* pre;
    Act* act;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, Piece& words) const {
        float2 activated[4];
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 x = unpack_pair<bf16>(words[w]);
            activated[w] = {F::value(x.x), F::value(x.y)};
            if (kSaved == Saved::Derivative) words[w] = packed_derivatives<F>(x);
        }
        me.stages[0].put(words, piece % kPanelPieces);
        if constexpr (sizeof(Act) == 1) {
            // A row's 16 bytes make one packet, whose word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
            // `flush` puts them in order.
#pragma unroll
            for (int r = 0; r < 2; r++) {
                uint4* packet = packet_in(me.stages[1].rows, lane() / 4 + 8 * r, piece % kPanelPieces * 2);
                reinterpret_cast<uint32_t*>(packet)[lane() % 4] =
                    pack_fp8x4<Act>(activated[r].x, activated[r].y, activated[r + 2].x, activated[r + 2].y);
            }
        } else {
#pragma unroll
            for (int w = 0; w < 4; w++) words[w] = pack_bf16x2(activated[w].x, activated[w].y);
            me.stages[1].put(words, piece % kPanelPieces);
        }
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        me.store_panel<true>(pre, me.stages[0], panel);
        if constexpr (sizeof(Act) == 1) {
            const Strip& strip = me.held;
            const int column = strip.tile_column + panel * kPanelColumns + lane() % 4 * 16;
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const int row = lane() / 4 + 8 * r;
                const uint4 mixed = *packet_in(me.stages[1].rows, row, lane() % 4 * 2);
                store_bits_if<false>(
                    column < strip.N && strip.first_row + row < strip.M,
                    act + int64_t{strip.first_row + row} * strip.N + column,
                    uint4{__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.z, mixed.w, 0x5410),
                          __byte_perm(mixed.x, mixed.y, 0x7632), __byte_perm(mixed.z, mixed.w, 0x7632)});
            }
        } else {
            me.store_panel(act, me.stages[1], panel);
        }
    }
};

// The GEMM gives dact, and this stores dact * f'(pre). `pre` is the epilogue's second input.
template <class F, bool kFp8, Saved kSaved>
struct ActivationBackward : EpilogueBase {
    static_assert(!F::gated);
    static constexpr bool kBiased = false;
    bf16* pre;  // becomes its own gradient, unless that goes to `dpre8`
    e5m2* dpre8;
    float unscale;      // FP8: the GEMM's result comes with dpre8's scale, and this takes it out of the sums
    float* strip_sums;  // (ceil(M / kStripRows),N) column sums of the gradient; or null

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, Piece& words) const {
        Piece inputs;
        me.read_input(inputs, piece);
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const uint32_t derivatives =
                kSaved == Saved::Derivative ? inputs[w] : packed_derivatives<F>(unpack_pair<bf16>(inputs[w]));
            const float2 derivative = unpack_fp16x2(derivatives), dact = unpack_pair<bf16>(words[w]);
            words[w] = pack_bf16x2(dact.x * derivative.x, dact.y * derivative.y);
        }
        me.stage_of(piece / kPanelPieces).put(words, piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        const Strip& strip = me.held;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const Packed128<bf16> gradient = me.stage_of(panel).packet(j);
            if constexpr (kFp8) {
                store_bits_if(strip.has(panel, j), dpre8 + strip.index(panel, j), pack_fp8x8<e5m2>(gradient, 1.0f));
            } else {
                store128_if(strip.has(panel, j), pre + strip.index(panel, j), gradient);
            }
        }
        // The bias gradient: each strip leaves its column sums, which bias_backward adds up in a fixed order.
        const float2 sums = me.stage_of(panel).column_sums();
        __syncwarp();
        me.refill(pre, panel);
        const bool is_summed = strip_sums && strip.first_row < strip.M;
        float* const to = strip_sums + int64_t{strip.first_row / kStripRows} * strip.N;
        const int column = strip.tile_column + panel * kPanelColumns + WarpStage::summed_column();
        if (is_summed && column < strip.N) to[column] = kFp8 ? sums.x * unscale : sums.x;
        if (is_summed && column + 8 < strip.N) to[column + 8] = kFp8 ? sums.y * unscale : sums.y;
    }
};

inline size_t strip_sums_bytes(int64_t M, int64_t N) {
    return round_up(ceil_div(M, kStripRows) * N * sizeof(float), 256);
}
inline size_t activation_epilogue_workspace(int64_t M, int N) {
    return strip_sums_bytes(M, N) + column_sums_workspace(ceil_div(M, kStripRows), N);
}

// pre = (the GEMM's result) * f'(pre), or `dpre8` is if the GEMM is in FP8. Its column sums are added to dbias.
template <class F, Saved kSaved, class E>
void run_with_activation_backward(const Gemm& p, E* pre, Fp8Out<e5m2> dpre8, float* dbias, void* workspace,
                                  cudaStream_t stream) {
    float* strip_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    if (p.is_fp8()) {
        Gemm scaled = p;
        scaled.alpha_beta.alpha *= dpre8.scale;
        const float unscale = 1.0f / dpre8.scale;
        run_gemm<OperandTypes<e5m2>>(
            scaled, ActivationBackward<F, true, kSaved>{{}, pre, dpre8.data, unscale, strip_sums}, stream);
    } else {
        run_gemm<OperandTypes<E, true>>(p, ActivationBackward<F, false, kSaved>{{}, pre, nullptr, 1.0f, strip_sums},
                                        stream);
    }
    void* band_sums = static_cast<char*>(workspace) + strip_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, strip_sums, ceil_div(p.M, kStripRows), static_cast<int>(p.N), band_sums, stream);
}

// The GEMM's `out` is `pre`. `act` is e4m3 if the GEMM is in FP8.
template <class F, Saved kSaved, class E>
void run_with_activation(const Gemm& p, E* act, cudaStream_t stream) {
    E* pre = static_cast<E*>(p.out);
    if (!p.is_fp8()) return run_gemm<OperandTypes<E>>(p, ActivationForward<F, E, kSaved>{{}, pre, act}, stream);
    run_gemm<OperandTypes<e4m3>>(p, ActivationForward<F, e4m3, kSaved>{{}, pre, reinterpret_cast<e4m3*>(act)}, stream);
}

}  // namespace llmc::cuda::sm90_gemm
