// Attention in the manner of FlashAttention-2, on mma.sync, for arch 80 and later.
//
// A block is four warps. It holds one tile of 64 positions (128 in the forward pass, for small heads) in shared memory,
// and each warp owns 16 or 32 of those rows, so no sum crosses warps. The other side streams past in tiles of 64,
// double-buffered by cp.async: while one tile is multiplied, the next is on its way. One __syncthreads a tile both
// publishes the tile that has landed and frees the other buffer. Scores never leave the registers: the online softmax
// turns them into probabilities there, and they are the next multiplication's left operand.
//
// The backward pass is two kernels, one holding queries and one holding keys. Both compute the probabilities, but every
// gradient is summed by one thread in one order, with no atomics. simt.cuh has the same mathematics in fewer lines.
#pragma once

#include "llmc/cuda/attention/job.cuh"
#include "llmc/cuda/common/warp_tiles.cuh"

namespace llmc::cuda::sm80_attention {

inline constexpr int kThreads = 128, kSide = 64;

template <class E, int HS>
using Tile = SharedTile<E, kSide, HS>;

// Two tiles of keys and values: one is fetched while the other is used.
template <class E, int HS>
struct KeyStream {
    Tile<E, HS> keys[2], values[2];

    LLMC_DEVICE void fetch(const Attention<E>& job, int b, int kv, int first) {
        const int slot = first / kSide % 2, width = job.heads.qkv_width();
        keys[slot].template fetch<kThreads>(job.qkv + job.key_at(b, first, kv), width, job.T - first);
        values[slot].template fetch<kThreads>(job.qkv + job.value_at(b, first, kv), width, job.T - first);
    }

