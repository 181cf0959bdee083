// Token, position and value embeddings, forward and backward.
//
// The backward pass is a scatter-add: row n of dout (N,C) is added to row tokens[n] of dwte (V,C). Atomics would add a
// token's rows in a different order each time. So it is a sort and a segmented reduction, all on the device:
//
//   1. sort_tiles_kernel sorts each 2,048 rows by token, with a bitonic network in shared memory.
//   2. merge_tiles_kernel merges the tiles, by a binary search in each.
//   3. sum_pieces_kernel cuts the sorted rows into equal pieces, and sums each token's rows within a piece.
//   4. add_carried_kernel adds up the sums of a token that spans several pieces.
//
// In steps 3 and 4 a thread owns W columns of one piece, and no element of dwte has two writers, so they need no
// barrier.
#pragma once

#include "llmc/cuda/common/spans.cuh"

namespace llmc::cuda {

// out (N,C) = wte[token] + wpe[position], with a thread for each W columns of a row.
template <int W, class E>
__global__ void encoder_forward_kernel(E* out, const int* tokens, const int* positions, const E* wte, const E* wpe,
                                       int64_t N, int T, int C) {
    const int64_t at = global_thread() * W, n = at / C, c = at - n * C;
    if (n >= N) return;
    Span<W> sum = load_span<W>(wte + int64_t{tokens[n]} * C + c);
    if (wpe) sum += load_span<W>(wpe + (positions ? positions[n] : n % T) * C + c);
    store_span(out + at, sum);
}

template <class E>
void encoder_forward(E* out, const int* tokens, const int* positions, const E* wte, const E* wpe, int B, int T, int C,
                     cudaStream_t stream) {
    const int64_t N = int64_t{B} * T;
    const auto run = [&](auto W) {
        launch(encoder_forward_kernel<W(), E>, thread_per_item(N * C / W(), stream), out, tokens, positions, wte, wpe,
               N, T, C);
    };
    with_span_width<E>(run, C, out, wte, wpe);
}

// The C values at rows + n * stride gain table[tokens[n]].
template <int W, class E>
__global__ void add_embeddings_kernel(E* rows, int stride, const E* table, const int* tokens, int64_t N, int C) {
    const int64_t at = global_thread() * W, n = at / C, c = at - n * C;
    if (n >= N) return;
    Span<W> sum = load_span<W>(rows + n * stride + c);
    sum += load_span<W>(table + int64_t{tokens[n]} * C + c);
    store_span(rows + n * stride + c, sum);
}

// table[ids[i]] += rows[i], for ids that are all different.
template <int W>
__global__ void add_rows_kernel(float* table, const float* rows, const int* ids, int count, int C) {
    const int64_t at = global_thread() * W, i = at / C;
    if (i < count) add_span(table + at + (ids[i] - i) * C, load_span<W>(rows + at));
}

// ---- Sorting. A key is a token above its row, so keys are distinct and a token's rows keep their order.

using RowKey = uint64_t;
LLMC_DEVICE int token_of(RowKey key) { return static_cast<int>(key >> 32); }
LLMC_DEVICE int64_t row_of(RowKey key) { return static_cast<uint32_t>(key); }

// A bitonic sort of each kTile rows, padded with keys above all others.
template <int kTile>
__global__ void sort_tiles_kernel(RowKey* tiles, const int* tokens, int64_t N) {
    __shared__ RowKey keys[kTile];
    const int64_t first = int64_t{blockIdx.x} * kTile;
    for (int i = threadIdx.x; i < kTile; i += kTile / 2) {
        keys[i] = first + i < N ? static_cast<RowKey>(tokens[first + i]) << 32 | (first + i) : ~RowKey{0};
    }
    for (int run = 2; run <= kTile; run *= 2) {
        for (int gap = run / 2; gap > 0; gap /= 2) {
            __syncthreads();
            // A thread orders one pair that is `gap` apart. Runs alternate between rising and falling.
            const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
            const RowKey a = keys[low], b = keys[low + gap];
            if ((a > b) == ((low & run) == 0)) keys[low] = b, keys[low + gap] = a;
        }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < kTile; i += kTile / 2) tiles[first + i] = keys[i];
}

// A key's place is the number of smaller keys in all the sorted tiles.
template <int kTile>
__global__ void merge_tiles_kernel(RowKey* sorted, const RowKey* tiles, int64_t N) {
    if (global_thread() >= N) return;
    const RowKey key = tiles[global_thread()];
    int64_t place = 0;
#pragma unroll 4
    for (int64_t first = 0; first < N; first += kTile) {
        int smaller = 0;
#pragma unroll
        for (int step = kTile / 2; step > 0; step /= 2) smaller += tiles[first + smaller + step - 1] < key ? step : 0;
        place += smaller + (tiles[first + smaller] < key);
    }
    sorted[place] = key;
}

// ---- Summing. The sorted rows are cut into pieces of equal length, so that a frequent token is shared by many
// threads.

struct TokenPieces {
    const RowKey* sorted;
    int64_t N;
    int length, C;
    float* carried;  // (pieces,C): the sum of a piece's leading rows, where they go on with the last piece's token

