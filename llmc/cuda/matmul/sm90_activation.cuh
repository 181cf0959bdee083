// An ungated activation and its gradient as epilogues of the Hopper GEMM, which saves a pass over the MLP's (N,H)
// activations in each direction. F is an ActivationFunctor. In bf16 they give the bits of the separate passes.
// sm90_gated.cuh has the gated ones.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/matmul/sm90.cuh"

namespace llmc::cuda::sm90_gemm {

template <class F>
LLMC_DEVICE uint32_t packed_derivatives(float2 x) {
    return pack_fp16x2(F::derivative(x.x), F::derivative(x.y));
}

// Puts a piece of an activation's outputs into a stage, as bf16 or e4m3.
template <class F, class Act>
LLMC_DEVICE void put_outputs(WarpStage& stage, int piece, const float2 (&outputs)[4], float act_scale = 1.0f) {
    if constexpr (sizeof(Act) == 1) {
        // A row's 16 bytes make one packet, whose word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
        // store_outputs puts them in order.
        const float scale = stored_scale<F, Act>(act_scale);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            uint4* packet = packet_in(stage.rows, lane() / 4 + 8 * r, piece % kPanelPieces * 2);
            reinterpret_cast<uint32_t*>(packet)[lane() % 4] = pack_fp8x4<Act>(
                outputs[r].x * scale, outputs[r].y * scale, outputs[r + 2].x * scale, outputs[r + 2].y * scale);
        }
    } else {
        Piece words;
#pragma unroll
        for (int w = 0; w < 4; w++) words[w] = pack_bf16x2(outputs[w].x, outputs[w].y);
        stage.put(words, piece % kPanelPieces);
    }
}

// Stores that stage as a panel of a strip of `act`.
template <class Act>
LLMC_DEVICE void store_outputs(Act* act, WarpStage& stage, const Strip& strip, int panel) {
    if constexpr (sizeof(Act) == 1) {
        const int column = strip.tile_column + panel * kPanelColumns + lane() % 4 * 16;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = lane() / 4 + 8 * r;
            const uint4 mixed = *packet_in(stage.rows, row, lane() % 4 * 2);
            store_bits_if<false>(column < strip.N && strip.first_row + row < strip.M,
                                 act + int64_t{strip.first_row + row} * strip.N + column,
                                 uint4{__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.z, mixed.w, 0x5410),
                                       __byte_perm(mixed.x, mixed.y, 0x7632), __byte_perm(mixed.z, mixed.w, 0x7632)});
        }
    } else {
#pragma unroll
        for (int j = 0; j < 4; j++) store128_if(strip.has(panel, j), act + strip.index(panel, j), stage.packet(j));
    }
}

// Stores two results: `pre`, or the derivative in its place, through stage 0, and `act` through stage 1. Nothing reads
// `pre` before the backward pass, so its stores are streaming ones. An invertible activation needs no derivative.
template <class F, class Act, Saved kSaved>
struct ActivationForward : EpilogueBase {
    static_assert(!F::gated);
    static constexpr bool kStoresPre = kSaved == Saved::Input || !F::invertible;
    bf16* pre;
    Act* act;
    float act_scale = 1.0f;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        Piece& words = strip.at[piece];
        float2 outputs[4];
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 x = unpack_pair<bf16>(words[w]);
            outputs[w] = {F::value(x.x), F::value(x.y)};
            if constexpr (kSaved == Saved::Derivative && kStoresPre) words[w] = packed_derivatives<F>(x);
        }
        if (kStoresPre) me.stages[0].put(words, piece % kPanelPieces);
        put_outputs<F, Act>(me.stages[1], piece, outputs, act_scale);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        if (kStoresPre) me.store_panel<true>(pre, me.stages[0], panel);
        store_outputs(act, me.stages[1], me.held, panel);
    }
};

// The GEMM gives dact, and this stores dact * f'(pre). The epilogue's second input is what the forward pass saved:
// `pre`, or for an invertible activation in bf16, `act`.
template <class F, bool kFp8, Saved kSaved>
struct ActivationBackward : EpilogueBase {
    static_assert(!F::gated);
    static constexpr bool kBiased = false;
    bf16* pre;  // becomes its own gradient, unless that goes to `dpre8`
    const bf16* saved;
    e5m2* dpre8;
    float unscale;      // FP8: the GEMM's result comes with dpre8's scale, and this takes it out of the sums
    float* strip_sums;  // (ceil(M / kStripRows),N) column sums of the gradient; or null

