// What packed.cpp needs of 4-bit weights. They have a scale for each group, so the microkernel cannot stream them.
#pragma once

#include "llmc/cpu/simd/tile.h"

namespace llmc::cpu::LLMC_ISA {

// Up to kDepth inputs of one panel.
struct Int4Piece {
    Rows<uint32_t> words;         // (depth / 8,kPanel)
    Rows<uint32_t> group_scales;  // (depth / kInt4Run,kPanel)
};

// The one that starts at input k, of K.
Int4Piece int4_piece(const Panels& panels, int64_t panel, int64_t k, int64_t K);
// `to` must be zero. `scales` (kPanel) are those of the whole piece.
void pack_int4(const Int4Piece& to, float* scales, Rows<const float> from, int depth);
// Each value times its group's scale, as (depth,kPanel) in the thread's scratch memory.
Rows<const float> widen_int4(const Int4Piece& piece, int depth);
// p.b is a piece's words. The inputs of a row of p.a must be adjacent.
void multiply_int4(const MicroGemm<uint32_t>& p, Rows<const uint32_t> group_scales);

}  // namespace llmc::cpu::LLMC_ISA
