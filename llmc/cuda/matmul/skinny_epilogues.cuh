// The kernels that finish a skinny GEMM. Each adds up the split sums and then does the op that follows the GEMM in a
// block, so that splitting costs no kernel of its own. Values are rounded wherever the separate ops would store them.
// A thread takes four adjacent columns.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/matmul/skinny.cuh"
#include "llmc/rope.cuh"

namespace llmc::cuda::skinny {

template <class E>
LLMC_DEVICE f128 load4(const E* from) {
    const uint2 words = *reinterpret_cast<const uint2*>(from);
    const float2 low = unpack_pair<E>(words.x), high = unpack_pair<E>(words.y);
    return f128::from([&](int i) { return i == 0 ? low.x : i == 1 ? low.y : i == 2 ? high.x : high.y; });
}

template <class Out, class Value>
LLMC_DEVICE void store4(Out* to, Value value) {
    if constexpr (sizeof(Out) == 4) {
        store128(to, f128::from(value));
    } else {
        *reinterpret_cast<uint2*>(to) = {pack_pair<Out>(value(0), value(1)), pack_pair<Out>(value(2), value(3))};
    }
}

template <class E>
struct SplitSums {
    using Element = E;
    const float* parts;  // (splits,N,OC)
    const E* bias;
    int splits, N, OC;

    // The totals at `column` and, if kCount is 2, `apart` columns further on. While weights stream, a trip to an H100's
    // L2 takes about a microsecond, so as many loads are in flight at once as the registers hold. With 64-bit offsets
    // the compiler runs short of them, and adds the first terms before it asks for the last.
    template <int kCount>
    LLMC_DEVICE void exact(f128 (&totals)[kCount], int row, int column, int apart = 0) const {
        constexpr int kInFlight = kCount == 1 ? kMaxSplits : 5;  // five pairs fit rope_kernel's registers
#pragma unroll
        for (int k = 0; k < kCount; k++) totals[k] = bias ? load4(bias + column + k * apart) : f128{};
        int at = row * OC + column;
#pragma unroll
        for (int first = 0; first < kMaxSplits; first += kInFlight) {
            if (first > 0 && first >= splits) break;
            f128 terms[kInFlight][kCount] = {};
#pragma unroll
            for (int s = 0; s < kInFlight; s++, at += N * OC) {
#pragma unroll
                for (int k = 0; k < kCount; k++) {
                    if (first + s < min(splits, +kMaxSplits)) terms[s][k] = load128(parts + (at + k * apart));
                }
            }
#pragma unroll
            for (int k = 0; k < kCount; k++) {
#pragma unroll
                for (const auto& term : terms) totals[k] = f128::from([&](int i) { return totals[k][i] + term[k][i]; });
            }
        }
    }
    template <int kCount>
    LLMC_DEVICE void stored(f128 (&totals)[kCount], int row, int column, int apart = 0) const {
        exact(totals, row, column, apart);
#pragma unroll
        for (f128& total : totals) total = f128::from([&](int i) { return as_stored<E>(total[i]); });
    }

