// QK-norm with its fixed gain, and RoPE, as an epilogue of the Hopper GEMM that makes Q, K and V.
//
// A strip of 256 columns holds whole heads, and the four lanes that share a row hold all of each. So a head's sum of
// squares takes two shuffles. Columns i and i + HS/2 are in the same lane, so RoPE takes none. Its cosines and sines
// are computed here, since a table of them would be twice the bytes of the result.
#pragma once

#include "llmc/cuda/matmul/sm90.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda::sm90_gemm {

template <int HS>
struct TransformHeads : EpilogueBase {
    static constexpr int kPiecesAhead = HS / 16;  // a head
    struct State {
        float positions[2], factors[2];  // of a lane's two rows
    };
    bf16* qkv;
    const float* frequencies;  // (HS/2)
    float* rstd;               // (N,qk_heads); null: no norm
    float eps;
    int qk_heads, T;

    LLMC_DEVICE void begin(State& state, const Strip& strip) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            state.positions[r] = static_cast<float>((strip.first_row + lane() / 4 + 8 * r) % T);
            state.factors[r] = 1.0f;
        }
    }

    LLMC_DEVICE void measure(State& state, const Strip& strip, int head, const Piece* pieces) const {
        float squares[2] = {};
#pragma unroll
        for (int i = 0; i < 4 * kPiecesAhead; i++) {
            const float2 x = unpack_pair<bf16>(pieces[i / 4][i % 4]);
            squares[i % 2] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[i % 2]));
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float own = rsqrtf(fmaf(warp_reduce<4>(squares[r], Sum{}), 1.0f / HS, eps));
            const int row = strip.first_row + lane() / 4 + 8 * r;
            if (lane() % 4 == 0 && row < strip.M) rstd[int64_t{row} * qk_heads + head] = own;
            state.factors[r] = own * kQkGain;
        }
    }

    // Columns 16k to 16k + 15 of a head's first half, with their partners.
    LLMC_DEVICE void rotate(const State& state, int k, Piece& first, Piece& second) const {
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 frequency =
                __ldg(reinterpret_cast<const float2*>(frequencies) + 8 * k + w / 2 * 4 + lane() % 4);
            const float position = state.positions[w % 2], factor = state.factors[w % 2];
            const float2 x = unpack_pair<bf16>(first[w]), y = unpack_pair<bf16>(second[w]);
            const float2 left = rotated({x.x * factor, y.x * factor}, rope_turn(position, frequency.x));
            const float2 right = rotated({x.y * factor, y.y * factor}, rope_turn(position, frequency.y));
            first[w] = pack_bf16x2(left.x, right.x), second[w] = pack_bf16x2(left.y, right.y);
        }
    }

    LLMC_DEVICE void piece(State& state, const EpilogueWarp& me, int piece, StripWords& strip) const {
        const int head = me.held.tile_column / HS + piece / kPiecesAhead, k = piece % kPiecesAhead;
        if (k < kPiecesAhead / 2 && head < qk_heads) {
            if (k == 0 && rstd) measure(state, me.held, head, strip.at + piece);
            rotate(state, k, strip.at[piece], strip.at[piece + kPiecesAhead / 2]);
        }
        me.stages[0].put(strip.at[piece], piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        me.store_panel(qkv, me.stages[0], panel);
    }
};

// The GEMM's `out` is qkv.
template <int HS, class E>
void run_with_qk_transform(const Gemm& p, const float* frequencies, float* rstd, float eps, int qk_heads, int T,
                           cudaStream_t stream) {
    const TransformHeads<HS> epilogue{{}, static_cast<E*>(p.out), frequencies, rstd, eps, qk_heads, T};
    p.is_fp8() ? run_gemm<OperandTypes<e4m3>>(p, epilogue, stream) : run_gemm<OperandTypes<E>>(p, epilogue, stream);
}

}  // namespace llmc::cuda::sm90_gemm
