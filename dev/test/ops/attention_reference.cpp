// See attention_reference.h.
#include "dev/test/ops/attention_reference.h"

namespace llmc::test {
namespace {

// Twice the largest error of one rounding is eight deviations of a sum of many.
constexpr double kOperandSlack = 2 * kRound;

// The same for a subnormal operand. One that the mask hides is exactly 0.
double underflow(double operand) { return std::min(2 * kUnderflow, std::abs(operand)); }

double dot(const double* a, const double* b, int count) {
    double lanes[4] = {};  // independent sums, for speed
    int i = 0;
    for (; i + 4 <= count; i += 4) {
        for (int lane = 0; lane < 4; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    }
    for (; i < count; i++) lanes[0] += a[i] * b[i];
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

}  // namespace

HeadRows::HeadRows(const floatX* first, int64_t stride, int count, int head_size) : HS(head_size) {
    values.reserve(int64_t{count} * HS);
    for (int64_t i = 0; i < count; i++) {
        for (int d = 0; d < HS; d++) {
            values.push_back(widen(first[i * stride + d]));
            bound = std::max(bound, std::abs(values.back()));
        }
    }
}

void Blend::add(int64_t row, double weight, double weight_error, const HeadRows& rows, int64_t index) {
    double* to = &values[row * HS];
    const double* from = rows[index];
    for (int d = 0; d < HS; d++) to[d] += weight * from[d];
    variance[row] += weight_error * rows.bound * weight_error * rows.bound;
}

Softmax::Softmax(const double* query, const HeadRows& keys, int position, double alibi_slope, int first)
    : p(position + 1, -INFINITY) {
    const double scale = 1 / std::sqrt(keys.HS);
    for (int j = first; j <= position; j++) p[j] = scale * dot(query, keys[j], keys.HS) + alibi_slope * (j - position);
    const double top = *std::max_element(p.begin(), p.end());
    double total = 0;
    for (double& score : p) total += score = std::exp(score - top);
    for (double& weight : p) weight /= total;
    const double score_size = scale * std::sqrt(dot(query, query, keys.HS)) * keys.bound + std::abs(top);
    lse = {top + std::log(total), kRoundFp32 * (64 + 32 * score_size + 4 * alibi_slope * position)};
}

void Softmax::blend(Blend& out, int64_t row, const HeadRows& values) const {
    for (size_t j = 0; j < p.size(); j++)
        out.add(row, p[j], p[j] * (kOperandSlack + lse.slack) + underflow(p[j]), values, j);
}

void attend_backward(const HeadGradients& gradients, const Softmax& softmax, int t, const HeadRows& queries,
                     const HeadRows& keys, const HeadRows& values, const HeadRows& dout, const HeadRows& out) {
    const int HS = keys.HS;
    const std::vector<double>& p = softmax.p;
    std::vector<double> dp(p.size());
    for (int j = 0; j <= t; j++) dp[j] = dot(dout[t], values[j], HS);
    // A kernel may take the mean of dp from the stored `out` or from the probabilities.
    const double mean_dp = dot(dout[t], out[t], HS), scale = 1 / std::sqrt(HS);
    const double dp_error = 3 * std::abs(mean_dp - dot(p.data(), dp.data(), t + 1)) +
                            16 * kRoundFp32 * std::sqrt(HS) * dout.bound * values.bound;
    const double p_error = kOperandSlack + softmax.lse.slack;
    for (int j = 0; j <= t; j++) {
        const double dscore = scale * p[j] * (dp[j] - mean_dp);
        const double error = 1.5 * p_error * std::abs(dscore) + scale * (p[j] * dp_error + underflow(dscore / scale));
        gradients.dquery.add(t, dscore, error, keys, j);
        gradients.dkeys.add(j, dscore, error, queries, t);
        gradients.dvalues.add(j, p[j], p[j] * p_error + underflow(p[j]), dout, t);
    }
}

std::vector<float> alibi_slopes(int NH) {
    std::vector<float> slopes(NH);
    for (int h = 0; h < NH; h++) slopes[h] = static_cast<float>(std::exp2(-8.0 * (h + 1) / NH));
    return slopes;
}

}  // namespace llmc::test
