// The attention kernels. Each call is one task: part of one sequence, on the calling thread.
#pragma once

#include "llmc/cpu/isa.h"
#include "llmc/ops/decode.h"

namespace llmc::cpu {

inline constexpr int kQueryBlock = 64;

// One sequence's rows, shaped as in ops.h.
struct AttentionInputs {
    const float* qkv;
    Heads heads;
    AttentionMask mask;
    int T;
};

// One query head of a sequence whose keys and values are in the cache, at positions `first` to end - 1.
struct CachedQueries {
    float* out;          // (HS) for the first, and heads.out_width() further on for each of the others
    const float* query;  // likewise, heads.qkv_width() apart
    const KvCache& cache;
    const Heads& heads;
    int slot, h, first, end;
};

// clang-format off
LLMC_PER_ISA(
    // Query head h, for the block of queries that begins at `first`.
    void attend(float* out, float* lse, const AttentionInputs& inputs, int h, int first);
    // Key and value head `kv`, and all its query heads.
    void attend_backward(float* dqkv, const float* dout, const float* out, const float* lse,
                         const AttentionInputs& inputs, int kv);
    // Queries that lie within one block. They get the bits that `attend` gives them.
    void attend_chunk(const CachedQueries& queries);
    // A single query. It gets the same bits with pages and without.
    void attend_cached(const CachedQueries& queries);
)
// clang-format on

}  // namespace llmc::cpu
