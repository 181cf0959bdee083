// Attention backward on Hopper. One kernel holds queries and one holds keys. That is seven products where five would
// do, but every gradient is summed in one thread's registers: the same bits each time, with nothing to clear or
// convert.
#pragma once

#include "llmc/cuda/attention/sm90_pipeline.cuh"

namespace llmc::cuda::sm90_attention {

template <int HS>
struct KeysAndValues {
    Panels<kChunk, HS> keys, values;

    LLMC_DEVICE void tma_load(const Job& job, int b, int kv, int chunk, Mbarrier& full) {
        keys.tma_load(job.qkv_map, job.key_column(kv), chunk * kChunk, b, full);
        values.tma_load(job.qkv_map, job.value_column(kv), chunk * kChunk, b, full);
    }
};

template <int HS>
struct QueriesAndGradient {
    Panels<kChunk, HS> queries, dout;

    LLMC_DEVICE void tma_load(const Job& job, int b, int h, int chunk, Mbarrier& full) {
        queries.tma_load(job.qkv_map, h * HS, chunk * kChunk, b, full);
        dout.tma_load(job.dout_map, h * HS, chunk * kChunk, b, full);
    }
};

// dq, and each query's statistics for the key kernel.
template <int HS>
struct QueryBackward {
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = 1, kStreamSlots = HS == 64 ? 8 : 3, kStatsSlots = 1;
    struct Held : QueriesAndGradient<HS> {
        Panels<kChunk, HS> out;
    };
    using Streamed = KeysAndValues<HS>;
    using Scores = Accumulator<kChunk>;

    static LLMC_DEVICE int streamed_chunks(const Job& job, const Item& item) {
        return query_chunk<kGroups>(job, item, kGroups);
    }

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& held, Mbarrier& full) {
        const int chunk = query_chunk<kGroups>(job, item, place);
        held.tma_load(job, item.b, item.head, chunk, full);
        held.out.tma_load(job.out_map, item.head * HS, chunk * kChunk, item.b, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<QueryBackward>& producer) {
        const int kv = job.group.quotient(item.head);
        for (int chunk = 0; chunk < streamed_chunks(job, item); chunk++) {
            producer.stream(sizeof(Streamed), [&](int slot, Mbarrier& full) {
                producer.shared.streamed[slot].tma_load(job, item.b, kv, chunk, full);
            });
        }
    }

    static LLMC_DEVICE void row_dots(float (&dots)[2], const Fragments<HS>& a, const Fragments<HS>& b) {
        dots[0] = dots[1] = 0.0f;
#pragma unroll
        for (int i = 0; i < HS / 4; i++) {
            const float2 x = unpack_pair<bf16>(a.at[i / 4][i % 4]), y = unpack_pair<bf16>(b.at[i / 4][i % 4]);
            dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
        }
        for (float& dot : dots) dot = warp_reduce<Scores::kLanesPerRow>(dot, Sum{});
    }

    static LLMC_DEVICE void compute(const Job& job, const Item& item, Consumer<QueryBackward>& me) {
        const int chunk = query_chunk<kGroups>(job, item, me.place), first_query = chunk * kChunk + me.warp_row();
        if (chunk < 0) {
            me.release_held();
            return me.skip(streamed_chunks(job, item));
        }
        float lse[2], delta[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int query = first_query + Scores::row(r);
            lse[r] = query < job.T ? job.lse[job.row_at(item.b, query, item.head)] : INFINITY;
        }
        Fragments<HS> queries, dout, out;
        queries.load(me.held().queries);
        dout.load(me.held().dout);
        out.load(me.held().out);
        row_dots(delta, dout, out);
        me.release_held();
        for (float& own : lse) own = own * kLog2E - kLiftLog2;

        const float slope = slope_per_scale(job, item.head), scale = job.scale_log2();
        Accumulator<HS> dq;
        for (int key_chunk = 0; key_chunk <= chunk; key_chunk++) {
            const int slot = me.wait_full();
            const Streamed& tile = me.shared.streamed[slot];
            Scores p, ds;
            queries.keep_in_loop(job.zero);
            dout.keep_in_loop(job.zero);
            wgmma_fence();
            p.start_dots(queries, tile.keys);
            wgmma_commit();
            ds.start_dots(dout, tile.values);
            wgmma_commit();
            wgmma_wait<1>();
            p.pin_all();
            const int ahead = key_chunk * kChunk - first_query;
            add_alibi<1>(p, slope, ahead);
            Scores::each([&](int r, int c) { p(r, c) = exp2_approx(fmaf(p(r, c), scale, -lse[r])); });
            if (key_chunk == chunk) mask_future<1>(p, 0.0f, ahead);
            wgmma_wait<0>();
            ds.pin_all();
            Scores::each([&](int r, int c) { ds(r, c) = p(r, c) * (ds(r, c) - delta[r]); });
            Fragments<kChunk> rounded;
            rounded.round(ds);
            rounded.pin_all();
            dq.pin_all();
            wgmma_fence();
            dq.start_adding(rounded, tile.keys);
            wgmma_commit();
            wgmma_wait<0>();
            dq.pin_all();
            me.release(slot);
        }

        ChunkStats& stats = *job.stats_of(item.b, item.head, chunk);
#pragma unroll
        for (int r = 0; r < 2 && lane() % 4 == 0; r++) {
            stats.lse_log2[me.warp_row() + Scores::row(r)] = lse[r];
            stats.delta[me.warp_row() + Scores::row(r)] = delta[r];
        }
        dq.each([&](int r, int c) { dq(r, c) *= job.scale * kUnlift; });
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, item.head * HS, dq);
        me.skip(streamed_chunks(job, item) - chunk - 1);
    }
};

