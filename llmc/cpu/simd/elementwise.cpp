// Sums, activations, RoPE and AdamW along one row or vector.
#include "llmc/cpu/elementwise.h"

#include "llmc/cpu/simd/subnormals.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

// Folds term(i, n) over [0, count) in four independent chains.
template <class Term, class Combine>
__attribute__((flatten)) LLMC_INLINE float fold(int64_t count, float start, Term term, Combine combine) {
    Vec chains[4] = {splat(start), splat(start), splat(start), splat(start)};
    int64_t i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
        _Pragma("GCC unroll 4") for (int c = 0; c < 4; c++) chains[c] =
            combine(term(i + c * kLanes, kLanes), chains[c]);
    }
    for (; i < count; i += kLanes) {
        const int n = static_cast<int>(min<int64_t>(kLanes, count - i));
        chains[0] = combine(keep_first(term(i, n), n, start), chains[0]);
    }
    return reduce(combine(combine(chains[0], chains[1]), combine(chains[2], chains[3])), combine);
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };

// ---- The activations

// value(x) is f(x) and derivative(x) is f'(x). A gated activation has two inputs, so in place of `derivative` it has
// `backward`, which replaces both with their gradients. llmc/ops/activation.h says how to add one.
template <Activation kKind>
struct ActivationFunctor;

// GELU's tanh form is x * sigmoid(u), where u = kLinear * x + kCubic * x^3.
template <>
struct ActivationFunctor<Activation::Gelu> : ActivationTraits<Activation::Gelu> {
    static constexpr float kLinear = 2 * 0.7978845608028654, kCubic = 2 * 0.7978845608028654 * 0.044715;

    static LLMC_INLINE Vec sigmoid_of_u(Vec x) { return sigmoid(x * fma(x * x, splat(kCubic), splat(kLinear))); }

    static LLMC_INLINE Vec value(Vec x) { return x * sigmoid_of_u(x); }
    static LLMC_INLINE Vec derivative(Vec x) {
        const Vec s = sigmoid_of_u(x), du = fma(x * x, splat(3 * kCubic), splat(kLinear));
        return fma(x * s * (1.0f - s), du, s);
    }
};

// SwiGLU's gate is SiLU: x * sigmoid(x).
template <>
struct ActivationFunctor<Activation::SwiGlu> : ActivationTraits<Activation::SwiGlu> {
    static LLMC_INLINE Vec value(Vec x) { return x * sigmoid(x); }

    // dgate = dact * up * f'(gate), and dup = dact * f(gate).
    static LLMC_INLINE void backward(Vec dact, Vec& gate, Vec& up) {
        const Vec x = gate, s = sigmoid(x);
        gate = dact * up * fma(x * s, 1.0f - s, s);
        up = dact * x * s;
    }
};

template <>
struct ActivationFunctor<Activation::Relu2> : ActivationTraits<Activation::Relu2> {
    static LLMC_INLINE Vec value(Vec x) { return x < 0.0f ? Vec{} : x * x; }
    static LLMC_INLINE Vec derivative(Vec x) { return x < 0.0f ? Vec{} : x + x; }
};

template <class F>
void activate_with(float* act, const float* pre, int H, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec value = F::value(load(pre + i, n));
        store(act + i, F::gated ? value * load(pre + H + i, n) : value, n);
    });
}

template <class F>
void activate_backward_with(float* pre, const float* dact, int H, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        if constexpr (F::gated) {
            Vec gate = load(pre + i, n), up = load(pre + H + i, n);
            F::backward(load(dact + i, n), gate, up);
            store(pre + i, gate, n);
            store(pre + H + i, up, n);
        } else {
            store(pre + i, load(dact + i, n) * F::derivative(load(pre + i, n)), n);
        }
    });
}

}  // namespace

void add(float* out, const float* a, const float* b, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) { store(out + i, load(a + i, n) + load(b + i, n), n); });
}

void sum_columns(float* sums, const float* values, int64_t N, int C) {
    memcpy(sums, values, C * sizeof(float));
    for (int64_t row = 1; row < N; row++) add(sums, sums, values + row * C, C);
}

