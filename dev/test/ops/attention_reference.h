// Attention in double precision, one query at a time, with the error that a right kernel may have.
//
// A kernel may round probabilities and their gradients to floatX before it multiplies by them. Its error in a row is
// then a sum of independent terms, so the slack is the root of their squares, times the bound on what they multiply.
#pragma once

#include "dev/test/ops/harness.h"

namespace llmc::test {

// `count` rows of HS values, whose magnitudes are at most `bound`.
struct HeadRows {
    HeadRows(const floatX* first, int64_t stride, int count, int head_size);
    const double* operator[](int64_t i) const { return &values[i * HS]; }

    int HS;
    std::vector<double> values;
    double bound = 0;
};

// Rows of weighted sums of HeadRows.
struct Blend {
    Blend(int count, int head_size) : HS(head_size), values(int64_t{count} * HS), variance(count) {}
    void add(int64_t row, double weight, double weight_error, const HeadRows& rows, int64_t index);
    Expected at(int64_t row, int d) const { return {values[row * HS + d], std::sqrt(variance[row])}; }

    int HS;
    std::vector<double> values, variance;
};

struct Softmax {
    // Over keys `first` to `position`. Earlier ones have a probability of 0.
    Softmax(const double* query, const HeadRows& keys, int position, double alibi_slope, int first = 0);
    void blend(Blend& out, int64_t row, const HeadRows& values) const;

    std::vector<double> p;
    Expected lse;  // its slack is also the relative error of each p in fp32
};

struct HeadGradients {
    Blend &dquery, &dkeys, &dvalues;
};

// Adds what query `t` contributes. `out` is the forward result as it was stored.
void attend_backward(const HeadGradients& gradients, const Softmax& softmax, int t, const HeadRows& queries,
                     const HeadRows& keys, const HeadRows& values, const HeadRows& dout, const HeadRows& out);

// ALiBi's usual slopes, from 2^(-8 / NH) down to 2^-8.
std::vector<float> alibi_slopes(int NH);

}  // namespace llmc::test
