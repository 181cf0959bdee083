// The MLP's activations: one functor for each, and the elementwise passes that apply any of them, forward and backward.
// Hopper's GEMM epilogues and the fused decoder inline the same functors. llmc/ops/activation.h says how to add one.
#pragma once

#include "llmc/cuda/common/column_sums.cuh"
#include "llmc/ops/types.h"

namespace llmc::cuda {

// ---- The functors

// value(x) is f(x) and derivative(x) is f'(x), as exact as results of type E need. They spell out every rounding, with
// __fmul_rn and fmaf. Otherwise the compiler could contract them differently in each kernel that inlines them, and an
// activation that is computed again would not have the bits of the first. A gated activation has two inputs, so in
// place of `derivative` it has `derivatives`, one by each. An invertible one has `derivative_at_value`.
template <Activation kKind, class E>
struct ActivationFunctor;

// GELU's tanh form: x / 2 * (1 + tanh(u)), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
template <class E>
struct ActivationFunctor<Activation::Gelu, E> : ActivationTraits<Activation::Gelu> {
    static constexpr float kLinear = 0.7978845608028654f, kCubic = 0.044715f * kLinear;

    static LLMC_DEVICE float tanh_of(float u) { return dtype_of<E> == DType::FP32 ? tanhf(u) : tanh_approx(u); }

    static LLMC_DEVICE float value(float x) {
        const float t = tanh_of(__fmul_rn(x, fmaf(__fmul_rn(x, x), kCubic, kLinear)));
        const float half = __fmul_rn(0.5f, x);
        return fmaf(half, t, half);
    }

    // x / 2 * du/dx * (1 - tanh(u)^2) + (1 + tanh(u)) / 2
    static LLMC_DEVICE float derivative(float x) {
        const float square = __fmul_rn(x, x);
        const float t = tanh_of(__fmul_rn(x, fmaf(square, kCubic, kLinear)));
        const float half_x_du = __fmul_rn(x, fmaf(square, 1.5f * kCubic, 0.5f * kLinear));
        return fmaf(half_x_du, fmaf(-t, t, 1.0f), fmaf(0.5f, t, 0.5f));
    }
};

// SwiGLU's gate is SiLU: x * sigmoid(x).
template <class E>
struct ActivationFunctor<Activation::SwiGlu, E> : ActivationTraits<Activation::SwiGlu> {
    // One Newton step makes the reciprocal correctly rounded. The limit keeps infinity out of it.
    static LLMC_DEVICE float sigmoid(float x) {
        const float divisor = fminf(__fadd_rn(1.0f, exp2_approx(__fmul_rn(x, -kLog2E))), 0x1p125f);
        const float guess = reciprocal_approx(divisor);
        return fmaf(guess, fmaf(-divisor, guess, 1.0f), guess);
    }

    static LLMC_DEVICE float value(float x) { return x * sigmoid(x); }

    // Of f(gate) * up: up * f'(gate), and f(gate).
    static LLMC_DEVICE float2 derivatives(float gate, float up) {
        const float open = sigmoid(gate), silu = gate * open;
        return {__fmul_rn(up, fmaf(silu, __fsub_rn(1.0f, open), open)), silu};
    }
};

template <class E>
struct ActivationFunctor<Activation::Relu2, E> : ActivationTraits<Activation::Relu2> {
    static LLMC_DEVICE float value(float x) { return __fmul_rn(fmaxf(x, 0.0f), fmaxf(x, 0.0f)); }
    // Where the value is y * unit, and `unit` is a constant.
    static LLMC_DEVICE float derivative_at_value(float y, float unit) { return sqrt_approx(y) * (2.0f * sqrtf(unit)); }
};

// What an output of type Act is multiplied by.
template <class F, class Act>
inline constexpr float kStoredScale = sizeof(Act) == 1 ? F::fp8_scale : 1.0f;

// That times the layer's own factor, which an invertible activation does without: its backward pass would need it too.
template <class F, class Act>
LLMC_DEVICE float stored_scale(float act_scale) {
    return sizeof(Act) == 1 && !F::invertible ? kStoredScale<F, Act> * act_scale : kStoredScale<F, Act>;
}

// An invertible activation's derivative, from its output as that was stored. Where e4m3 has cut it off, it is flat.
template <class F, class Act>
LLMC_DEVICE float derivative_at_stored(float stored) {
    const float derivative = F::derivative_at_value(stored, 1.0f / kStoredScale<F, Act>);
    return sizeof(Act) == 1 && stored >= e4m3::kLargest ? 0.0f : derivative;
}

// A derivative is rounded to this type, whether it is saved or computed again, so that both give
// the same bits. fp16 has three more bits than bf16, and a derivative must stay within its range of 65,504.
template <class E>
using DerivativeOf = std::conditional_t<sizeof(E) == 2, fp16, float>;

// ---- Forward. A thread takes W adjacent outputs, of `count` = N * H.

template <class F, int W, class Act, class E>
__global__ void activation_forward_kernel(Act* act, DerivativeOf<E>* derivatives, const E* pre, int64_t count,
                                          float act_scale) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    Span<W> x = load_span<W>(pre + at);
    [[maybe_unused]] Span<W> derivative;
#pragma unroll
    for (int i = 0; i < W; i++) {
        if constexpr (!F::invertible) derivative[i] = F::derivative(x[i]);
        x[i] = F::value(x[i]) * stored_scale<F, Act>(act_scale);
    }
    store_span(act + at, x);
    if constexpr (!F::invertible) {
        if (derivatives) store_span(derivatives + at, derivative);
    }
}

