// What every attention kernel is given, and how blocks divide it.
#pragma once

#include "llmc/base/fastdiv.h"
#include "llmc/cuda_utils.cuh"
#include "llmc/ops/types.h"

namespace llmc::cuda {

// The layouts are those of ops.h. Scores are kept in units of log2, so that a probability is one exp2.
template <class E>
struct Attention {
    const E* qkv;  // (B,T,NH + 2 * NKV,HS)
    E* out;        // (B,T,NH,HS); the backward pass reads it
    float* lse;    // (B,NH,T); likewise
    Heads heads;
    int B, T;
    FastDiv group;  // query heads to a key head (GQA): a run-time value, divided by with a multiply and a shift
    float scale;    // 1 / sqrt(HS)

    const E* dout = nullptr;
    E* dqkv = nullptr;
    float* delta = nullptr;  // (B,NH,T): each query's dout . out
    e4m3* out8 = nullptr;    // a copy of `out`, which only Hopper's kernel writes

    Attention(const E* qkv_, E* out_, float* lse_, const Heads& heads_, int B_, int T_)
        : qkv(qkv_),
          out(out_),
          lse(lse_),
          heads(heads_),
          B(B_),
          T(T_),
          group(heads_.group()),
          scale(1.0f / std::sqrt(static_cast<float>(heads_.HS))) {}

    // Offsets of one head at position t: in qkv and dqkv, in out and dout, and in lse and delta.
    LLMC_DEVICE int64_t query_at(int b, int t, int h) const {
        return (int64_t{b} * T + t) * heads.qkv_width() + h * heads.HS;
    }
    LLMC_DEVICE int64_t key_at(int b, int t, int kv) const { return query_at(b, t, heads.NH + kv); }
    LLMC_DEVICE int64_t value_at(int b, int t, int kv) const { return query_at(b, t, heads.NH + heads.NKV + kv); }
    LLMC_DEVICE int64_t out_at(int b, int t, int h) const {
        return (int64_t{b} * T + t) * heads.out_width() + h * heads.HS;
    }
    LLMC_DEVICE int64_t row_at(int b, int t, int h) const { return (int64_t{b} * heads.NH + h) * T + t; }

    LLMC_DEVICE float scale_log2() const { return scale * kLog2E; }
    LLMC_DEVICE float alibi_log2(int h) const { return heads.alibi ? heads.alibi[h] * kLog2E : 0.0f; }
};

// Counting in tiles of `keys`, the first tile that any query from this one on can see.
template <class E>
LLMC_DEVICE int first_key_tile(const Attention<E>& job, int b, int query, int keys) {
    return job.heads.mask(b).first_key(query) / keys;
}

// A tensor-core kernel's work item: some positions of one query head or, for the keys' gradient, of one key head.
struct Item {
    int b, head, index;  // index 0 has the most work of its head; b < 0 is past the last item
};

// The order of the items. Under a causal mask their lengths differ widely, so the longest go first, and the SMs finish
// together. That is done within sections of 48 heads, whose streamed tiles then stay in L2: with 1,024 keys and values
// of size 64 they are 12 MiB. Within a section come all heads' items 0, then all their items 1, and so on. The heads
// that do not fill a section go first, so that the launch ends on a whole section of short items.
struct Schedule {
    static constexpr int kSection = 48;
    int heads, sequence_heads, per_head;  // of a sequence; B * heads; and the items of each

    LLMC_HOST_DEVICE int count() const { return sequence_heads * per_head; }
    LLMC_DEVICE Item item(int n) const {
        if (n >= count()) return {-1, 0, 0};
        const int spare = sequence_heads % kSection, past_spare = n - spare * per_head;
        const int first = past_spare < 0 ? 0 : spare + past_spare / (kSection * per_head) * kSection;  // its first head
        const int size = past_spare < 0 ? spare : kSection, within = n - first * per_head;
        const int sequence_head = first + within % size;
        return {sequence_head / heads, sequence_head % heads, within / size};
    }
};

// For the SIMT kernels: one block for each tile of positions of each head of each sequence. A head's tiles are
// neighbours, so that they share L2, and those with the most work go first: late tiles of queries, early tiles of keys.
struct HeadTile {
    int b, head, first;

    static unsigned count(int B, int heads, int T, int rows) {
        return static_cast<unsigned>(int64_t{B} * heads * ceil_div(T, rows));
    }

    static LLMC_DEVICE HeadTile of_keys(int heads, int T, int rows) {
        const unsigned tiles = (T + rows - 1) / rows, sequence_head = blockIdx.x / tiles;
        return {static_cast<int>(sequence_head / heads), static_cast<int>(sequence_head % heads),
                static_cast<int>(blockIdx.x % tiles * rows)};
    }

    static LLMC_DEVICE HeadTile of_queries(int heads, int T, int rows) {
        const HeadTile tile = of_keys(heads, T, rows);
        return {tile.b, tile.head, (T - 1) / rows * rows - tile.first};
    }
};

}  // namespace llmc::cuda
