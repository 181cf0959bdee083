// GELU and SwiGLU, forward and backward, as passes of their own.
#pragma once

#include "llmc/cuda/common/column_sums.cuh"
#include "llmc/ops/types.h"

namespace llmc::cuda {

// ---- The functions, as exact as results of type E need. Every rounding is spelled out, so that each kernel that
// inlines one gets the same bits.

template <class E>
LLMC_DEVICE float tanh_for(float x) {
    return dtype_of<E> == DType::FP32 ? tanhf(x) : tanh_approx(x);
}

inline constexpr float kGeluLinear = 0.7978845608028654f, kGeluCubic = 0.044715f * kGeluLinear;

template <class E>
LLMC_DEVICE float gelu(float x) {
    const float t = tanh_for<E>(__fmul_rn(x, fmaf(__fmul_rn(x, x), kGeluCubic, kGeluLinear)));
    const float half = __fmul_rn(0.5f, x);
    return fmaf(half, t, half);
}

template <class E>
LLMC_DEVICE float gelu_slope(float x) {
    const float square = __fmul_rn(x, x);
    const float t = tanh_for<E>(__fmul_rn(x, fmaf(square, kGeluCubic, kGeluLinear)));
    const float half_x_du = __fmul_rn(x, fmaf(square, 1.5f * kGeluCubic, 0.5f * kGeluLinear));
    return fmaf(half_x_du, fmaf(-t, t, 1.0f), fmaf(0.5f, t, 0.5f));
}

// A slope is small, so fp16 holds three more of its bits than bf16 would. It is rounded to this type, saved or not.
template <class E>
using SlopeOf = std::conditional_t<sizeof(E) == 2, fp16, float>;

LLMC_DEVICE float sigmoid(float x) { return __frcp_rn(__fadd_rn(1.0f, exp2_approx(__fmul_rn(x, -kLog2E)))); }

// ---- Forward

template <int W, class Act, class E>
__global__ void gelu_forward_kernel(Act* act, SlopeOf<E>* slopes, const E* pre, int64_t count) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    Span<W> x = load_span<W>(pre + at), slope;
#pragma unroll
    for (int i = 0; i < W; i++) {
        slope[i] = gelu_slope<E>(x[i]);
        x[i] = gelu<E>(x[i]);
    }
    store_span(act + at, x);
    if (slopes) store_span(slopes + at, slope);
}

template <int W, class Act, class E>
__global__ void swiglu_forward_kernel(Act* act, const E* pre, int64_t count, int H) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const E* gates = pre + at + at / H * H;
    Span<W> gate = load_span<W>(gates);
    const Span<W> up = load_span<W>(gates + H);
#pragma unroll
    for (int i = 0; i < W; i++) gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
    store_span(act + at, gate);
}

// Act is E, or e4m3 if everything is packed. GELU also fills any `slopes`, which may be `pre` itself.
template <class Act, class E>
void activation_forward(Act* act, const E* pre, Activation activation, int64_t N, int H, cudaStream_t stream,
                        SlopeOf<E>* slopes = nullptr) {
    const auto run = [&](auto W) {
        const Launch how = thread_per_item(N * H / W(), stream);
        if (activation == Activation::Gelu)
            return launch(gelu_forward_kernel<W(), Act, E>, how, act, slopes, pre, N * H);
        launch(swiglu_forward_kernel<W(), Act, E>, how, act, pre, N * H, H);
    };
    if constexpr (sizeof(Act) == 1) {
        run(std::integral_constant<int, 8>{});
    } else {
        with_span_width<E>(run, H, act, pre);
    }
}

// ---- Backward: `pre` is replaced by its gradient, or that goes to `dpre8` if everything is packed

template <int W, class E>
LLMC_DEVICE void store_gradient(E* pre, Fp8Out<e5m2> dpre8, int64_t index, const Span<W>& gradient) {
    if constexpr (W == 8) {
        if (dpre8.data) store_fp8x8(dpre8, index, gradient);
    }
    if (pre) store_span(pre + index, gradient);
}

template <class E>
struct GeluGradient {
    E* pre;
    const E* dact;
    Fp8Out<e5m2> dpre8;
    Saved saved;

    template <int W>
    LLMC_DEVICE Span<W> slopes(int64_t index) const {
        if (saved == Saved::Derivative) return load_span<W>(reinterpret_cast<const SlopeOf<E>*>(pre) + index);
        Span<W> x = load_span<W>(pre + index);
#pragma unroll
        for (int i = 0; i < W; i++) x[i] = to_float(from_float<SlopeOf<E>>(gelu_slope<E>(x[i])));
        return x;
    }

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        Span<W> gradient = load_span<W>(dact + index);
        const Span<W> slope = slopes<W>(index);
#pragma unroll
        for (int i = 0; i < W; i++) gradient[i] *= slope[i];
        store_gradient(dpre8.data ? nullptr : pre, dpre8, index, gradient);
        return gradient;
    }
};

template <int W, class E>
__global__ void swiglu_backward_kernel(E* dpre, Fp8Out<e5m2> dpre8, const E* pre, const E* dact, int64_t count, int H) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const int64_t gates = at + at / H * H;
    Span<W> gate = load_span<W>(pre + gates), up = load_span<W>(pre + gates + H);
    const Span<W> dout = load_span<W>(dact + at);
#pragma unroll
    for (int i = 0; i < W; i++) {
        const float open = sigmoid(gate[i]), silu = gate[i] * open;
        gate[i] = dout[i] * up[i] * (open + silu * (1.0f - open));
        up[i] = dout[i] * silu;
    }
    store_gradient(dpre, dpre8, gates, gate);
    store_gradient(dpre, dpre8, gates + H, up);
}

inline size_t activation_backward_workspace(int64_t N, int H) { return column_sums_workspace(N, 2 * H); }

// Adds the gradient's column sums to dbias, if there is one.
template <class E>
void activation_backward(E* pre, float* dbias, const E* dact, Activation activation, int64_t N, int H, void* workspace,
                         cudaStream_t stream, Fp8Out<e5m2> dpre8 = {}, Saved saved = Saved::Input) {
    const auto run = [&](auto W) {
        if (activation == Activation::Gelu) {
            return add_column_sums<W()>(dbias, GeluGradient<E>{pre, dact, dpre8, saved}, N, H, workspace, stream);
        }
        E* dpre = dpre8.data && !dbias ? nullptr : pre;
        launch(swiglu_backward_kernel<W(), E>, thread_per_item(N * H / W(), stream), dpre, dpre8, pre, dact, N * H, H);
        if (dbias) bias_backward(dbias, pre, N, 2 * H, workspace, stream);
    };
    with_span_width<E>(run, H, pre, dact);
}

}  // namespace llmc::cuda
