// GELU and SwiGLU, forward and backward, as passes of their own.
#pragma once

#include "llmc/column_sums.cuh"
#include "llmc/op_types.h"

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

LLMC_DEVICE float sigmoid(float x) { return __frcp_rn(__fadd_rn(1.0f, exp2_approx(__fmul_rn(x, -kLog2E)))); }

// ---- Forward

template <int W, class E>
__global__ void gelu_forward_kernel(E* act, const E* pre, int64_t count) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    Span<W> x = load_span<W>(pre + at);
#pragma unroll
    for (int i = 0; i < W; i++) x[i] = gelu<E>(x[i]);
    store_span(act + at, x);
}

template <int W, class E>
__global__ void swiglu_forward_kernel(E* act, const E* pre, int64_t count, int H) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const E* gates = pre + at + at / H * H;
    Span<W> gate = load_span<W>(gates);
    const Span<W> up = load_span<W>(gates + H);
#pragma unroll
    for (int i = 0; i < W; i++) gate[i] = gate[i] * sigmoid(gate[i]) * up[i];
    store_span(act + at, gate);
}

template <class E>
void activation_forward(E* act, const E* pre, Activation activation, int64_t N, int H, cudaStream_t stream) {
    const auto run = [&](auto W) {
        const Launch how = thread_per_item(N * H / W(), stream);
        if (activation == Activation::Gelu) return launch(gelu_forward_kernel<W(), E>, how, act, pre, N * H);
        launch(swiglu_forward_kernel<W(), E>, how, act, pre, N * H, H);
    };
    with_span_width<E>(run, H, act, pre);
}

// ---- Backward: `pre` is replaced by its gradient

template <class E>
struct GeluGradient {
    E* pre;
    const E* dact;

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        const Span<W> x = load_span<W>(pre + index);
        Span<W> gradient = load_span<W>(dact + index);
#pragma unroll
        for (int i = 0; i < W; i++) gradient[i] *= gelu_slope<E>(x[i]);
        store_span(pre + index, gradient);
        return gradient;
    }
};

template <int W, class E>
__global__ void swiglu_backward_kernel(E* pre, const E* dact, int64_t count, int H) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    E* gates = pre + at + at / H * H;
    Span<W> gate = load_span<W>(gates), up = load_span<W>(gates + H);
    const Span<W> dout = load_span<W>(dact + at);
#pragma unroll
    for (int i = 0; i < W; i++) {
        const float open = sigmoid(gate[i]), silu = gate[i] * open;
        gate[i] = dout[i] * up[i] * (open + silu * (1.0f - open));
        up[i] = dout[i] * silu;
    }
    store_span(gates, gate);
    store_span(gates + H, up);
}

inline size_t activation_backward_workspace(int64_t N, int H) { return column_sums_workspace(N, 2 * H); }

// Adds the gradient's column sums to dbias, if there is one.
template <class E>
void activation_backward(E* pre, float* dbias, const E* dact, Activation activation, int64_t N, int H, void* workspace,
                         cudaStream_t stream) {
    const auto run = [&](auto W) {
        if (activation == Activation::Gelu) {
            return add_column_sums<W()>(dbias, GeluGradient<E>{pre, dact}, N, H, workspace, stream);
        }
        launch(swiglu_backward_kernel<W(), E>, thread_per_item(N * H / W(), stream), pre, dact, N * H, H);
        if (dbias) bias_backward(dbias, pre, N, 2 * H, workspace, stream);
    };
    with_span_width<E>(run, H, pre, dact);
}

}  // namespace llmc::cuda
