// GELU and its gradient as epilogues of the Hopper matrix product. They give the bits of the separate passes.
#pragma once

#include "llmc/activation.cuh"
#include "llmc/cuda/row_ptx.cuh"
#include "llmc/matmul/hopper.cuh"

namespace llmc::cuda::hopper_matmul {

// Act is bf16 or e4m3.
template <class Act>
struct GeluForward {
    static constexpr bool kBiased = true;
    bf16* pre;
    Act* act;

    template <class Results>
    LLMC_DEVICE void operator()(const Strip& strip, const Strip&, Results& results) const {
        results.await();
        int64_t at = strip.index();
#pragma unroll 2
        for (int r = 0; r < min(kStripRows, strip.own_rows()); r++, at += strip.N) {
            const Packed128<bf16> x = results(r);
            store128_streaming(pre + at, x);
            Span<8> activated;
#pragma unroll
            for (int i = 0; i < 8; i++) activated[i] = gelu<bf16>(x[i]);
            store_span(act + at, activated);
        }
    }
};

template <bool kFp8>
struct GeluBackward {
    static constexpr bool kBiased = false;
    bf16* pre;  // becomes its own gradient, unless that goes to `dpre8`
    Fp8Out<e5m2> dpre8;
    float* strip_sums;  // (ceil(M / kStripRows),N) column sums of the gradient; or null

    template <class Results>
    LLMC_DEVICE void operator()(const Strip& strip, const Strip& next, Results& results) const {
        constexpr int kAhead = 4;
        const int rows = min(kStripRows, strip.own_rows());
        int64_t at = strip.index();
        Packed128<bf16> x[kAhead] = {};
#pragma unroll
        for (int j = 0; j < kAhead; j++) {
            if (j < rows) x[j] = load128_streaming(pre + at + j * strip.N);
        }
        // Eight lanes share a line, and each sends for it in two of the next strip's rows.
#pragma unroll
        for (int r = lane() % 8, j = 0; j < 2; j++, r += 8) {
            if (r < next.own_rows()) prefetch_l2(pre + next.index() + r * next.N);
        }
        results.await();
        Span<8> sums{};
#pragma unroll 1
        for (int first = 0; first < rows; first += kAhead) {
#pragma unroll
            for (int j = 0; j < kAhead; j++, at += strip.N) {
                if (first + j >= rows) break;
                const Packed128<bf16> dact = results(first + j);
                Span<8> gradient;
#pragma unroll
                for (int i = 0; i < 8; i++) gradient[i] = dact[i] * gelu_slope<bf16>(x[j][i]);
                if (first + j + kAhead < rows) x[j] = load128_streaming(pre + at + kAhead * strip.N);
                sums += gradient;
                kFp8 ? store_fp8x8(dpre8, at, gradient) : store_span(pre + at, gradient);
            }
        }
        if (!strip_sums || rows <= 0) return;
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
template <class E, int kFinishers = LLMC_FINISHERS>
void gelu_backward(const Product& p, E* pre, Fp8Out<e5m2> dpre8, float* dbias, void* workspace, cudaStream_t stream) {
    float* strip_sums = dbias ? static_cast<float*>(workspace) : nullptr;
    if (p.is_fp8()) {
        multiply<Factors<e5m2, false, kFinishers>>(p, GeluBackward<true>{pre, dpre8, strip_sums}, stream);
    } else {
        multiply<Factors<E, true, kFinishers>>(p, GeluBackward<false>{pre, {}, strip_sums}, stream);
    }
    void* band_sums = static_cast<char*>(workspace) + strip_sums_bytes(p.M, p.N);
    if (dbias) bias_backward(dbias, strip_sums, ceil_div(p.M, kStripRows), static_cast<int>(p.N), band_sums, stream);
}

// `act` is e4m3 if the product is in FP8.
template <class E, int kFinishers = LLMC_FINISHERS>
void gelu_forward(const Product& p, E* act, cudaStream_t stream) {
    E* pre = static_cast<E*>(p.out);
    if (!p.is_fp8()) return multiply<Factors<E, false, kFinishers>>(p, GeluForward<E>{pre, act}, stream);
    multiply<Factors<e4m3, false, kFinishers>>(p, GeluForward<e4m3>{pre, reinterpret_cast<e4m3*>(act)}, stream);
}

}  // namespace llmc::cuda::hopper_matmul