float sum_of_squares(const float* values, int64_t count) {
    const FlushSubnormals flush;
    const auto square = [&](int64_t i, int n) { return load(values + i, n) * load(values + i, n); };
    return fold(count, 0, square, kPlus);
}

float max_of(const float* values, int64_t count) {
    const auto value = [&](int64_t i, int n) { return load(values + i, n); };
    return fold(count, -__builtin_inff(), value, [](auto a, auto b) { return max(a, b); });
}

float sum_of_exp(float* out, const float* values, float shift, float scale, int64_t count) {
    const auto term = [&](int64_t i, int n) {
        const Vec power = exp((load(values + i, n) - shift) * scale);
        if (out) store(out + i, power, n);
        return power;
    };
    return fold(count, 0, term, kPlus);
}

void scale_by(float* values, float factor, int64_t count) {
    const FlushSubnormals flush;
    for_each_vector(count, [&](int64_t i, int n) { store(values + i, load(values + i, n) * factor, n); });
}

void soft_cap(float* values, float* slopes, float cap, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec tanh = fma(sigmoid(load(values + i, n) * (2 / cap)), splat(2), splat(-1));
        store(values + i, tanh * cap, n);
        if (slopes) store(slopes + i, fma(-tanh, tanh, splat(1)), n);
    });
}

void blend(float* values, float alpha, const float* addend, float beta, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        store(values + i, load(values + i, n) * alpha + load(addend + i, n) * beta, n);
    });
}

void multiply_by(float* values, const float* factors, int64_t count) {
    const FlushSubnormals flush;
    for_each_vector(count, [&](int64_t i, int n) { store(values + i, load(values + i, n) * load(factors + i, n), n); });
}

void activate(Activation activation, float* act, const float* pre, int H, int64_t count) {
    with_activation(activation,
                    [&](auto traits) { activate_with<ActivationFunctor<decltype(traits)::kind>>(act, pre, H, count); });
}

void activate_backward(Activation activation, float* pre, const float* dact, int H, int64_t count) {
    with_activation(activation, [&](auto traits) {
        activate_backward_with<ActivationFunctor<decltype(traits)::kind>>(pre, dact, H, count);
    });
}

void rotate_heads(float* heads, int count, int HS, const float* angles, float direction) {
    const int half = HS / 2;
    for (float* head = heads; head < heads + count * HS; head += HS) {
        for_each_vector(half, [&](int64_t i, int n) {
            const Vec cos = load(angles + i, n), sin = load(angles + half + i, n) * direction;
            const Vec x = load(head + i, n), y = load(head + half + i, n);
            store(head + i, x * cos - y * sin, n);
            store(head + half + i, y * cos + x * sin, n);
        });
    }
}

void normalise_head_backward(float* grad, const float* unit, float unit_scale, float rstd, int HS) {
    const auto product = [&](int64_t i, int n) { return load(grad + i, n) * load(unit + i, n); };
    const Vec along = splat(-fold(HS, 0, product, kPlus) * unit_scale * unit_scale / static_cast<float>(HS));
    for_each_vector(
        HS, [&](int64_t i, int n) { store(grad + i, fma(load(unit + i, n), along, load(grad + i, n)) * rstd, n); });
}

void adamw(float* params, float* m, float* v, const float* grads, const AdamStep& step, int64_t count) {
    const FlushSubnormals flush;
    const AdamStep s = step;
    const float unbias1 = 1 / s.correction1, unbias2 = 1 / s.correction2;
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec g = load(grads + i, n) * s.clip, w = load(params + i, n);
        const Vec mean = fma(load(m + i, n), splat(s.beta1), (1 - s.beta1) * g);
        const Vec square = fma(load(v + i, n), splat(s.beta2), (1 - s.beta2) * g * g);
        const Vec direction = fma(w, splat(s.decay), mean * unbias1 / (sqrt(square * unbias2) + s.eps));
        store(m + i, mean, n);
        store(v + i, square, n);
        store(params + i, fma(direction, splat(-s.learning_rate), w), n);
    });
}

}  // namespace llmc::cpu::LLMC_ISA
