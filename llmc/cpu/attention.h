// The attention kernels. Each call is one task: part of one sequence, on the calling thread.
#pragma once

#include "llmc/cpu/isa.h"
#include "llmc/ops/types.h"

namespace llmc::cpu {

inline constexpr int kQueryBlock = 64;

// One sequence's rows, shaped as in ops.h.
struct AttentionInputs {
    const float* qkv;
    Heads heads;
    AttentionMask mask;
    int T;
};

// clang-format off
LLMC_PER_ISA(
    // Query head h, for the block of queries that begins at `first`.
    void attend(float* out, float* lse, const AttentionInputs& inputs, int h, int first);
    // Key and value head `kv`, and all its query heads.
    void attend_backward(float* dqkv, const float* dout, const float* out, const float* lse,
                         const AttentionInputs& inputs, int kv);
    // One query (HS) at the last of `count` positions, whose keys and values are (count,HS).
    void attend_cached(float* out, const float* query, const float* keys, const float* values, int count, int HS,
                       float slope);
)
// clang-format on

}  // namespace llmc::cpu
