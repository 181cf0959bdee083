// Attention backward on Hopper, deterministic and warp-specialised. sm90_pipeline.cuh explains the frame.
//
// For a chunk of 64 queries and a chunk of 64 keys, with delta = dout . out for each query:
//
//   P  = exp(scale * Q K^T - lse)      the forward pass's probabilities, computed again
//   dP = dout V^T
//   dS = P * (dP - delta)              softmax's gradient
//   dQ += scale * dS K      dK += scale * dS^T Q      dV += P^T dout
//
// That is five GEMMs, but dQ sums over keys while dK and dV sum over queries. FlashAttention holds the keys, and adds
// to dQ in global memory with atomics. Here one kernel holds queries and a second holds keys, and both compute P and
// dP. That makes seven GEMMs, but every gradient is summed in one thread's registers: the same bits each time, and no
// fp32 buffer to clear or convert.
//
// Within a step, Q K^T and dout V^T are issued together, and the exponentials of the first overlap the second.
#pragma once

#include "llmc/cuda/attention/sm90_pipeline.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda::sm90_attention {

// One chunk of one head. Each kernel holds one of these two, and streams the other.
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

// Takes a warp's gradient g of one query or key head back through QK-norm and RoPE, where the job has them, while it is
// still in registers. `y` is that head as attention read it. A rotation keeps lengths and dot products, so the norm's
// part can come first: g = gain * rstd * (g - y * (g . y) / (y . y)), where y . y is gain^2 * HS but for eps.
template <int HS>
LLMC_DEVICE void undo_qk_transform(const Job& job, int b, int first_position, int head, Accumulator<HS>& g,
                                   const Fragments<HS>& y) {
    if (job.qk_rstd) {
        const auto y_at = [&](int r, int c) {
            const float2 pair = unpack_pair<bf16>(y.at[c / 4][c / 2 % 2 * 2 + r]);
            return c % 2 == 0 ? pair.x : pair.y;
        };
        float along[2] = {}, factors[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int64_t row = int64_t{b} * job.T + min(first_position + g.row(r), job.T - 1);
            factors[r] = kQkGain * job.qk_rstd[row * (job.heads.NH + job.heads.NKV) + head];
        }
        g.each([&](int r, int c) { along[r] = fmaf(g(r, c), y_at(r, c), along[r]); });
        for (float& dot : along) dot = warp_reduce<4>(dot, Sum{}) * (-1.0f / (kQkGain * kQkGain * HS));
        g.each([&](int r, int c) { g(r, c) = fmaf(y_at(r, c), along[r], g(r, c)) * factors[r]; });
    }
    if (job.rope_frequencies == nullptr) return;
    constexpr int kHalf = HS / 8;  // of a lane's columns
    g.each([&](int r, int c) {
        if (c >= kHalf) return;
        const float position = static_cast<float>(first_position + g.row(r));
        const float2 turn = rope_turn(position, __ldg(job.rope_frequencies + g.column(c)));
        const float2 pair = rotated_back({g(r, c), g(r, c + kHalf)}, turn);
        g(r, c) = pair.x, g(r, c + kHalf) = pair.y;
    });
}

// dQ, and each query's lse and delta for the key kernel. The held chunk goes straight into registers, as left operands,
// so one held slot is enough: it is released at once, for the next item.
template <int HS, bool kBounded>
struct QueryBackward {
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = 1, kStreamSlots = HS == 64 ? 8 : 3, kStatsSlots = 1;
    struct Held : QueriesAndGradient<HS> {
        Panels<kChunk, HS> out;
    };
    using Streamed = KeysAndValues<HS>;
    using Scores = Accumulator<kChunk>;

