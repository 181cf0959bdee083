// The epilogues of the Hopper GEMM: what becomes of a finished tile. They run in pieces, between the next tile's steps.
//
//   tile    128x256, a block's
//   strip   16x256 of the tile, one warp's, which it holds in registers as bf16
//   panel   16x64 of the strip, which fills one WarpStage and leaves it as coalesced 128-bit stores
//   piece   16x16 of the panel, four registers a lane, which is what runs between two runs of steps
//
// An epilogue's `piece` computes on the registers and puts them in a stage, and its `flush` stores a whole stage. A
// warp has two stages of its own, so nothing here waits for another warp.
#pragma once

#include "llmc/cuda/sm90/tiles.cuh"

namespace llmc::cuda::sm90_gemm {

using namespace sm90;

inline constexpr int kTileRows = 128, kTileColumns = 256, kStripRows = 16;
inline constexpr int kTilePanels = kTileColumns / kPanelColumns, kPieces = kTileColumns / 16, kPanelPieces = 4;

// 16 columns of a strip. Word w of lane (g, t) has columns w / 2 * 8 + 2t and the next, of row g + w % 2 * 8.
using Piece = uint32_t[4];
using StripWords = Fragments<kTileColumns>;  // `at` is its pieces

// A warp's kStripRows rows of a tile of an (M,N) result. It may lie partly or wholly below the matrix.
struct Strip {
    int first_row, tile_column, M, N;

    // A lane's packets of a panel are those of WarpStage.
    LLMC_DEVICE int column(int panel) const { return tile_column + panel * kPanelColumns + WarpStage::column(); }
    LLMC_DEVICE bool has(int panel, int j) const { return column(panel) < N && first_row + WarpStage::row(j) < M; }
    LLMC_DEVICE int64_t index(int panel, int j) const {
        return int64_t{first_row + WarpStage::row(j)} * N + column(panel);
    }
};

// What an epilogue is told about its warp, and how it reads and writes the strip.
struct EpilogueWarp {
    WarpStage* stages;  // two
    Strip held, next;   // `next` is being multiplied

    template <bool kStreaming = false>
    LLMC_DEVICE void store_panel(bf16* out, WarpStage& stage, int panel) const {
#pragma unroll
        for (int j = 0; j < 4; j++)
            store128_if<kStreaming>(held.has(panel, j), out + held.index(panel, j), stage.packet(j));
    }

    // An epilogue with a second (M,N) input, such as a residual, double-buffers it by cp.async, two panels ahead. It
    // turns each panel of the input into its result in place, with the two stages taking turns.
    LLMC_DEVICE WarpStage& stage_of(int panel) const { return stages[panel % 2]; }
    // Reads a piece of that input. At a panel's first piece it waits for the copy, and leaves the next panel's in
    // flight.
    LLMC_DEVICE void read_input(Piece& words, int piece) const {
        if (piece % kPanelPieces == 0) {
            wait_for_copies<1>();
            __syncwarp();
        }
        stage_of(piece / kPanelPieces).get(words, piece % kPanelPieces);
    }
    // Starts loading the panel two ahead, which may be the next strip's, once this lane has read its packets of
    // `panel`. Outside the matrix the input is zeros.
    LLMC_DEVICE void refill(const bf16* input, int panel) const {
        const Strip& strip = panel + 2 < kTilePanels ? held : next;
        const int ahead = (panel + 2) % kTilePanels;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const bool inside = strip.has(ahead, j);
            copy16_async(stage_of(panel).place_of(j), inside ? input + strip.index(ahead, j) : input, inside);
        }
        commit_copies();
    }
};

// An epilogue's calls for one strip: `begin`; `piece` for each in order, and `flush` after each panel's last; `end`.
// The first strip lies below the matrix.
struct EpilogueBase {
    static constexpr bool kBiased = true;  // it may be given a GEMM with a bias
    // The panels of `b` come in turn from its first half and from its second, so that a gate and its `up` are
    // neighbours.
    static constexpr bool kInterleavesHalves = false;
    static constexpr int kPiecesAhead = 1;  // a run of this many is ready when its first is handed over
    static constexpr int kPiecesPerFlush = kPanelPieces;
    struct State {};

    template <class State>
    LLMC_DEVICE void begin(State&, const Strip&) const {}
    template <class State>
    LLMC_DEVICE void end(State&, const Strip&) const {}
};

// No epilogue: out = the GEMM's result.
struct Store : EpilogueBase {
    bf16* out;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        me.stages[0].put(strip.at[piece], piece % kPanelPieces);
    }
    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        me.store_panel(out, me.stages[0], panel);
    }
};

// Rounds the GEMM's result and then the sum, as a separate pass would.
struct AddResidual : EpilogueBase {
    bf16* out;
    const bf16* residual;

    LLMC_DEVICE void piece(State&, const EpilogueWarp& me, int piece, StripWords& strip) const {
        Piece &words = strip.at[piece], before;
        me.read_input(before, piece);
#pragma unroll
        for (int w = 0; w < 4; w++) words[w] = fma_bf16x2(words[w], kTwoOnes, before[w]);
        me.stage_of(piece / kPanelPieces).put(words, piece % kPanelPieces);
    }
    LLMC_DEVICE void flush(State&, const EpilogueWarp& me, int panel) const {
        me.store_panel(out, me.stage_of(panel), panel);
        me.refill(residual, panel);
    }
};

}  // namespace llmc::cuda::sm90_gemm
