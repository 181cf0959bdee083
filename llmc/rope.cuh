// Rotary position embeddings (RoPE), in place on the query and key heads of qkv. Each pair (i, i + HS/2) of a head is
// rotated by an angle that grows with the position, so a query's dot product with a key depends on their distance
// alone.
#pragma once

#include "llmc/cuda/common/spans.cuh"
#include "llmc/ops/types.h"

namespace llmc::cuda {

// The cosine and sine of a pair's angle, for kernels that would rather compute them than load them. Adding and taking
// away 1.5 * 2^23 rounds to the nearest whole turn.
LLMC_DEVICE float2 rope_turn(float position, float frequency) {
    constexpr float kTurn = 6.283185307179586f, kRounder = 0x1.8p23f;
    const float angle = __fmul_rn(position, frequency), turns = __fsub_rn(fmaf(angle, 1 / kTurn, kRounder), kRounder);
    return cos_sin_approx(fmaf(turns, -kTurn, angle));
}

// `turn` is a cosine and a sine.
LLMC_DEVICE float2 rotated(float2 pair, float2 turn) {
    return {pair.x * turn.x - pair.y * turn.y, pair.y * turn.x + pair.x * turn.y};
}
LLMC_DEVICE float2 rotated_back(float2 pair, float2 turn) { return rotated(pair, {turn.x, -turn.y}); }

// A thread for each W pairs. `direction` is 1, or -1 for the backward pass: a rotation's transpose is its inverse.
template <int W, class E>
__global__ void rope_kernel(E* qkv, const float* table, const int* positions, Heads heads, int64_t N, int T,
                            float direction) {
    const int half = heads.HS / 2, pairs_per_row = (heads.NH + heads.NKV) * half;
    const int64_t n = global_thread() * W / pairs_per_row;
    if (n >= N) return;
    const int pair = static_cast<int>(global_thread() * W - n * pairs_per_row), head = pair / half, i = pair % half;
    const float* angles = table + (positions ? positions[n] : n % T) * heads.HS + i;
    E* values = qkv + n * heads.qkv_width() + head * heads.HS + i;
    const Span<W> cosines = load_span<W>(angles), sines = load_span<W>(angles + half);
    Span<W> x = load_span<W>(values), y = load_span<W>(values + half);
#pragma unroll
    for (int k = 0; k < W; k++) {
        const float sine = direction * sines[k], rotated_x = x[k] * cosines[k] - y[k] * sine;
        y[k] = y[k] * cosines[k] + x[k] * sine;
        x[k] = rotated_x;
    }
    store_span(values, x);
    store_span(values + half, y);
}

template <class E>
void rope(E* qkv, const float* table, const int* positions, const Heads& heads, int B, int T, float direction,
          cudaStream_t stream) {
    const int64_t N = int64_t{B} * T, pairs = N * (heads.NH + heads.NKV) * (heads.HS / 2);
    const auto run = [&](auto W) {
        launch(rope_kernel<W(), E>, thread_per_item(pairs / W(), stream), qkv, table, positions, heads, N, T,
               direction);
    };
    with_span_width<E>(run, heads.HS / 2, qkv, table);
}

}  // namespace llmc::cuda