    // Calls use(first key, keys, values) for each tile before `end` that the queries from `first_query` on can see.
    // Copies begun earlier are waited for too.
    template <class Use>
    LLMC_DEVICE void run(const Attention<E>& job, int b, int kv, int first_query, int end, Use use) {
        const int begin = first_key_tile(job, b, first_query, kSide) * kSide;
        fetch(job, b, kv, begin);
        for (int first = begin; first < end; first += kSide) {
            commit_copies();
            wait_for_copies<0>();
            __syncthreads();
            // The barrier also means that every warp is done with the other buffer.
            if (first + kSide < end) fetch(job, b, kv, first + kSide);
            use(first, keys[first / kSide % 2], values[first / kSide % 2]);
        }
    }
};

// Turns a warp's dot products into scores: scales them, adds ALiBi's bias, and masks them. They start at that query and
// key, and their rows are queries or, if kTransposed, keys. A tile that is not at an end of the mask skips its test.
template <bool kTransposed, class Scores>
LLMC_DEVICE void to_scores(Scores& s, float scale, float slope, AttentionMask mask, bool on_diagonal, int first_query,
                           int first_key) {
    const auto query = [&](int r, int c) { return first_query + (kTransposed ? Scores::column(c) : Scores::row(r)); };
    const auto distance = [&](int r, int c) {
        return kTransposed ? first_key + Scores::row(r) - first_query - Scores::column(c)
                           : first_key + Scores::column(c) - first_query - Scores::row(r);
    };
    Scores::each([&](int r, int c) { s(r, c) *= scale; });
    if (slope != 0.0f) Scores::each([&](int r, int c) { s(r, c) = fmaf(slope, distance(r, c), s(r, c)); });
    if (on_diagonal)
        Scores::each([&](int r, int c) { s(r, c) = mask.in_future(0, distance(r, c)) ? -INFINITY : s(r, c); });
    if (!mask.too_far_back(first_query + kSide - 1, first_key)) return;
    Scores::each([&](int r, int c) {
        s(r, c) = mask.too_far_back(query(r, c), query(r, c) + distance(r, c)) ? -INFINITY : s(r, c);
    });
}

// Two bands a warp halve the shared-memory reads of keys and values, where the registers allow it.
template <class E, int HS>
inline constexpr int kForwardBands = HS * sizeof(E) <= 128 ? 2 : 1;

template <class E, int HS>
struct ForwardShared {
    SharedTile<E, kSide * kForwardBands<E, HS>, HS> queries;
    KeyStream<E, HS> stream;
};

// out = softmax(Q K^T) V and lse, for the block's queries of one head.
template <class E, int HS>
__global__ void __launch_bounds__(kThreads) forward_kernel(Attention<E> job) {
    constexpr int kBands = kForwardBands<E, HS>, kQueries = kSide * kBands;
    using Scores = WarpTile<kBands, kSide>;
    auto& shared = *dynamic_shared<ForwardShared<E, HS>>();
    const HeadTile mine = HeadTile::of_queries(job.heads.NH, job.T, kQueries);
    const int b = mine.b, h = mine.head, warp_row = threadIdx.x / 32 * 16 * kBands, first_query = mine.first + warp_row;
    const float slope = job.alibi_log2(h);
    shared.queries.template fetch<kThreads>(job.qkv + job.query_at(b, mine.first, h), job.heads.qkv_width(),
                                            job.T - mine.first);
    WarpTile<kBands, HS> out;
    float row_max[Scores::kOwnRows], sum[Scores::kOwnRows] = {};
    for (float& value : row_max) value = AttentionMask::kInitialMax;

    const auto attend = [&](int first_key, const Tile<E, HS>& keys, const Tile<E, HS>& values) {
        if (first_key > first_query) return;  // this tile is for the block's later warps
        Scores p;                             // (16 * kBands,64) = Q K^T
        p.add_dots(shared.queries, warp_row, keys);
        to_scores<false>(p, job.scale_log2(), slope, job.heads.mask(b), first_key + kSide > first_query, first_query,
                         first_key);
        // The online softmax. A row lies in four lanes, which share its maximum now and its sum only at the end.
        float rescale[Scores::kOwnRows];
#pragma unroll
        for (int r = 0; r < Scores::kOwnRows; r++) rescale[r] = row_max[r];
        Scores::each([&](int r, int c) { row_max[r] = fmaxf(row_max[r], p(r, c)); });
#pragma unroll
        for (int r = 0; r < Scores::kOwnRows; r++) {
            row_max[r] = warp_reduce<Scores::kLanesPerRow>(row_max[r], Max{});
            rescale[r] = exp2_approx(rescale[r] - row_max[r]);
            sum[r] *= rescale[r];
        }
        Scores::each([&](int r, int c) { sum[r] += p(r, c) = exp2_approx(p(r, c) - row_max[r]); });
        out.each([&](int r, int c) { out(r, c) *= rescale[r]; });
        out.add_weighted(p, values);  // (16 * kBands,HS) += P V
    };
    shared.stream.run(job, b, job.group.quotient(h), mine.first, min(job.T, mine.first + kQueries), attend);

#pragma unroll
    for (int r = 0; r < Scores::kOwnRows; r++) {
        const float total = warp_reduce<Scores::kLanesPerRow>(sum[r], Sum{});
        const int query = first_query + Scores::row(r);
        if (Scores::column(0) == 0 && query < job.T) job.lse[job.row_at(b, query, h)] = row_max[r] * kLn2 + logf(total);
        sum[r] = 1.0f / total;  // the store multiplies by it
    }
    out.store(job.out + job.out_at(b, first_query, h), job.heads.out_width(), job.T - first_query,
              [&](int r) { return sum[r]; });
}

// A tile of queries with what their gradients need. Past the end, an infinite lse makes every probability 0.
template <class E, int HS>
struct QueryTile {
    Tile<E, HS> queries, dout;
    float lse[kSide], delta[kSide];

