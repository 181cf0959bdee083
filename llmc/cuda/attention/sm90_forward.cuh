// Attention forward on Hopper, in the manner of FlashAttention-3. sm90_pipeline.cuh explains the warp-specialised
// frame.
//
// A consumer warpgroup holds 64 queries in shared memory. Tiles of 128 keys and of 128 values stream past, each in a
// slot of its own, in the order K0 V0 K1 V1 and so on, from the first that the mask shows to the diagonal.
// For tile j it computes
//
//   S   = Q Kj^T                   (64,128)  wgmma, with both operands in shared memory
//   Pj  = exp(S - row maximum)     (64,128)  the online softmax, in registers
//   out = out * rescale + Pj Vj    (64,HS)   wgmma, with Pj as bf16 in registers
//
// and at the end divides `out` by the rows' sums. A wgmma is asynchronous, and the loop is software-pipelined to use
// that: it issues Q Kj^T together with P(j-1) V(j-1), waits for the first alone, and takes the exponentials of tile j
// while the tensor cores work on the second.
#pragma once

#include "llmc/cuda/attention/sm90_pipeline.cuh"

namespace llmc::cuda::sm90_attention {

template <int HS, bool kBounded>
struct Forward {
    static constexpr int kKeys = 128;
    // Head size 128 doubles the accumulator `out`, which leaves registers for two consumers, not three. The streamed
    // ring is 9 x 16 KiB or 4 x 32 KiB. A second held slot lets the next item's queries land during this one.
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = 2, kStreamSlots = HS == 64 ? 9 : 4, kStatsSlots = 1;
    using Held = Panels<kChunk, HS>;     // queries
    using Streamed = Panels<kKeys, HS>;  // keys or values

    // One past the tile on a chunk's diagonal.
    static LLMC_DEVICE int end_tile(int chunk) { return chunk < 0 ? 0 : chunk * kChunk / kKeys + 1; }
    // The producer streams every tile that any of the item's chunks sees.
    static LLMC_DEVICE int first_streamed(const Job& job, const Item& item) {
        return first_tile_of<kBounded>(job, item, query_chunk<kGroups>(job, item, 0), kKeys);
    }
    static LLMC_DEVICE int end_streamed(const Job& job, const Item& item) {
        return end_tile(query_chunk<kGroups>(job, item, kGroups - 1));
    }

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& queries, Mbarrier& full) {
        queries.tma_load(job.qkv_map, item.head * HS, query_chunk<kGroups>(job, item, place) * kChunk, item.b, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<Forward>& producer) {
        const int kv = job.group.quotient(item.head);
        for (int i = 2 * first_streamed(job, item); i < 2 * end_streamed(job, item); i++) {
            producer.stream(sizeof(Streamed), [&](int slot, Mbarrier& full) {
                const int column = i % 2 == 0 ? job.key_column(kv) : job.value_column(kv);
                producer.shared.streamed[slot].tma_load(job.qkv_map, column, i / 2 * kKeys, item.b, full);
            });
        }
    }

    static LLMC_DEVICE void compute(const Job& job, const Item& item, Consumer<Forward>& me) {
        // This warpgroup needs the tiles [first, end), and skips the slots before and after them.
        const int chunk = query_chunk<kGroups>(job, item, me.place);
        const int first = first_tile_of<kBounded>(job, item, chunk, kKeys), end = end_tile(chunk);
        const int unused = 2 * (end_streamed(job, item) - end), first_query = chunk * kChunk + me.warp_row();
        me.skip(2 * (first - first_streamed(job, item)));
        if (end == 0) {
            me.release_held();
            return me.skip(unused);
        }
        const float slope = slope_per_scale(job, item.head), scale = job.scale_log2();
        const auto& streamed = me.shared.streamed;
        // A warp's 16 rows of each. pin_all emits no instruction: it keeps the compiler from moving a use of these
        // registers across a fence or a wait, where a wgmma may still be using them.
        Accumulator<HS> out;        // (16,HS) fp32
        Accumulator<kKeys> scores;  // (16,128) fp32: S, and then P
        Fragments<kKeys> weights;   // (16,128) bf16: P as a left operand
        OnlineSoftmax<2> softmax;
        const auto weigh = [&](int tile) {
            const int ahead = tile * kKeys - first_query;
            scores.pin_all();
            add_alibi<RowsAre::Queries>(scores, slope, ahead);
            apply_mask<RowsAre::Queries, kBounded>(scores, job.heads.mask(item.b), -INFINITY, tile == end - 1,
                                                   first_query, ahead);
            softmax.absorb(scores, scale);
        };

        // Prologue: the first tile's scores, with nothing to overlap them.
        int keys = me.wait_full();
        wgmma_fence();
        scores.start_dots(me.held(), streamed[keys]);
        wgmma_commit();
        wgmma_wait<0>();
        me.release(keys);
        weigh(first);
        weights.round(scores);

        // Main loop: this tile's keys, and the previous tile's values.
        for (int tile = first + 1; tile < end; tile++) {
            const int values = me.wait_full();
            keys = me.wait_full();
            out.pin_all();
            weights.pin_all();
            wgmma_fence();
            scores.start_dots(me.held(), streamed[keys]);
            wgmma_commit();
            out.start_adding(weights, streamed[values]);
            wgmma_commit();
            wgmma_wait<1>();  // S is done, and P V runs on behind the softmax
            me.release(keys);
            weigh(tile);
            scores.pin_all();
            wgmma_wait<0>();
            out.pin_all();
            me.release(values);
            // Only now may `out` move to the new maximum, and `weights` be overwritten.
            out.each([&](int r, int c) { out(r, c) *= softmax.rescale[r]; });
            weights.round(scores);
        }
        me.release_held();

        // Epilogue: the last tile's values. Meanwhile the rows' sums are finished, and lse is written.
        const int values = me.wait_full();
        out.pin_all();
        weights.pin_all();
        wgmma_fence();
        out.start_adding(weights, streamed[values]);
        wgmma_commit();
        float inverse[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float total = warp_reduce<4>(softmax.sum[r], Sum{});
            const int query = first_query + out.row(r);
            if (lane() % 4 == 0 && query < job.T) {
                job.lse[job.row_at(item.b, query, item.head)] = fmaf(softmax.row_max[r], job.scale, __logf(total));
            }
            inverse[r] = __fdividef(1.0f, total);
        }
        wgmma_wait<0>();
        out.pin_all();
        me.release(values);
        out.each([&](int r, int c) { out(r, c) *= inverse[r]; });
        const int64_t corner = job.out_at(item.b, first_query, item.head);
        store_rows(job.out + corner, job.heads.out_width(), job.T - first_query, out, me.stage());
        if (job.out8) store_rows(job.out8 + corner, job.heads.out_width(), job.T - first_query, out, me.stage());
        me.skip(unused);
    }
};

}  // namespace llmc::cuda::sm90_attention