// act (N,H) = f(gate) * up, where a row of pre (N,2H) is H gates and then H ups.
template <class F, int W, class Act, class E>
__global__ void gated_forward_kernel(Act* act, DerivativeOf<E>* derivatives, const E* pre, int64_t count, int H,
                                     float act_scale) {
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const int64_t gates = at + at / H * H;
    Span<W> gate = load_span<W>(pre + gates), up = load_span<W>(pre + gates + H), out;
#pragma unroll
    for (int i = 0; i < W; i++) out[i] = F::value(gate[i]) * up[i] * stored_scale<F, Act>(act_scale);
    store_span(act + at, out);
    if (derivatives == nullptr) return;
#pragma unroll
    for (int i = 0; i < W; i++) {
        const float2 both = F::derivatives(gate[i], up[i]);
        gate[i] = both.x, up[i] = both.y;
    }
    store_span(derivatives + gates, gate);
    store_span(derivatives + gates + H, up);
}

// Act is E, or e4m3 if everything is aligned to packets. Unless it is invertible, an activation also fills any
// `derivatives`, which may be `pre` itself.
template <class Act, class E>
void activation_forward(Act* act, const E* pre, Activation activation, int64_t N, int H, cudaStream_t stream,
                        DerivativeOf<E>* derivatives = nullptr, float act_scale = 1.0f) {
    const auto run = [&](auto width) {
        constexpr int W = decltype(width)::value;
        const Launch how = thread_per_item(N * H / W, stream);
        with_activation(activation, [&](auto traits) {
            using F = ActivationFunctor<decltype(traits)::kind, E>;
            if constexpr (F::gated) {
                launch(gated_forward_kernel<F, W, Act, E>, how, act, derivatives, pre, N * H, H, act_scale);
            } else {
                launch(activation_forward_kernel<F, W, Act, E>, how, act, derivatives, pre, N * H, act_scale);
            }
        });
    };
    if constexpr (sizeof(Act) == 1) {
        run(std::integral_constant<int, 8>{});
    } else {
        with_span_width<E>(run, H, act, pre);
    }
}

// ---- Backward: `pre` is replaced by its gradient, or that goes to `dpre8` if everything is aligned to packets

template <int W, class E>
LLMC_DEVICE void store_gradient(E* pre, Fp8Out<e5m2> dpre8, int64_t index, const Span<W>& gradient) {
    if constexpr (W == 8) {
        if (dpre8.data) store_fp8x8(dpre8, index, gradient);
    }
    if (pre) store_span(pre + index, gradient);
}

// dpre = dact * f'(pre), as a source of values for add_column_sums, so that one pass also gives the bias gradient.
template <class F, class E>
struct ActivationGradient {
    E* pre;
    const E* dact;
    Fp8Out<e5m2> dpre8;
    Saved saved;

