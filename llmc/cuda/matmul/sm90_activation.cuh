// GELU and its gradient as epilogues of the Hopper matrix product. In bf16 they give the bits of the separate passes.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/matmul/sm90.cuh"

namespace llmc::cuda::sm90_gemm {

LLMC_DEVICE uint32_t packed_slopes(float2 x) { return pack_fp16x2(gelu_slope<bf16>(x.x), gelu_slope<bf16>(x.y)); }

// Act is bf16 or e4m3.
template <class Act, Saved kSaved>
struct GeluForward : Epilogue {
    bf16* pre;
    Act* act;

    LLMC_DEVICE void piece(State&, const Finisher& me, int piece, Piece& words) const {
        float2 activated[4];
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 x = unpack_pair<bf16>(words[w]);
            activated[w] = {gelu<bf16>(x.x), gelu<bf16>(x.y)};
            if (kSaved == Saved::Derivative) words[w] = packed_slopes(x);
        }
        me.stages[0].put(words, piece % kPanelPieces);
        if constexpr (sizeof(Act) == 1) {
            // A row's 16 bytes make one packet, whose word t has columns 2t, 2t + 1, 2t + 8 and 2t + 9.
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

    LLMC_DEVICE void flush(State&, const Finisher& me, int panel) const {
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

template <bool kFp8, Saved kSaved>
struct GeluBackward : Epilogue {
    static constexpr bool kBiased = false;
    bf16* pre;  // becomes its own gradient, unless that goes to `dpre8`
    e5m2* dpre8;
    float unscale;      // FP8: the product comes with dpre8's scale, and this takes it out of the sums
    float* strip_sums;  // (ceil(M / kStripRows),N) column sums of the gradient; or null

    LLMC_DEVICE void piece(State&, const Finisher& me, int piece, Piece& words) const {
        Piece inputs;
        me.read_input(inputs, piece);
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const uint32_t slopes =
                kSaved == Saved::Derivative ? inputs[w] : packed_slopes(unpack_pair<bf16>(inputs[w]));
            const float2 slope = unpack_fp16x2(slopes), dact = unpack_pair<bf16>(words[w]);
            words[w] = pack_bf16x2(dact.x * slope.x, dact.y * slope.y);
        }
        me.stage_of(piece / kPanelPieces).put(words, piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const Finisher& me, int panel) const {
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
inline size_t gelu_backward_workspace(int64_t M, int N) {
    return strip_sums_bytes(M, N) + column_sums_workspace(ceil_div(M, kStripRows), N);
}

// pre = (the product) * gelu'(pre), or `dpre8` does if the product is in FP8. Its column sums are added to dbias.
template <Saved kSaved, class E>
void gelu_backward(const Gemm& p, E* pre, Fp8Out<e5m2> dpre8, float* dbias, void* workspace, cudaStream_t stream) {
    float* strip_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    if (p.is_fp8()) {
        Gemm scaled = p;
        scaled.alpha_beta.alpha *= dpre8.scale;
        const float unscale = 1.0f / dpre8.scale;
        run_gemm<OperandTypes<e5m2>>(scaled, GeluBackward<true, kSaved>{{}, pre, dpre8.data, unscale, strip_sums},
                                     stream);
    } else {
        run_gemm<OperandTypes<E, true>>(p, GeluBackward<false, kSaved>{{}, pre, nullptr, 1.0f, strip_sums}, stream);
    }
    void* band_sums = static_cast<char*>(workspace) + strip_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, strip_sums, ceil_div(p.M, kStripRows), static_cast<int>(p.N), band_sums, stream);
}

// `act` is e4m3 if the product is in FP8.
template <Saved kSaved, class E>
void gelu_forward(const Gemm& p, E* act, cudaStream_t stream) {
    E* pre = static_cast<E*>(p.out);
    if (!p.is_fp8()) return run_gemm<OperandTypes<E>>(p, GeluForward<E, kSaved>{{}, pre, act}, stream);
    run_gemm<OperandTypes<e4m3>>(p, GeluForward<e4m3, kSaved>{{}, pre, reinterpret_cast<e4m3*>(act)}, stream);
}

}  // namespace llmc::cuda::sm90_gemm
