// A gated activation, such as SwiGLU, and its gradient as epilogues of the Hopper GEMM. They take no biases.
//
// In a row of `pre` (N,2H) a gate and its `up` are H columns apart, and an epilogue needs them in one thread. Neither
// the weights nor `pre` are rearranged for that. Going forward, TMA fetches a tile's weight rows from both halves in
// turn. Going back, a stage is filled from both halves of `pre`.
#pragma once

#include "llmc/cuda/matmul/sm90_activation.cuh"

namespace llmc::cuda::sm90_gemm {

// Turns a piece of gates and one of ups into the derivatives by each, as fp16. The forward GEMM has twice the steps for
// each of them to hide behind, so it is better done there.
template <class F>
LLMC_DEVICE void to_derivatives(Piece& gates, Piece& ups) {
#pragma unroll
    for (int w = 0; w < 4; w++) {
        const float2 gate = unpack_pair<bf16>(gates[w]), up = unpack_pair<bf16>(ups[w]);
        const float2 left = F::derivatives(gate.x, up.x), right = F::derivatives(gate.y, up.y);
        gates[w] = pack_fp16x2(left.x, right.x), ups[w] = pack_fp16x2(left.y, right.y);
    }
}

// A strip's four panels are 64 gates, their ups, the next 64 gates and theirs. All go to `pre` through stage 0, or
// their derivatives do. Each panel of gates also makes one of `act`, through stage 1.
template <class F, class Act>
struct GatedForward : EpilogueBase {
    static constexpr bool kBiased = false, kInterleavesHalves = true;
    static constexpr int kPiecesAhead = 2 * kPanelPieces;
    bf16* pre;  // null: no backward pass follows, and two thirds of the stores are spared
    Act* act;
    Saved saved;
    float act_scale = 1.0f;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        if (piece / kPanelPieces % 2 == 0) {
            Piece &gates = strip.at[piece], &ups = strip.at[piece + kPanelPieces];
            float2 outputs[4];
#pragma unroll
            for (int w = 0; w < 4; w++) {
                const float2 gate = unpack_pair<bf16>(gates[w]), up = unpack_pair<bf16>(ups[w]);
                outputs[w] = {F::value(gate.x) * up.x, F::value(gate.y) * up.y};
            }
            if (saved == Saved::Derivative) to_derivatives<F>(gates, ups);
            put_outputs<F, Act>(me.stages[1], piece, outputs, act_scale);
        }
        me.stages[0].put(strip.at[piece], piece % kPanelPieces);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        const Strip hidden{me.held.first_row, me.held.tile_column / 2, me.held.M, me.held.N / 2};  // of `act`
        bf16* const half = pre + panel % 2 * hidden.N + hidden.column(panel / 2);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            bf16* const to = half + int64_t{hidden.first_row + WarpStage::row(j)} * me.held.N;
            store128_if<true>(pre && hidden.has(panel / 2, j), to, me.stages[0].packet(j));
        }
        if (panel % 2 == 1) store_outputs(act, me.stages[1], hidden, panel / 2);
    }
};

// The GEMM gives dact (N,H), and `pre` becomes its own gradient, unless that goes to `dpre8`. A stage holds 32 gates
// and then their 32 ups, so a strip is eight such parts, which the two stages take in turn.
template <class F, bool kFp8>
struct GatedBackward : EpilogueBase {
    static constexpr bool kBiased = false;
    static constexpr int kPiecesPerFlush = 2, kParts = kPieces / kPiecesPerFlush, kPartColumns = 32;
    bf16* pre;
    e5m2* dpre8;
    Saved saved;

    // A lane's four packets of a part, which are 4 rows apart in `pre`.
    struct Packets {
        int64_t first;
        int stride, rows;  // it has packet j if 4j < rows

        LLMC_DEVICE Packets(const Strip& strip, int part) : stride(8 * strip.N) {
            const int row = strip.first_row + WarpStage::row(0);
            const int column = strip.tile_column + part * kPartColumns + lane() % 4 * 8;
            first = int64_t{2 * row + lane() / 4 % 2} * strip.N + column;
            rows = column < strip.N ? strip.M - row : 0;
        }
    };

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        WarpStage& stage = me.stage_of(piece / 2);
        if (piece % 2 == 0) {
            wait_for_copies<1>();
            __syncwarp();
        }
        Piece gates, ups;
        stage.get(gates, piece % 2);
        stage.get(ups, 2 + piece % 2);
        if (saved == Saved::Input) to_derivatives<F>(gates, ups);
#pragma unroll
        for (int w = 0; w < 4; w++) {
            const float2 dact = unpack_pair<bf16>(strip.at[piece][w]);
            const float2 by_gate = unpack_fp16x2(gates[w]), by_up = unpack_fp16x2(ups[w]);
            gates[w] = pack_bf16x2(dact.x * by_gate.x, dact.y * by_gate.y);
            ups[w] = pack_bf16x2(dact.x * by_up.x, dact.y * by_up.y);
        }
        stage.put(gates, piece % 2);
        stage.put(ups, 2 + piece % 2);
    }

    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int part) const {
        WarpStage& stage = me.stage_of(part);
        const Packets to(me.held, part), from(part + 2 < kParts ? me.held : me.next, (part + 2) % kParts);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if constexpr (kFp8) {
                store_bits_if(4 * j < to.rows, dpre8 + to.first + j * to.stride,
                              pack_fp8x8<e5m2>(stage.packet(j), 1.0f));
            } else {
                store128_if(4 * j < to.rows, pre + to.first + j * to.stride, stage.packet(j));
            }
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const bool inside = 4 * j < from.rows;
            copy16_async(stage.place_of(j), inside ? pre + from.first + j * from.stride : pre, inside);
        }
        commit_copies();
        // Two stages hold too little to cover the latency of memory, so the parts after those are called into L2.
        if (part % 2 != 0) return;
        const Strip& later = part + 4 < kParts ? me.held : me.next;
        const int row = later.first_row + lane() / 2, column = later.tile_column + (part + 4) % kParts * kPartColumns;
        if (row < later.M && column < later.N) prefetch_line(pre + (int64_t{2} * row + lane() % 2) * later.N + column);
    }
};

// The GEMM's `out` is `pre`, or null. `act` is e4m3 if the GEMM is in FP8.
template <class F, class E>
void run_with_gate(const Gemm& p, E* act, Saved saved, cudaStream_t stream, float act_scale = 1.0f) {
    E* pre = static_cast<E*>(p.out);
    if (p.is_fp8()) {
        const GatedForward<F, e4m3> epilogue{{}, pre, reinterpret_cast<e4m3*>(act), saved, act_scale};
        return run_gemm<OperandTypes<e4m3>>(p, epilogue, stream);
    }
    run_gemm<OperandTypes<E>>(p, GatedForward<F, E>{{}, pre, act, saved}, stream);
}

template <class F, class E>
void run_with_gate_backward(Gemm p, E* pre, Fp8Out<e5m2> dpre8, Saved saved, cudaStream_t stream) {
    if (!p.is_fp8())
        return run_gemm<OperandTypes<E, true>>(p, GatedBackward<F, false>{{}, pre, nullptr, saved}, stream);
    p.alpha_beta.alpha *= dpre8.scale;
    run_gemm<OperandTypes<e5m2>>(p, GatedBackward<F, true>{{}, pre, dpre8.data, saved}, stream);
}

}  // namespace llmc::cuda::sm90_gemm
