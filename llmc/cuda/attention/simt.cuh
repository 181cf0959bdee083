// FlashAttention in SIMT code (fp32 arithmetic, no tensor cores), for any head size, alignment and GPU. A block holds
// 64 queries or 64 keys, and walks over the other side in tiles of 64. It makes 64 columns of its result, so wider
// heads take several blocks (blockIdx.y), each of which computes the scores again.
#pragma once

#include "llmc/cuda/attention/job.cuh"
#include "llmc/cuda/common/simt_tile.cuh"

namespace llmc::cuda::simt_attention {

inline constexpr int kSide = SimtTile::kSide;

// `weights` is where a tile of probabilities becomes the next GEMM's left operand. Its padding avoids bank conflicts.
struct Shared {
    SimtTile::Staging staging;
    float weights[kSide][kSide + 1];
};

// Up to 64 positions of one head, `stride` apart.
template <class E>
struct HeadRows {
    const E* data;
    int64_t stride;
    int count;
};

// (i, j) = a's row i . b's row j
template <class E>
LLMC_DEVICE SimtTile dots(HeadRows<E> a, HeadRows<E> b, int HS, Shared& shared) {
    SimtTile tile;
    tile.add_gemm<E, E>({a.data, a.stride, 1, a.count}, {b.data, b.stride, 1, b.count}, HS, shared.staging);
    return tile;
}

// sum += weights * this block's columns of `rows`
template <class E>
LLMC_DEVICE void add_weighted(SimtTile& sum, const SimtTile& weights, HeadRows<E> rows, int HS, Shared& shared) {
    SimtTile::each([&](int i, int j) { shared.weights[SimtTile::row(i)][SimtTile::column(j)] = weights.at[i][j]; });
    const int first = blockIdx.y * kSide;
    sum.add_gemm<float, E>({shared.weights[0], kSide + 1, 1, kSide}, {rows.data + first, 1, rows.stride, HS - first},
                           min(rows.count, kSide), shared.staging);
}

// Stores this block's 64 columns of the first `rows` rows, times `scale`.
template <class E>
LLMC_DEVICE void store(E* to, int64_t stride, int rows, int HS, const SimtTile& tile, float scale) {
    SimtTile::each([&](int i, int j) {
        const int column = blockIdx.y * kSide + SimtTile::column(j);
        if (SimtTile::row(i) < rows && column < HS) {
            to[SimtTile::row(i) * stride + column] = from_float<E>(tile.at[i][j] * scale);
        }
    });
}

template <class E>
LLMC_DEVICE HeadRows<E> qkv_rows(const Attention<E>& job, int64_t offset, int first) {
    return {job.qkv + offset, job.heads.qkv_width(), job.T - first};
}

// A dot product as a score in units of log2, with ALiBi's bias and the mask.
template <class E>
LLMC_DEVICE float score(const Attention<E>& job, int b, float dot, float slope, int query, int key) {
    return job.heads.mask(b).visible(query, key) ? fmaf(dot, job.scale_log2(), slope * (key - query)) : -INFINITY;
}

// Online softmax: each row keeps the largest score so far, and its sums of exp(score - that), alone and times the
// values. When a tile raises the maximum, both sums are rescaled to match. One division at the end makes them a
// softmax.
template <class E>
__global__ void __launch_bounds__(SimtTile::kThreads) forward_kernel(Attention<E> job) {
    __shared__ Shared shared;
    const HeadTile mine = HeadTile::of_queries(job.heads.NH, job.T, kSide);
    const int b = mine.b, h = mine.head, kv = job.group.quotient(h), HS = job.heads.HS;
    const float slope = job.alibi_log2(h);
    const HeadRows<E> queries = qkv_rows(job, job.query_at(b, mine.first, h), mine.first);
    SimtTile out;
    float row_max[4], sum[4] = {};
    for (float& value : row_max) value = AttentionMask::kInitialMax;
    for (int first_key = first_key_tile(job, b, mine.first, kSide) * kSide; first_key <= mine.first;
         first_key += kSide) {
        // p (64,64) = Q K^T, as scores. A thread has 4x4 of them, and 16 adjacent lanes share a row.
        SimtTile p = dots(queries, qkv_rows(job, job.key_at(b, first_key, kv), first_key), HS, shared);
        SimtTile::each([&](int i, int j) {
            p.at[i][j] =
                score(job, b, p.at[i][j], slope, mine.first + SimtTile::row(i), first_key + SimtTile::column(j));
        });
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float own_max = fmaxf(fmaxf(p.at[i][0], p.at[i][1]), fmaxf(p.at[i][2], p.at[i][3]));
            const float new_max = fmaxf(row_max[i], warp_reduce<SimtTile::kLanesPerRow>(own_max, Max{}));
            const float rescale = exp2f(row_max[i] - new_max);
            row_max[i] = new_max;
            sum[i] *= rescale;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                sum[i] += p.at[i][j] = exp2f(p.at[i][j] - new_max);
                out.at[i][j] *= rescale;
            }
        }
        // out (64,64 of HS) += P V
        add_weighted(out, p, qkv_rows(job, job.value_at(b, first_key, kv), first_key), HS, shared);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float total = warp_reduce<SimtTile::kLanesPerRow>(sum[i], Sum{});
#pragma unroll
        for (int j = 0; j < 4; j++) out.at[i][j] /= total;
        // lse is a natural logarithm, and the maximum is in units of log2.
        if (blockIdx.y == 0 && SimtTile::column(0) == 0 && SimtTile::row(i) < queries.count) {
            job.lse[job.row_at(b, mine.first + SimtTile::row(i), h)] = row_max[i] * kLn2 + logf(total);
        }
    }
    store(job.out + job.out_at(b, mine.first, h), job.heads.out_width(), queries.count, HS, out, 1.0f);
}

