// GELU and its gradient as epilogues of the Hopper matrix product. They give the bits of the separate passes.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/row_ptx.cuh"
#include "llmc/matmul/hopper.cuh"

namespace llmc::cuda::hopper_matmul {

// Act is bf16 or e4m3.
template <class Act>
struct GeluForward {
    static constexpr bool kBiased = true, kHeavy = sizeof(Act) == 1;  // FP8 leaves it half the time
    struct State {};
    bf16* pre;
    Act* act;

    template <class Results>
    LLMC_DEVICE void operator()(State&, const Strip& strip, const Strip&, Results& results) const {
        constexpr int kTogether = kHeavy ? 4 : 8;
        int64_t at = strip.index();
        results.await();
#pragma unroll 1
        for (int first = 0; first < kStripRows; first += kTogether) {
            Packed128<bf16> x[kTogether];
#pragma unroll
            for (int j = 0; j < kTogether; j++) x[j] = results(first + j);
#pragma unroll
            for (int j = 0; j < kTogether; j++, at += strip.N) {
                const bool inside = first + j < strip.own_rows();
                store128_if<true>(inside, pre + at, x[j]);
                Span<8> activated;
#pragma unroll
                for (int i = 0; i < 8; i++) activated[i] = gelu<bf16>(x[j][i]);
                if constexpr (sizeof(Act) == 1) {
                    store_bits_if(inside, act + at, pack_fp8x8<Act>(activated, 1.0f));
                } else {
                    store128_if(inside, act + at, Packed128<bf16>::from([&](int i) { return activated[i]; }));
                }
            }
        }
    }
};

template <bool kFp8, bool kShortSums = true>
struct GeluBackward {
    static constexpr bool kBiased = false, kHeavy = kShortSums;
    struct State {
        bool started;
    };
    bf16* pre;  // becomes its own gradient, unless that goes to `dpre8`
    e5m2* dpre8;
    float unscale;      // FP8: the product comes with dpre8's scale, and this takes it out of the sums
    float* strip_sums;  // (ceil(M / kStripRows),N) column sums of the gradient; or null

    // Rows of `pre` come kSideSlots ahead. Those below the matrix are zeros, as are their products.
    LLMC_DEVICE void fetch(uint4* slot, int64_t at, bool inside) const {
        copy16_async(slot, inside ? pre + at : pre, inside);
        commit_copies();
    }

    template <class Results>
    LLMC_DEVICE void operator()(State& state, const Strip& strip, const Strip& next, Results& results) const {
        int64_t at = strip.index();
        for (int j = 0; j < kSideSlots && !state.started; j++)
            fetch(results.side + 32 * j, at + j * strip.N, j < strip.own_rows());
        state.started = true;
        // Eight lanes share a line, and each sends for it in two of the next strip's rows.
#pragma unroll
        for (int r = lane() % 8, j = 0; j < 2; j++, r += 8) {
            if (r < next.own_rows()) prefetch_l2(pre + next.index() + r * next.N);
        }
        results.await();
        Span<8> sums{};
#pragma unroll 1
        for (int first = 0; first < kStripRows; first += kSideSlots) {
            const bool is_last = first + kSideSlots == kStripRows;
            const int rows_ahead = is_last ? next.own_rows() : strip.own_rows() - first - kSideSlots;
            int64_t ahead = is_last ? next.index() : at + kSideSlots * strip.N;
#pragma unroll
            for (int j = 0; j < kSideSlots; j++, at += strip.N, ahead += strip.N) {
                const Packed128<bf16> dact = results(first + j);
                wait_for_copies<kSideSlots - 1>();
                const Packed128<bf16> x = as_packed<bf16>(results.side[32 * j]);
                const bool inside = first + j < strip.own_rows();
                Span<8> gradient;
#pragma unroll
                for (int i = 0; i < 8; i++) gradient[i] = dact[i] * gelu_slope<bf16>(x[i]);
                sums += gradient;
                if constexpr (kFp8) {
                    store_bits_if(inside, dpre8 + at, pack_fp8x8<e5m2>(gradient, 1.0f));
                } else {
                    store128_if(inside, pre + at, Packed128<bf16>::from([&](int i) { return gradient[i]; }));
                }
                fetch(results.side + 32 * j, ahead, j < rows_ahead);
            }
        }
        if (!strip_sums || strip.own_rows() <= 0) return;
#pragma unroll
        for (int i = 0; i < 8 && kFp8; i++) sums[i] *= unscale;
        store_span(strip_sums + int64_t{strip.first_row / kStripRows} * strip.N + strip.column(), sums);
    }
};

inline size_t strip_sums_bytes(int64_t M, int64_t N) {
    return round_up(ceil_div(M, kStripRows) * N * sizeof(float), 256);
}
inline size_t gelu_backward_workspace(int64_t M, int N) {
    return strip_sums_bytes(M, N) + column_sums_workspace(ceil_div(M, kStripRows), N);
}

// pre = (the product) * gelu'(pre), or `dpre8` does if the product is in FP8. Its column sums are added to dbias.
template <class E>
void gelu_backward(const Product& p, E* pre, Fp8Out<e5m2> dpre8, float* dbias, void* workspace, cudaStream_t stream) {
    float* strip_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    if (p.is_fp8()) {
        Product scaled = p;
        scaled.blend.scale *= dpre8.scale;
        multiply<Factors<e5m2>>(scaled, GeluBackward<true>{pre, dpre8.data, 1.0f / dpre8.scale, strip_sums}, stream);
    } else if (p.K >= 1280) {  // a tile then takes long enough for three warps to finish the last (H100)
        multiply<Factors<E, true>>(p, GeluBackward<false, false>{pre, nullptr, 1.0f, strip_sums}, stream);
    } else {
        multiply<Factors<E, true>>(p, GeluBackward<false>{pre, nullptr, 1.0f, strip_sums}, stream);
    }
    void* band_sums = static_cast<char*>(workspace) + strip_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, strip_sums, ceil_div(p.M, kStripRows), static_cast<int>(p.N), band_sums, stream);
}

// `act` is e4m3 if the product is in FP8.
template <class E>
void gelu_forward(const Product& p, E* act, cudaStream_t stream) {
    E* pre = static_cast<E*>(p.out);
    if (!p.is_fp8()) return multiply<Factors<E>>(p, GeluForward<E>{pre, act}, stream);
    multiply<Factors<e4m3>>(p, GeluForward<e4m3>{pre, reinterpret_cast<e4m3*>(act)}, stream);
}

}  // namespace llmc::cuda::hopper_matmul