    LLMC_HOST_DEVICE int64_t count() const { return ceil_div(N, length); }
    LLMC_DEVICE int token_at(int64_t i) const { return i >= 0 && i < N ? token_of(sorted[i]) : -1; }
};

// The gradient that is scattered: row n is at data + n * stride, and is multiplied by `scale`.
template <class E>
struct GradientRows {
    const E* data;
    int stride;
    float scale = 1.0f;
};

// A token that begins in this piece is added to dwte. One that began earlier goes to `carried`.
template <int W, class E>
__global__ void sum_pieces_kernel(float* dwte, GradientRows<E> dout, TokenPieces pieces) {
    const int64_t C = pieces.C, piece = global_thread() * W / C, c = global_thread() * W - piece * C;
    if (piece >= pieces.count()) return;
    const int64_t first = piece * pieces.length, end = min(pieces.N, first + pieces.length);
    const int carried_token = pieces.token_at(first - 1);
    Span<W> sum{};
    for (int64_t i = first; i < end; i++) {
        const RowKey key = pieces.sorted[i];
        const Span<W> row = load_span<W>(dout.data + row_of(key) * dout.stride + c);
#pragma unroll
        for (int k = 0; k < W; k++) sum[k] = fmaf(row[k], dout.scale, sum[k]);
        if (i + 1 < end && pieces.token_at(i + 1) == token_of(key)) continue;
        if (token_of(key) == carried_token) {
            store_span(pieces.carried + piece * C + c, sum);
        } else {
            add_span(dwte + token_of(key) * C + c, sum);
        }
        sum = {};
    }
}

// The piece in which a token begins collects what later pieces carried for it. A binary search finds the last of them.
template <int W>
__global__ void add_carried_kernel(float* dwte, TokenPieces pieces) {
    const int64_t C = pieces.C, piece = global_thread() * W / C, c = global_thread() * W - piece * C;
    const int64_t first = piece * pieces.length;
    const int token = pieces.token_at(first + pieces.length);
    if (token < 0 || pieces.token_at(first + pieces.length - 1) != token || pieces.token_at(first - 1) == token) return;
    int64_t last = piece + 1;
    for (int64_t step = int64_t{1} << 26; step > 0; step /= 2) {
        if (pieces.token_at((last + step) * pieces.length) == token) last += step;
    }
    Span<W> sum{};
#pragma unroll 8
    for (int64_t p = piece + 1; p <= last; p++) sum += load_span<W>(pieces.carried + p * C + c);
    add_span(dwte + token * C + c, sum);
}

// dwpe (T,C) += dout (B,T,C), summed over the batch. Positions need no sorting.
template <int W, class E>
__global__ void position_backward_kernel(float* dwpe, const E* dout, int B, int64_t TC) {
    const int64_t at = global_thread() * W;
    if (at >= TC) return;
    Span<W> sum{};
#pragma unroll 8
    for (int b = 0; b < B; b++) sum += load_span<W>(dout + b * TC + at);
    add_span(dwpe + at, sum);
}

inline constexpr int kSortTile = 2048;

// A thread walks its piece one row at a time, so pieces are as short as still leaves few of them to collect.
inline int token_piece_length(int64_t N) { return N > 16384 ? 64 : 16; }

inline size_t encoder_backward_workspace(int64_t N, int C) {
    return 2 * round_up(N, kSortTile) * sizeof(RowKey) + ceil_div(N, token_piece_length(N)) * C * sizeof(float);
}

// table[tokens[n]] += row n of dout, which is C wide. In FP8, everything must be aligned to packets.
template <class E>
void scatter_add(float* table, GradientRows<E> dout, const int* tokens, int64_t N, int C, void* workspace,
                 cudaStream_t stream) {
    const int64_t padded = round_up(N, kSortTile);
    RowKey *tiles = static_cast<RowKey*>(workspace), *sorted = tiles + padded;
    launch(sort_tiles_kernel<kSortTile>, thread_per_item(padded / 2, stream, kSortTile / 2), tiles, tokens, N);
    launch(merge_tiles_kernel<kSortTile>, thread_per_item(N, stream, 128), sorted, tiles, N);
    const TokenPieces pieces{sorted, N, token_piece_length(N), C, reinterpret_cast<float*>(sorted + padded)};
    const auto run = [&](auto W) {
        const Launch per_piece = thread_per_item(pieces.count() * C / W(), stream, 128);
        launch(sum_pieces_kernel<W(), E>, per_piece, table, dout, pieces);
        launch(add_carried_kernel<W()>, per_piece, table, pieces);
    };
    if constexpr (sizeof(E) == 1) {
        run(std::integral_constant<int, 8>{});
    } else {
        with_span_width<E>(run, C | dout.stride, table, dout.data);
    }
}

template <class E>
void encoder_backward(float* dwte, float* dwpe, const E* dout, const int* tokens, int B, int T, int C, void* workspace,
                      cudaStream_t stream) {
    const int64_t TC = int64_t{T} * C;
    scatter_add(dwte, GradientRows<E>{dout, C}, tokens, int64_t{B} * T, C, workspace, stream);
    const auto run = [&](auto W) {
        launch(position_backward_kernel<W(), E>, thread_per_item(TC / W(), stream), dwpe, dout, B, TC);
    };
    if (dwpe) with_span_width<E>(run, C, dwpe, dout);
}

}  // namespace llmc::cuda