// Of a chunk's statistics, the one for a lane's column c of transposed scores.
LLMC_DEVICE float of_column(const float* values, int c) {
    const float2 pair = *reinterpret_cast<const float2*>(values + Accumulator<kChunk>::column(c & ~1));
    return c % 2 == 0 ? pair.x : pair.y;
}

// dk and dv. Scores are transposed: a row is a key. The queries of every head of the group stream past.
template <int HS>
struct KeyBackward {
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = HS == 64 ? 2 : 1;
    static constexpr int kStreamSlots = HS == 64 ? 6 : 4, kStatsSlots = kStreamSlots;
    using Held = KeysAndValues<HS>;
    using Streamed = QueriesAndGradient<HS>;
    using Scores = Accumulator<kChunk>;

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& held, Mbarrier& full) {
        held.tma_load(job, item.b, item.head, item.index * kGroups + place, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<KeyBackward>& producer) {
        const int group = job.group.divisor;
        for (int h = item.head * group; h < (item.head + 1) * group; h++) {
            for (int chunk = item.index * kGroups; chunk < job.chunks; chunk++) {
                producer.stream(sizeof(Streamed) + sizeof(ChunkStats), [&](int slot, Mbarrier& full) {
                    producer.shared.streamed[slot].tma_load(job, item.b, h, chunk, full);
                    tma_load_bytes(&producer.shared.streamed_stats[slot], job.stats_of(item.b, h, chunk),
                                   sizeof(ChunkStats), full);
                });
            }
        }
    }

    static LLMC_DEVICE void add_head(const Job& job, int h, int chunk, Accumulator<HS>& dk, Accumulator<HS>& dv,
                                     Consumer<KeyBackward>& me) {
        const float slope = slope_per_scale(job, h), scale = job.scale_log2();
        for (int query_chunk = chunk; query_chunk < job.chunks; query_chunk++) {
            const int slot = me.wait_full();
            const Streamed& tile = me.shared.streamed[slot];
            const ChunkStats& stats = me.shared.streamed_stats[slot];
            Scores p, ds;
            wgmma_fence();
            p.start_dots(me.held().keys, tile.queries);
            wgmma_commit();
            ds.start_dots(me.held().values, tile.dout);
            wgmma_commit();
            wgmma_wait<1>();
            p.pin_all();
            const int ahead = (chunk - query_chunk) * kChunk + me.warp_row();
            add_alibi<-1>(p, slope, ahead);
            Scores::each(
                [&](int r, int c) { p(r, c) = exp2_approx(fmaf(p(r, c), scale, -of_column(stats.lse_log2, c))); });
            if (query_chunk == chunk) mask_future<-1>(p, 0.0f, ahead);
            wgmma_wait<0>();
            ds.pin_all();
            Scores::each([&](int r, int c) { ds(r, c) = p(r, c) * (ds(r, c) - of_column(stats.delta, c)); });
            Fragments<kChunk> rounded_p, rounded_ds;
            rounded_p.round(p);
            rounded_ds.round(ds);
            rounded_p.pin_all();
            rounded_ds.pin_all();
            dk.pin_all();
            dv.pin_all();
            wgmma_fence();
            dv.start_adding(rounded_p, tile.dout);
            dk.start_adding(rounded_ds, tile.queries);
            wgmma_commit();
            wgmma_wait<0>();
            dk.pin_all();
            dv.pin_all();
            me.release(slot);
        }
    }

    static LLMC_DEVICE void compute(const Job& job, const Item& item, Consumer<KeyBackward>& me) {
        const int chunk = item.index * kGroups + me.place, group = job.group.divisor;
        Accumulator<HS> dk, dv;
        for (int h = item.head * group; h < (item.head + 1) * group; h++) {
            me.skip(min(chunk, job.chunks) - item.index * kGroups);  // the queries that come before these keys
            add_head(job, h, chunk, dk, dv, me);
        }
        me.release_held();
        if (chunk >= job.chunks) return;
        dk.each([&](int r, int c) { dk(r, c) *= job.scale * kUnlift, dv(r, c) *= kUnlift; });
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, job.key_column(item.head), dk);
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, job.value_column(item.head), dv);
    }
};

}  // namespace llmc::cuda::sm90_attention