// Turns one pair's dot products, query . key and dout . value, into its probability and its score's gradient.
template <class E>
LLMC_DEVICE void to_gradient(const Attention<E>& job, float& p, float& ds, int b, int h, int query, int key) {
    const int64_t row = job.row_at(b, min(query, job.T - 1), h);
    p = query < job.T ? exp2f(score(job, b, p, job.alibi_log2(h), query, key) - job.lse[row] * kLog2E) : 0.0f;
    ds = p * (ds - job.delta[row]);
}

// dQ = scale * dS K.
template <class E>
__global__ void __launch_bounds__(SimtTile::kThreads) query_backward_kernel(Attention<E> job) {
    __shared__ Shared shared;
    const HeadTile mine = HeadTile::of_queries(job.heads.NH, job.T, kSide);
    const int b = mine.b, h = mine.head, kv = job.group.quotient(h), HS = job.heads.HS;
    const HeadRows<E> queries = qkv_rows(job, job.query_at(b, mine.first, h), mine.first);
    const HeadRows<E> dout{job.dout + job.out_at(b, mine.first, h), job.heads.out_width(), queries.count};
    SimtTile dq;
    for (int first_key = first_key_tile(job, b, mine.first, kSide) * kSide; first_key <= mine.first;
         first_key += kSide) {
        const HeadRows<E> keys = qkv_rows(job, job.key_at(b, first_key, kv), first_key);
        SimtTile p = dots(queries, keys, HS, shared);
        SimtTile ds = dots(dout, qkv_rows(job, job.value_at(b, first_key, kv), first_key), HS, shared);
        SimtTile::each([&](int i, int j) {
            to_gradient(job, p.at[i][j], ds.at[i][j], b, h, mine.first + SimtTile::row(i),
                        first_key + SimtTile::column(j));
        });
        add_weighted(dq, ds, keys, HS, shared);
    }
    store(job.dqkv + job.query_at(b, mine.first, h), queries.stride, queries.count, HS, dq, job.scale);
}

// dV = P^T dout and dK = scale * dS^T Q, summed over the query heads of the key head's group. A row of a tile is a key.
template <class E>
__global__ void __launch_bounds__(SimtTile::kThreads) key_value_backward_kernel(Attention<E> job) {
    __shared__ Shared shared;
    const HeadTile mine = HeadTile::of_keys(job.heads.NKV, job.T, kSide);
    const int b = mine.b, kv = mine.head, group = job.group.divisor, HS = job.heads.HS;
    const HeadRows<E> keys = qkv_rows(job, job.key_at(b, mine.first, kv), mine.first);
    const HeadRows<E> values = qkv_rows(job, job.value_at(b, mine.first, kv), mine.first);
    const int end_query = job.heads.mask(b).end_query(mine.first + kSide - 1, job.T);
    SimtTile dk, dv;
    for (int h = kv * group; h < (kv + 1) * group; h++) {
        for (int first_query = mine.first; first_query < end_query; first_query += kSide) {
            const HeadRows<E> queries = qkv_rows(job, job.query_at(b, first_query, h), first_query);
            const HeadRows<E> dout{job.dout + job.out_at(b, first_query, h), job.heads.out_width(), queries.count};
            SimtTile p = dots(keys, queries, HS, shared), ds = dots(values, dout, HS, shared);
            SimtTile::each([&](int i, int j) {
                to_gradient(job, p.at[i][j], ds.at[i][j], b, h, first_query + SimtTile::column(j),
                            mine.first + SimtTile::row(i));
            });
            add_weighted(dv, p, dout, HS, shared);
            add_weighted(dk, ds, queries, HS, shared);
        }
    }
    store(job.dqkv + job.key_at(b, mine.first, kv), keys.stride, keys.count, HS, dk, job.scale);
    store(job.dqkv + job.value_at(b, mine.first, kv), keys.stride, keys.count, HS, dv, 1.0f);
}

template <class E>
Launch per_tile(const Attention<E>& job, int heads, cudaStream_t stream) {
    const auto slices = static_cast<unsigned>(ceil_div(job.heads.HS, kSide));
    return {{HeadTile::count(job.B, heads, job.T, kSide), slices}, SimtTile::kThreads, 0, stream};
}

template <class E>
void forward(const Attention<E>& job, cudaStream_t stream) {
    launch(forward_kernel<E>, per_tile(job, job.heads.NH, stream), job);
}

// Needs job.delta filled.
template <class E>
void backward(const Attention<E>& job, cudaStream_t stream) {
    launch(query_backward_kernel<E>, per_tile(job, job.heads.NH, stream), job);
    launch(key_value_backward_kernel<E>, per_tile(job, job.heads.NKV, stream), job);
}

}  // namespace llmc::cuda::simt_attention
