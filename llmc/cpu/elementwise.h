// The kernels that run along one row or vector on the calling thread, and the loops that share them out.
#pragma once

#include "llmc/cpu/isa.h"
#include "llmc/cpu/threads.h"
#include "llmc/ops/activation.h"

namespace llmc::cpu {

// Elements that are worth a task: a few microseconds from cache.
inline constexpr int64_t kTaskElements = 1 << 14;

// Calls body(row) for each of N rows of this width, on all threads.
template <class Body>
void parallel_rows(int64_t N, int64_t width, const Body& body) {
    parallel_chunks(N, ceil_div(kTaskElements, width), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; row++) body(row);
    });
}

// Adds the column sums of values (N,C) to sums (C), if that is given, on all threads.
void add_column_sums(float* sums, const float* values, int64_t N, int C);

// One step's constants: m = beta1 * m + (1 - beta1) * clip * g, and so on.
struct AdamStep {
    float clip, beta1, beta2, correction1, correction2, eps, learning_rate, decay;
};

// On all threads.
float l2_norm(const float* values, int64_t count);

// An output may be one of the inputs.
// clang-format off
LLMC_PER_ISA(
    void add(float* out, const float* a, const float* b, int64_t count);
    void sum_columns(float* sums, const float* values, int64_t N, int C);
    float sum_of_squares(const float* values, int64_t count);
    float max_of(const float* values, int64_t count);  // ignores NaN
    // Returns the sum of exp((values - shift) * scale), and stores the terms if `out` is given.
    float sum_of_exp(float* out, const float* values, float shift, float scale, int64_t count);
    void scale_by(float* values, float factor, int64_t count);
    // In place: cap * tanh(value / cap). `slopes`, if given, gets the derivatives.
    void soft_cap(float* values, float* slopes, float cap, int64_t count);
    // values = alpha * values + beta * addend
    void blend(float* values, float alpha, const float* addend, float beta, int64_t count);
    void multiply_by(float* values, const float* factors, int64_t count);

    // Of `count` adjacent hidden units in a row of H. If the activation is gated, `pre` has their gates, and their
    // `up` inputs lie H further on. The backward pass replaces `pre` with its gradient.
    void activate(Activation activation, float* act, const float* pre, int H, int64_t count);
    void activate_backward(Activation activation, float* pre, const float* dact, int H, int64_t count);
    // Rotates adjacent heads by one row of a RoPE table: forwards if `direction` is 1, back if it is -1.
    void rotate_heads(float* heads, int count, int HS, const float* angles, float direction);
    // RMSNorm's gradient for one head, in place, where its normalised values were unit * unit_scale.
    void normalise_head_backward(float* grad, const float* unit, float unit_scale, float rstd, int HS);

    void adamw(float* params, float* m, float* v, const float* grads, const AdamStep& step, int64_t count);
)
// clang-format on

}  // namespace llmc::cpu