    // The producer streams every chunk of keys that any of the item's chunks of queries sees.
    static LLMC_DEVICE int first_streamed(const Job& job, const Item& item) {
        return first_tile_of<kBounded>(job, item, query_chunk<kGroups>(job, item, 0), kChunk);
    }
    static LLMC_DEVICE int end_streamed(const Job& job, const Item& item) {
        return query_chunk<kGroups>(job, item, kGroups);
    }

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& held, Mbarrier& full) {
        const int chunk = query_chunk<kGroups>(job, item, place);
        held.tma_load(job, item.b, item.head, chunk, full);
        held.out.tma_load(job.out_map, item.head * HS, chunk * kChunk, item.b, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<QueryBackward>& producer) {
        const int kv = job.group.quotient(item.head);
        for (int chunk = first_streamed(job, item); chunk < end_streamed(job, item); chunk++) {
            producer.stream(sizeof(Streamed), [&](int slot, Mbarrier& full) {
                producer.shared.streamed[slot].tma_load(job, item.b, kv, chunk, full);
            });
        }
    }

    // The dot products of a lane's two rows of a with the same rows of b.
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
        const int first = first_tile_of<kBounded>(job, item, chunk, kChunk);
        me.skip(first - first_streamed(job, item));
        if (chunk < 0) {
            me.release_held();
            return me.skip(end_streamed(job, item));
        }
        // A lane's two rows. Past the end of the sequence, an infinite lse makes every probability 0.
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
        // In units of log2, and with the probabilities' scale, so that a probability is one FMA and one exp2.
        for (float& own : lse) own = own * kLog2E - kProbabilityScaleLog2;

        const float slope = slope_per_scale(job, item.head), scale = job.scale_log2();
        Accumulator<HS> dq;
        for (int key_chunk = first; key_chunk <= chunk; key_chunk++) {
            const int slot = me.wait_full();
            const Streamed& tile = me.shared.streamed[slot];
            Scores p, ds;  // (16,64) each: a warp's queries by the chunk's keys
            queries.keep_in_loop(job.zero);
            dout.keep_in_loop(job.zero);
            wgmma_fence();
            p.start_dots(queries, tile.keys);  // Q K^T
            wgmma_commit();
            ds.start_dots(dout, tile.values);  // dP = dout V^T
            wgmma_commit();
            wgmma_wait<1>();
            p.pin_all();
            // P, while dP is still in the tensor cores. It needs no maximum: lse already keeps it in range.
            const int ahead = key_chunk * kChunk - first_query;
            add_alibi<RowsAre::Queries>(p, slope, ahead);
            Scores::each([&](int r, int c) { p(r, c) = exp2_approx(fmaf(p(r, c), scale, -lse[r])); });
            apply_mask<RowsAre::Queries, kBounded>(p, job.heads.mask(item.b), 0.0f, key_chunk == chunk, first_query,
                                                   ahead);
            wgmma_wait<0>();
            ds.pin_all();
            Scores::each([&](int r, int c) { ds(r, c) = p(r, c) * (ds(r, c) - delta[r]); });
            Fragments<kChunk> rounded;
            rounded.round(ds);
            rounded.pin_all();
            dq.pin_all();
            wgmma_fence();
            dq.start_adding(rounded, tile.keys);  // (16,HS) += dS K
            wgmma_commit();
            wgmma_wait<0>();
            dq.pin_all();
            me.release(slot);
        }

        // For the key kernel, which then needs neither `out` nor a pass of its own for delta.
        ChunkStats& stats = *job.stats_of(item.b, item.head, chunk);
#pragma unroll
        for (int r = 0; r < 2 && lane() % 4 == 0; r++) {
            stats.lse_log2[me.warp_row() + Scores::row(r)] = lse[r];
            stats.delta[me.warp_row() + Scores::row(r)] = delta[r];
        }
        dq.each([&](int r, int c) { dq(r, c) *= job.scale * kProbabilityUnscale; });
        undo_qk_transform(job, item.b, first_query, item.head, dq, queries);
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, item.head * HS, dq);
        me.skip(end_streamed(job, item) - chunk - 1);
    }
};

// Of a chunk's statistics, the one for a lane's column c of transposed scores.
LLMC_DEVICE float of_column(const float* values, int c) {
    const float2 pair = *reinterpret_cast<const float2*>(values + Accumulator<kChunk>::column(c & ~1));
    return c % 2 == 0 ? pair.x : pair.y;
}

// dK and dV. Scores are transposed, with a key as a row, so that P^T and dS^T come out in registers as left operands.
// The queries of every head of the key head's group stream past, each chunk with its statistics. Two accumulators leave
// no registers for the held keys and values, which are read from shared memory.
template <int HS, bool kBounded>
struct KeyBackward {
    static constexpr int kGroups = HS == 64 ? 3 : 2, kHeldSlots = HS == 64 ? 2 : 1;
    static constexpr int kStreamSlots = HS == 64 ? 6 : 4, kStatsSlots = kStreamSlots;
    using Held = KeysAndValues<HS>;
    using Streamed = QueriesAndGradient<HS>;
    using Scores = Accumulator<kChunk>;