    static LLMC_DEVICE float2 derivatives(uint32_t word) {
        if constexpr (F::invertible) {
            const float2 stored = unpack_pair<bf16>(word);
            return {derivative_at_stored<F, bf16>(stored.x), derivative_at_stored<F, bf16>(stored.y)};
        } else {
            return unpack_fp16x2(kSaved == Saved::Derivative ? word : packed_derivatives<F>(unpack_pair<bf16>(word)));
        }
    }

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        Piece &words = strip.at[piece], inputs;
        me.read_input(inputs, piece);
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 derivative = derivatives(inputs[w]), dact = unpack_pair<bf16>(words[w]);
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
        me.refill(saved, panel);
        const bool is_summed = strip_sums && strip.first_row < strip.M;
        float* const to = strip_sums + int64_t{strip.first_row / kStripRows} * strip.N;
        const int column = strip.tile_column + panel * kPanelColumns + WarpStage::summed_column();
        if (is_summed && column < strip.N) to[column] = kFp8 ? sums.x * unscale : sums.x;
        if (is_summed && column + 8 < strip.N) to[column + 8] = kFp8 ? sums.y * unscale : sums.y;
    }
};

// The same for an invertible activation in FP8, which reads one byte for each output and writes one. dact passes
// through stage 0, and meets `act` there as whole packets. Stage 1 double-buffers that, as two panels of 16x64 bytes.
template <class F>
struct BackwardFromFp8Output : EpilogueBase {
    static constexpr bool kBiased = false;
    const e4m3* act;
    e5m2* dpre8;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        me.stages[0].put(strip.at[piece], piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        uint4* const buffer = reinterpret_cast<uint4*>(me.stages + 1) + panel % 2 * 64;
        wait_for_copies<1>();
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const Packed128<bf16> dact = me.stages[0].packet(j);
            Span<8> gradient = unpack_e4m3x8(reinterpret_cast<const uint2*>(buffer)[32 * j + lane()]);
#pragma unroll
            for (int i = 0; i < 8; i++) gradient[i] = dact[i] * derivative_at_stored<F, e4m3>(gradient[i]);
            store_bits_if(me.held.has(panel, j), dpre8 + me.held.index(panel, j), pack_fp8x8<e5m2>(gradient, 1.0f));
        }
        __syncwarp();
        const Strip& strip = panel + 2 < kTilePanels ? me.held : me.next;
        const int column = strip.tile_column + (panel + 2) % kTilePanels * kPanelColumns + lane() % 4 * 16;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int row = strip.first_row + lane() / 4 + 8 * r;
            const bool inside = row < strip.M && column < strip.N;
            copy16_async(buffer + 32 * r + lane(), inside ? act + int64_t{row} * strip.N + column : act, inside);
        }
        commit_copies();
    }
};

inline size_t strip_sums_bytes(int64_t M, int64_t N) {
    return round_up(ceil_div(M, kStripRows) * N * sizeof(float), 256);
}
inline size_t activation_epilogue_workspace(int64_t M, int N) {
    return strip_sums_bytes(M, N) + column_sums_workspace(ceil_div(M, kStripRows), N);
}

// pre = (the GEMM's result) * f'(pre), or `dpre8` is if the GEMM is in FP8. Its column sums are added to dbias, which
// an invertible activation in FP8 must not have.
template <class F, Saved kSaved, class E>
void run_with_activation_backward(const Gemm& p, E* pre, const E* act, Fp8Out<e5m2> dpre8, float* dbias,
                                  void* workspace, cudaStream_t stream) {
    float* strip_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    Gemm scaled = p;
    scaled.alpha_beta.alpha *= dpre8.scale;
    if (!p.is_fp8()) {
        const ActivationBackward<F, false, kSaved> epilogue{{}, pre, F::invertible ? act : pre, nullptr, 1, strip_sums};
        run_gemm<OperandTypes<E, true>>(p, epilogue, stream);
    } else if constexpr (F::invertible) {
        const BackwardFromFp8Output<F> epilogue{{}, reinterpret_cast<const e4m3*>(act), dpre8.data};
        run_gemm<OperandTypes<e5m2>>(scaled, epilogue, stream);
    } else {
        const ActivationBackward<F, true, kSaved> epilogue{{}, pre, pre, dpre8.data, 1.0f / dpre8.scale, strip_sums};
        run_gemm<OperandTypes<e5m2>>(scaled, epilogue, stream);
    }
    void* band_sums = static_cast<char*>(workspace) + strip_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, strip_sums, ceil_div(p.M, kStripRows), static_cast<int>(p.N), band_sums, stream);
}

// The GEMM's `out` is `pre`. `act` is e4m3 if the GEMM is in FP8.
template <class F, Saved kSaved, class E>
void run_with_activation(const Gemm& p, E* act, cudaStream_t stream, float act_scale = 1.0f) {
    E* pre = static_cast<E*>(p.out);
    if (!p.is_fp8()) return run_gemm<OperandTypes<E>>(p, ActivationForward<F, E, kSaved>{{}, pre, act}, stream);
    run_gemm<OperandTypes<e4m3>>(
        p, ActivationForward<F, e4m3, kSaved>{{}, pre, reinterpret_cast<e4m3*>(act), act_scale}, stream);
}

}  // namespace llmc::cuda::sm90_gemm