    LLMC_DEVICE void fetch(const Attention<E>& job, int b, int h, int first) {
        queries.template fetch<kThreads>(job.qkv + job.query_at(b, first, h), job.heads.qkv_width(), job.T - first);
        dout.template fetch<kThreads>(job.dout + job.out_at(b, first, h), job.heads.out_width(), job.T - first);
        if (threadIdx.x >= kSide) return;
        const int t = first + threadIdx.x;
        lse[threadIdx.x] = t < job.T ? job.lse[job.row_at(b, t, h)] * kLog2E : INFINITY;
        delta[threadIdx.x] = t < job.T ? job.delta[job.row_at(b, t, h)] : 0.0f;
    }
};

template <class E, int HS>
struct QueryBackwardShared {
    QueryTile<E, HS> held;
    KeyStream<E, HS> stream;
};

// For each tile of keys: P = exp(Q K^T - lse), dP = dout V^T, dS = P * (dP - delta), and dQ += dS K.
template <class E, int HS>
__global__ void __launch_bounds__(kThreads) query_backward_kernel(Attention<E> job) {
    using Scores = WarpTile<1, kSide>;
    auto& shared = *dynamic_shared<QueryBackwardShared<E, HS>>();
    const HeadTile mine = HeadTile::of_queries(job.heads.NH, job.T, kSide);
    const int b = mine.b, h = mine.head, warp_row = threadIdx.x / 32 * 16, first_query = mine.first + warp_row;
    const float slope = job.alibi_log2(h);
    shared.held.fetch(job, b, h, mine.first);
    WarpTile<1, HS> dq;
    const auto add_tile = [&](int first_key, const Tile<E, HS>& keys, const Tile<E, HS>& values) {
        Scores s, ds;
        s.add_dots(shared.held.queries, warp_row, keys);
        ds.add_dots(shared.held.dout, warp_row, values);
        to_scores<false>(s, job.scale_log2(), slope, job.heads.mask(b), first_key == mine.first, first_query,
                         first_key);
        Scores::each([&](int r, int c) {
            const int query = warp_row + Scores::row(r);
            ds(r, c) = exp2_approx(s(r, c) - shared.held.lse[query]) * (ds(r, c) - shared.held.delta[query]);
        });
        dq.add_weighted(ds, keys);
    };
    shared.stream.run(job, b, job.group.quotient(h), mine.first, mine.first + 1, add_tile);
    dq.store(job.dqkv + job.query_at(b, first_query, h), job.heads.qkv_width(), job.T - first_query,
             [&](int) { return job.scale; });
}

template <class E, int HS>
struct KeyBackwardShared {
    Tile<E, HS> keys, values;
    QueryTile<E, HS> stream[2];
};

// dV += P^T dout and dK += dS^T Q. Scores are transposed here, with a key as a row, so that P^T and dS^T come out as
// left operands. The block visits the queries of every head of its group.
template <class E, int HS>
__global__ void __launch_bounds__(kThreads) key_value_backward_kernel(Attention<E> job) {
    using Scores = WarpTile<1, kSide>;
    auto& shared = *dynamic_shared<KeyBackwardShared<E, HS>>();
    const HeadTile mine = HeadTile::of_keys(job.heads.NKV, job.T, kSide);
    const int b = mine.b, kv = mine.head, warp_row = threadIdx.x / 32 * 16, first_key = mine.first + warp_row;
    const int width = job.heads.qkv_width(), end_head = (kv + 1) * job.group.divisor;
    shared.keys.template fetch<kThreads>(job.qkv + job.key_at(b, mine.first, kv), width, job.T - mine.first);
    shared.values.template fetch<kThreads>(job.qkv + job.value_at(b, mine.first, kv), width, job.T - mine.first);
    WarpTile<1, HS> dk, dv;

    // One loop over (head, tile of queries), so that the double buffering carries on from one head to the next.
    const int end_query = job.heads.mask(b).end_query(mine.first + kSide - 1, job.T);
    int h = kv * job.group.divisor, first_query = mine.first;
    shared.stream[0].fetch(job, b, h, first_query);
    for (int slot = 0; h < end_head; slot ^= 1) {
        commit_copies();
        wait_for_copies<0>();
        __syncthreads();
        const bool last_of_head = first_query + kSide >= end_query;
        const int next_head = h + last_of_head, next_query = last_of_head ? mine.first : first_query + kSide;
        if (next_head < end_head) shared.stream[slot ^ 1].fetch(job, b, next_head, next_query);

        const QueryTile<E, HS>& tile = shared.stream[slot];
        Scores p, ds;
        p.add_dots(shared.keys, warp_row, tile.queries);
        ds.add_dots(shared.values, warp_row, tile.dout);
        to_scores<true>(p, job.scale_log2(), job.alibi_log2(h), job.heads.mask(b), first_query == mine.first,
                        first_query, first_key);
        Scores::each([&](int r, int c) {
            p(r, c) = exp2_approx(p(r, c) - tile.lse[Scores::column(c)]);
            ds(r, c) = p(r, c) * (ds(r, c) - tile.delta[Scores::column(c)]);
        });
        dv.add_weighted(p, tile.dout);
        dk.add_weighted(ds, tile.queries);
        h = next_head;
        first_query = next_query;
    }
    dk.store(job.dqkv + job.key_at(b, first_key, kv), width, job.T - first_key, [&](int) { return job.scale; });
    dv.store(job.dqkv + job.value_at(b, first_key, kv), width, job.T - first_key, [](int) { return 1.0f; });
}

// Calls body with the head size as a constant, if these kernels can do the job on this GPU. It must be one, because it
// sizes the accumulators, which are in registers. Some GPUs have too little shared memory for the largest.
template <class E, class Body>
bool with_head_size(const Attention<E>& job, Body body) {
    const DeviceLimits& limits = device_limits();
    if (limits.arch < 80 || !aligned16(job.qkv, job.out, job.dout, job.dqkv)) return false;
    const auto attempt = [&](auto HS) {
        const bool fits = sizeof(KeyBackwardShared<E, HS()>) <= static_cast<size_t>(limits.shared_per_block);
        const bool forward_fits = sizeof(ForwardShared<E, HS()>) <= static_cast<size_t>(limits.shared_per_block);
        if (job.heads.HS != HS() || !(job.dqkv ? fits : forward_fits)) return false;
        body(HS);
        return true;
    };
    using std::integral_constant;
    return attempt(integral_constant<int, 32>{}) || attempt(integral_constant<int, 64>{}) ||
           attempt(integral_constant<int, 80>{}) || attempt(integral_constant<int, 96>{}) ||
           attempt(integral_constant<int, 128>{});
}

// Each returns false, having done nothing, if it cannot do the job.
template <class E>
bool forward(const Attention<E>& job, cudaStream_t stream) {
    return with_head_size(job, [&](auto HS) {
        const unsigned blocks = HeadTile::count(job.B, job.heads.NH, job.T, kSide * kForwardBands<E, HS()>);
        launch(forward_kernel<E, HS()>, {blocks, kThreads, sizeof(ForwardShared<E, HS()>), stream}, job);
    });
}

// Needs job.delta filled.
template <class E>
bool backward(const Attention<E>& job, cudaStream_t stream) {
    return with_head_size(job, [&](auto HS) {
        const auto blocks = [&](int heads) { return HeadTile::count(job.B, heads, job.T, kSide); };
        launch(query_backward_kernel<E, HS()>,
               {blocks(job.heads.NH), kThreads, sizeof(QueryBackwardShared<E, HS()>), stream}, job);
        launch(key_value_backward_kernel<E, HS()>,
               {blocks(job.heads.NKV), kThreads, sizeof(KeyBackwardShared<E, HS()>), stream}, job);
    });
}

}  // namespace llmc::cuda::sm80_attention