    // Every kernel here starts with this. The bias was last read a whole step ago, so L2 no longer has it.
    LLMC_DEVICE void await(int column) const {
        pdl_launch_dependents();
        if (bias && column < OC) prefetch_l2(bias + column);
        pdl_wait();
    }
};

// The grids of the next three are (columns, rows). rope_kernel sets the size of their blocks.
inline constexpr int kColumnThreads = 64;
LLMC_DEVICE int own_column() { return 4 * static_cast<int>(global_thread()); }

template <class Out, class E>
__global__ void store_kernel(Out* out, SplitSums<E> sums) {
    const int column = own_column(), row = blockIdx.y;
    sums.await(column);
    if (column >= sums.OC) return;
    f128 total[1];
    sums.exact(total, row, column);
    store4(out + int64_t{row} * sums.OC + column, [&](int i) { return total[0][i]; });
}

template <class F, class E>
__global__ void activation_kernel(E* act, SplitSums<E> sums) {
    const int column = own_column(), row = blockIdx.y, H = sums.OC >> F::gated;
    sums.await(column);
    if (column >= H) return;
    f128 totals[1 + F::gated];
    sums.stored(totals, row, column, H);
    const f128 x = totals[0], up = totals[F::gated];
    store4(act + int64_t{row} * H + column, [&](int i) { return F::gated ? F::value(x[i]) * up[i] : F::value(x[i]); });
}

// A thread also takes the columns that lie half a head further on. Values are not rotated. Its blocks are small, and
// capped at 80 registers, so that at 64 rows of Llama 1B they keep only one of attention's off each of an H100's SMs.
template <class E>
__global__ void __launch_bounds__(kColumnThreads, 12)
    rope_kernel(E* qkv, SplitSums<E> sums, const float* table, const int* positions, Heads heads) {
    const int half = heads.HS / 2, head = own_column() / half, pair = own_column() % half;
    const int column = head * heads.HS + pair, row = blockIdx.y;
    pdl_launch_dependents();
    const float* angles = table + int64_t{positions[row]} * heads.HS + pair;  // see DecodeRows on reading this early
    const f128 cosines = load128(angles), sines = load128(angles + half);
    sums.await(column);
    if (column >= sums.OC) return;
    f128 halves[2];
    sums.stored(halves, row, column, half);
    const f128 x = halves[0], y = halves[1];
    const auto turned = [&](int i) {
        return head < heads.NH + heads.NKV ? rotated({x[i], y[i]}, {cosines[i], sines[i]}) : float2{x[i], y[i]};
    };
    store4(qkv + row * sums.OC + column, [&](int i) { return turned(i).x; });
    store4(qkv + row * sums.OC + column + half, [&](int i) { return turned(i).y; });
}

// sum = residual + the GEMM, and out = norm(sum). A block takes a row, and each thread keeps its columns in shared
// memory.
template <class E>
__global__ void __launch_bounds__(512, 2) residual_norm_kernel(E* sum, E* out, SplitSums<E> sums, const E* residual,
                                                               NormSpec spec, const E* weight, const E* bias) {
    const int C = sums.OC, row = blockIdx.x, first = 4 * threadIdx.x, stride = 4 * blockDim.x;
    E* const held = dynamic_shared<E>();
    for (int c = first; c < C; c += stride) {
        prefetch_l2(weight + c);
        if (bias) prefetch_l2(bias + c);
    }
    // Most rows take one turn of the loops, whose gains can then wait in registers.
    const f128 first_gain = first < C ? load4(weight + first) : f128{};
    sums.await(first);
    float total = 0;
    for (int c = first; c < C; c += stride) {
        const f128 before = load4(residual + row * C + c);
        f128 branch[1];
        sums.stored(branch, row, c);
        const f128 x = f128::from([&](int i) { return as_stored<E>(before[i] + branch[0][i]); });
        store4(sum + row * C + c, [&](int i) { return x[i]; });
        store4(held + c, [&](int i) { return x[i]; });
        total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    const float mean = spec.kind == NormKind::Layer ? block_sum(total) / static_cast<float>(C) : 0.0f;
    float squares = 0;
    for (int c = first; c < C; c += stride) {
        const f128 x = load4(held + c);
#pragma unroll
        for (int i = 0; i < 4; i++) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    }
    const float rstd = rsqrtf(block_sum(squares) / static_cast<float>(C) + spec.eps);
    for (int c = first; c < C; c += stride) {
        const f128 x = load4(held + c), gain = c == first ? first_gain : load4(weight + c),
                   shift = bias ? load4(bias + c) : f128{};
        store4(out + row * C + c, [&](int i) { return fmaf((x[i] - mean) * rstd, gain[i], shift[i]); });
    }
}

}  // namespace llmc::cuda::skinny