    // One past the last chunk of queries that sees a chunk of keys. The first is the one on its diagonal.
    static LLMC_DEVICE int end_chunk(const Job& job, int b, int key_chunk) {
        const int end = kBounded ? job.heads.mask(b).end_query(key_chunk * kChunk + kChunk - 1, job.T) : job.T;
        return end < job.T ? (end + kChunk - 1) / kChunk : job.chunks;
    }
    static LLMC_DEVICE int end_streamed(const Job& job, const Item& item) {
        return end_chunk(job, item.b, item.index * kGroups + kGroups - 1);
    }

    static LLMC_DEVICE void load_held(const Job& job, const Item& item, int place, Held& held, Mbarrier& full) {
        held.tma_load(job, item.b, item.head, item.index * kGroups + place, full);
    }

    static LLMC_DEVICE void stream(const Job& job, const Item& item, Producer<KeyBackward>& producer) {
        const int group = job.group.divisor;
        for (int h = item.head * group; h < (item.head + 1) * group; h++) {
            for (int chunk = item.index * kGroups; chunk < end_streamed(job, item); chunk++) {
                producer.stream(sizeof(Streamed) + sizeof(ChunkStats), [&](int slot, Mbarrier& full) {
                    producer.shared.streamed[slot].tma_load(job, item.b, h, chunk, full);
                    tma_load_bytes(&producer.shared.streamed_stats[slot], job.stats_of(item.b, h, chunk),
                                   sizeof(ChunkStats), full);
                });
            }
        }
    }

    // Adds what query head h gives to the held chunk of keys and values.
    static LLMC_DEVICE void add_head(const Job& job, int b, int h, int chunk, Accumulator<HS>& dk, Accumulator<HS>& dv,
                                     Consumer<KeyBackward>& me) {
        const float slope = slope_per_scale(job, h), scale = job.scale_log2();
        for (int query_chunk = chunk; query_chunk < end_chunk(job, b, chunk); query_chunk++) {
            const int slot = me.wait_full();
            const Streamed& tile = me.shared.streamed[slot];
            const ChunkStats& stats = me.shared.streamed_stats[slot];
            Scores p, ds;  // (16,64) each: a warp's keys by the chunk's queries
            wgmma_fence();
            p.start_dots(me.held().keys, tile.queries);  // K Q^T
            wgmma_commit();
            ds.start_dots(me.held().values, tile.dout);  // dP^T = V dout^T
            wgmma_commit();
            wgmma_wait<1>();
            p.pin_all();
            // A column is a query now, so lse and delta vary along a row, and are read from shared memory.
            const int ahead = (chunk - query_chunk) * kChunk + me.warp_row();
            add_alibi<RowsAre::Keys>(p, slope, ahead);
            Scores::each(
                [&](int r, int c) { p(r, c) = exp2_approx(fmaf(p(r, c), scale, -of_column(stats.lse_log2, c))); });
            apply_mask<RowsAre::Keys, kBounded>(p, job.heads.mask(b), 0.0f, query_chunk == chunk, query_chunk * kChunk,
                                                ahead);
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
            dv.start_adding(rounded_p, tile.dout);      // (16,HS) += P^T dout
            dk.start_adding(rounded_ds, tile.queries);  // (16,HS) += dS^T Q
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
            add_head(job, item.b, h, chunk, dk, dv, me);
            me.skip(end_streamed(job, item) - end_chunk(job, item.b, chunk));
        }
        Fragments<HS> keys{};
        if (job.qk_rstd) keys.load(me.held().keys);
        me.release_held();
        if (chunk >= job.chunks) return;  // an idle warpgroup of the last item
        dk.each([&](int r, int c) { dk(r, c) *= job.scale * kProbabilityUnscale, dv(r, c) *= kProbabilityUnscale; });
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, job.value_column(item.head), dv);
        undo_qk_transform(job, item.b, chunk * kChunk + me.warp_row(), job.heads.NH + item.head, dk, keys);
        store_gradient(job, me.stage(), item.b, chunk, me.warp % 4, job.key_column(item.head), dk);
    }
};

}  // namespace llmc::cuda::sm90_attention
