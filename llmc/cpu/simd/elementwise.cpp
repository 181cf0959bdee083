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

// GELU's tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 2 * 0.7978845608028654, kGeluCubic = 2 * 0.7978845608028654 * 0.044715;

LLMC_INLINE Vec gelu_gate(Vec x) { return sigmoid(x * fma(x * x, splat(kGeluCubic), splat(kGeluLinear))); }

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

void gelu(float* act, const float* pre, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec x = load(pre + i, n);
        store(act + i, x * gelu_gate(x), n);
    });
}

void gelu_backward(float* pre, const float* dact, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec x = load(pre + i, n), gate = gelu_gate(x);
        const Vec inner_slope = fma(x * x, splat(3 * kGeluCubic), splat(kGeluLinear));
        store(pre + i, load(dact + i, n) * fma(x * gate * (1.0f - gate), inner_slope, gate), n);
    });
}

void swiglu(float* act, const float* gate, const float* up, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec x = load(gate + i, n);
        store(act + i, x * sigmoid(x) * load(up + i, n), n);
    });
}

void swiglu_backward(float* gate, float* up, const float* dact, int64_t count) {
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec x = load(gate + i, n), s = sigmoid(x), d = load(dact + i, n);
        store(gate + i, d * load(up + i, n) * fma(x * s, 1.0f - s, s), n);
        store(up + i, d * x * s, n);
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