    template <int W>
    LLMC_DEVICE Span<W> derivatives(int64_t index) const {
        if (saved == Saved::Derivative) return load_span<W>(reinterpret_cast<const DerivativeOf<E>*>(pre) + index);
        Span<W> x = load_span<W>(pre + index);
#pragma unroll
        for (int i = 0; i < W; i++) x[i] = to_float(from_float<DerivativeOf<E>>(F::derivative(x[i])));
        return x;
    }

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        Span<W> gradient = load_span<W>(dact + index);
        const Span<W> derivative = derivatives<W>(index);
#pragma unroll
        for (int i = 0; i < W; i++) gradient[i] *= derivative[i];
        store_gradient(dpre8.data ? nullptr : pre, dpre8, index, gradient);
        return gradient;
    }
};

// The same for an invertible activation, where `pre` comes in holding dact.
template <class F, class E, class Act>
struct GradientFromOutput {
    E* pre;
    const Act* act;
    Fp8Out<e5m2> dpre8;

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        Span<W> gradient = load_span<W>(pre + index);
        const Span<W> stored = load_span<W>(act + index);
#pragma unroll
        for (int i = 0; i < W; i++) gradient[i] *= derivative_at_stored<F, Act>(stored[i]);
        store_gradient(dpre8.data ? nullptr : pre, dpre8, index, gradient);
        return gradient;
    }
};

template <class F, int W, class E>
__global__ void gated_backward_kernel(E* dpre, Fp8Out<e5m2> dpre8, const E* pre, const E* dact, int64_t count, int H,
                                      Saved saved) {
    using Derivative = DerivativeOf<E>;
    const int64_t at = global_thread() * W;
    if (at >= count) return;
    const int64_t gates = at + at / H * H;
    const auto load = [&](int64_t index) {
        return saved == Saved::Input ? load_span<W>(pre + index)
                                     : load_span<W>(reinterpret_cast<const Derivative*>(pre) + index);
    };
    Span<W> gate = load(gates), up = load(gates + H);
    const Span<W> dout = load_span<W>(dact + at);
#pragma unroll
    for (int i = 0; i < W; i++) {
        const float2 both = saved == Saved::Input ? F::derivatives(gate[i], up[i]) : float2{gate[i], up[i]};
        gate[i] = dout[i] * to_float(from_float<Derivative>(both.x));
        up[i] = dout[i] * to_float(from_float<Derivative>(both.y));
    }
    store_gradient(dpre, dpre8, gates, gate);
    store_gradient(dpre, dpre8, gates + H, up);
}

inline size_t activation_backward_workspace(int64_t N, int H) { return column_sums_workspace(N, 2 * H); }

// Adds the gradient's column sums to dbias, if there is one. `other` is
// dact. For an invertible activation it is `act`, in e4m3 if there is a dpre8, and dact is in `pre`.
template <class E>
void activation_backward(E* pre, float* dbias, const E* other, Activation activation, int64_t N, int H, void* workspace,
                         cudaStream_t stream, Fp8Out<e5m2> dpre8 = {}, Saved saved = Saved::Input) {
    const auto run = [&](auto width) {
        constexpr int W = decltype(width)::value;
        with_activation(activation, [&](auto traits) {
            using F = ActivationFunctor<decltype(traits)::kind, E>;
            if constexpr (F::gated) {
                E* dpre = dpre8.data && !dbias ? nullptr : pre;
                launch(gated_backward_kernel<F, W, E>, thread_per_item(N * H / W, stream), dpre, dpre8, pre, other,
                       N * H, H, saved);
                if (dbias) bias_backward(dbias, pre, N, 2 * H, workspace, stream);
            } else if constexpr (F::invertible) {
                if constexpr (W == 8) {
                    const GradientFromOutput<F, E, e4m3> in_fp8{pre, reinterpret_cast<const e4m3*>(other), dpre8};
                    if (dpre8.data) return add_column_sums<W>(dbias, in_fp8, N, H, workspace, stream);
                }
                add_column_sums<W>(dbias, GradientFromOutput<F, E, E>{pre, other, {}}, N, H, workspace, stream);
            } else {
                add_column_sums<W>(dbias, ActivationGradient<F, E>{pre, other, dpre8, saved}, N, H, workspace, stream);
            }
        });
    };
    with_span_width<E>(run, H, pre, other);
}

}  // namespace llmc::cuda
