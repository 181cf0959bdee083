// Attention forward on Hopper: a warpgroup holds 64 queries, and tiles of 128 keys and 128 values stream past.
#pragma once

#include "llmc/cuda/attention/sm90_pipeline.cuh"

namespace llmc::cuda::sm90_attention {

// The running softmax of a lane's two rows.
struct OnlineSoftmax {
    float top[2] = {-INFINITY, -INFINITY}, sum[2] = {}, shrink[2];

    // Replaces dot products with weights. Earlier weights must then be multiplied by `shrink`.
    template <class Scores>
    LLMC_DEVICE void absorb(Scores& s, float scale) {
        float tops[2][2] = {{top[0], top[0]}, {top[1], top[1]}}, sums[2][2] = {}, shift[2];
        Scores::each([&](int r, int c) { tops[r][c % 2] = fmaxf(tops[r][c % 2], s(r, c)); });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float new_top = warp_reduce<Scores::kLanesPerRow>(fmaxf(tops[r][0], tops[r][1]), Max{});
            shrink[r] = exp2_approx((top[r] - new_top) * scale);
            shift[r] = -new_top * scale;
            top[r] = new_top;
        }
        Scores::each([&](int r, int c) { sums[r][c % 2] += s(r, c) = exp2_approx(fmaf(s(r, c), scale, shift[r])); });
#pragma unroll
        for (int r = 0; r < 2; r++) sum[r] = fmaf(sum[r], shrink[r], sums[r][0] + sums[r][1]);
    }
};

template <int HS>
struct Forward {
    static constexpr int kKeys = 128;
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = 2, kStreamSlots = HS == 64 ? 9 : 4, kStatsSlots = 1;
    using Held = Panels<kChunk, HS>;
    using Streamed = Panels<kKeys, HS>;

    static LLMC_DEVICE int key_tiles(int chunk) { return chunk < 0 ? 0 : chunk * kChunk / kKeys + 1; }
    static LLMC_DEVICE int streamed_tiles(const Job& job, const Item& item) {
        return key_tiles(query_chunk<kGroups>(job, item, kGroups - 1));
    }

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& queries, Mbarrier& full) {
        queries.tma_load(job.qkv_map, item.head * HS, query_chunk<kGroups>(job, item, place) * kChunk, item.b, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<Forward>& producer) {
        const int kv = job.group.quotient(item.head);
        for (int i = 0; i < 2 * streamed_tiles(job, item); i++) {
            producer.stream(sizeof(Streamed), [&](int slot, Mbarrier& full) {
                const int column = i % 2 == 0 ? job.key_column(kv) : job.value_column(kv);
                producer.shared.streamed[slot].tma_load(job.qkv_map, column, i / 2 * kKeys, item.b, full);
            });
        }
    }

    static LLMC_DEVICE void compute(const Job& job, const Item& item, Consumer<Forward>& me) {
        const int chunk = query_chunk<kGroups>(job, item, me.place), tiles = key_tiles(chunk);
        const int unused = 2 * (streamed_tiles(job, item) - tiles), first_query = chunk * kChunk + me.warp_row();
        if (tiles == 0) {
            me.release_held();
            return me.skip(unused);
        }
        const float slope = slope_per_scale(job, item.head), scale = job.scale_log2();
        const auto& streamed = me.shared.streamed;
        Accumulator<HS> out;
        Accumulator<kKeys> scores;
        Fragments<kKeys> weights;
        OnlineSoftmax softmax;
        const auto weigh = [&](int tile) {
            scores.pin_all();
            add_alibi<1>(scores, slope, tile * kKeys - first_query);
            if (tile == tiles - 1) mask_future<1>(scores, -INFINITY, tile * kKeys - first_query);
            softmax.absorb(scores, scale);
        };

        int keys = me.wait_full();
        wgmma_fence();
        scores.start_dots(me.held(), streamed[keys]);
        wgmma_commit();
        wgmma_wait<0>();
        me.release(keys);
        weigh(0);
        weights.round(scores);

        // The last tile's values go to the tensor cores together with this tile's scores.
        for (int tile = 1; tile < tiles; tile++) {
            const int values = me.wait_full();
            keys = me.wait_full();
            out.pin_all();
            weights.pin_all();
            wgmma_fence();
            scores.start_dots(me.held(), streamed[keys]);
            wgmma_commit();
            out.start_adding(weights, streamed[values]);
            wgmma_commit();
            wgmma_wait<1>();
            me.release(keys);
            weigh(tile);
            scores.pin_all();
            wgmma_wait<0>();
            out.pin_all();
            me.release(values);
            out.each([&](int r, int c) { out(r, c) *= softmax.shrink[r]; });
            weights.round(scores);
        }
        me.release_held();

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
                job.lse[job.row_at(item.b, query, item.head)] = fmaf(softmax.top[r], job.scale, __logf(total));
            }
            inverse[r] = __fdividef(1.0f, total);
        }
        wgmma_wait<0>();
        out.pin_all();
        me.release(values);
        out.each([&](int r, int c) { out(r, c) *= inverse[r]; });
        store_rows(job.out + job.out_at(item.b, first_query, item.head), job.heads.out_width(), job.T - first_query,
                   out, me.stage());
        me.skip(unused);
    }
};

}  // namespace llmc::cuda::sm90_attention
