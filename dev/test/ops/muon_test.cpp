// Muon against the same arithmetic in double precision. dev/test/python/test_muon.py holds it against PyTorch's.
#include "llmc/ops/muon.h"

#include "dev/test/ops/harness.h"

namespace llmc::test {
namespace {

constexpr uint32_t kRoundingSeed = 0x5EED1234u;
// As a share of the step. The iteration amplifies the rounding of small singular values up to 480 times, so these are
// measured, not derived: the small rows are off by up to 0.02 in bf16 and 1e-6 in fp32, and longer sums add to that.
constexpr double kOverallSlack = kHalf ? 0.06 : 1e-4, kElementSlack = 6 * kOverallSlack;

struct Shape {
    int64_t rows, cols, count;
};

struct Row {
    Kind kind;
    const char* label;
    std::vector<Shape> shapes;
    bool masters = true;
    StepTotals totals = {3, 0.5f};
    int64_t first = 0;  // where the optimizer's state starts
    float gradient_size = 1;
    MuonIteration iteration = MuonIteration::Jordan;

    std::string name() const { return label; }
};

using Matrix = std::vector<double>;

// (M,K) times (N,K)^T
Matrix times_transposed(const Matrix& a, const Matrix& b, int64_t K) {
    const auto M = static_cast<int64_t>(a.size()) / K, N = static_cast<int64_t>(b.size()) / K;
    Matrix out(M * N);
    parallel_for(M, 64, [&](int64_t begin, int64_t end) {
        for (int64_t at = begin * N; at < end * N; at++) {
            double sum = 0;
            for (int64_t k = 0, row = at / N * K, col = at % N * K; k < K; k++) sum += a[row + k] * b[col + k];
            out[at] = sum;
        }
    });
    return out;
}

Matrix transposed(const Matrix& x, int64_t rows, int64_t cols) {
    Matrix out(x.size());
    for (int64_t at = 0; at < rows * cols; at++) out[at % cols * rows + at / cols] = x[at];
    return out;
}

Matrix orthogonalised(Matrix x, int64_t rows, int64_t cols, MuonIteration iteration) {
    const int64_t side = std::min(rows, cols), length = std::max(rows, cols);
    if (rows > cols) x = transposed(x, rows, cols);
    const double norm = std::max(std::sqrt(times_transposed(x, x, rows * cols)[0]), 1e-7);
    for (double& value : x) value /= norm;
    for (int round = 0; round < 5; round++) {
        const Matrix gram = times_transposed(x, x, length);
        Matrix factor = times_transposed(gram, gram, side);
        const auto [a, b, c] = NewtonSchulz::of(iteration, round);
        for (int64_t i = 0; i < side * side; i++) factor[i] = c * factor[i] + b * gram[i];
        for (int64_t i = 0; i < side; i++) factor[i * side + i] += a;
        x = times_transposed(factor, transposed(x, side, length), side);
    }
    return rows > cols ? transposed(x, side, length) : x;
}

void check_muon(const Row& row) {
    constexpr int64_t kGap = 8;  // after each matrix, and not Muon's to touch
    std::vector<MatrixGroup> groups;
    int64_t count = row.first;
    for (const Shape& shape : row.shapes) {
        groups.push_back({shape.rows, shape.cols, {}});
        for (int i = 0; i < shape.count; i++, count += groups.back().size() + kGap)
            groups.back().offsets.push_back(count);
    }
    UpdateRule rule;
    rule.weight_decay = 0.2f;
    rule.muon_rate = 0.5f;
    rule.muon_momentum = 0.7f;
    const UpdateState state{rule, 1, 1, kRoundingSeed};
    const int64_t held = count - row.first;
    const Tensor<floatX> params(uniform(count, 0.05f)), spare(muon_spare(groups, row.iteration));
    const Tensor<float> grads(uniform<float>(count, row.gradient_size)),
        m(uniform<float>(held, 0.3f * row.gradient_size));
    Tensor<float> master(uniform<float>(row.masters ? held : 0, 0.05f));
    const auto state_there = device::make_array<UpdateState>(1);
    const auto totals_there = device::make_array<StepTotals>(1);
    device::upload(state_there.get(), &state, sizeof state);
    device::upload(totals_there.get(), &row.totals, sizeof row.totals);
    run_twice({&params, &master, &m}, [&] {
        muon_update({params.ptr(), master.ptr(), m.ptr(), nullptr, grads.ptr(), row.first}, groups, spare.ptr(),
                    state_there.get(), totals_there.get(), row.iteration);
    });

    std::vector<Expected> want_m(held), want_w(count);
    for (int64_t i = 0; i < held; i++) want_m[i] = {m.at(i), 0};
    for (int64_t i = 0; i < count; i++)
        want_w[i] = {row.masters && i >= row.first ? master.at(i - row.first) : params.at(i), 0};
    std::vector<bool> updated(count);
    if (!std::isfinite(row.totals.loss) || !std::isfinite(row.totals.grad_norm)) groups.clear();
    const double mu = rule.muon_momentum, share = (1 - mu) / std::max(1.0f, row.totals.grad_norm);
    master.fetch();
    double error_squares = 0, step_squares = 0;
    for (const MatrixGroup& group : groups) {
        const double rate = rule.muon_rate * std::sqrt(std::max(1.0, static_cast<double>(group.rows) / group.cols));
        const double typical = row.gradient_size > 0 ? rate / std::sqrt(std::max(group.rows, group.cols)) : 0;
        for (const int64_t offset : group.offsets) {
            Matrix x(group.size());
            for (int64_t i = 0, at = offset - row.first; i < group.size(); i++, at++) {
                want_m[at] = {mu * m.at(at) + share * grads.at(offset + i), 4 * kRoundFp32 * row.gradient_size};
                x[i] = mu * want_m[at].value + share * grads.at(offset + i);
            }
            x = orthogonalised(x, group.rows, group.cols, row.iteration);
            for (int64_t i = 0, at = offset; i < group.size(); i++, at++) {
                const double w = want_w[at].value * (1 - rule.muon_rate * rule.weight_decay) - rate * x[i];
                want_w[at] = {w, kElementSlack * typical + (row.masters ? 4 * kRoundFp32 : 2 * kRound) * std::abs(w)};
                updated[at] = true;
                if (!row.masters || typical == 0) continue;
                error_squares += std::pow(master.at(at - row.first) - w, 2);
                step_squares += std::pow(rate * x[i], 2);
            }
        }
    }
    expect(error_squares <= kOverallSlack * kOverallSlack * step_squares,
           format("the step is off by %g of its size", std::sqrt(error_squares / step_squares)));
    expect_close("m", m, [&](int64_t i) { return want_m[i]; });
    expect_close("master", master, [&](int64_t i) { return want_w[row.first + i]; });
    expect_close("params", params, [&](int64_t i) {
        if (!updated[i]) return Expected{params.at(i), 0};
        if (!row.masters) return want_w[i];
        return Expected{widen(round_stochastically<floatX>(master.host[i - row.first], kRoundingSeed, i)), 0};
    });
}

// The iteration acts on each singular value alone, and must take all but the tiniest to about 1.
const bool polynomials = [] {
    add_case("Muon", "Polynomials", Small, [] {
        for (const MuonIteration iteration : {MuonIteration::Jordan, MuonIteration::PolarExpress}) {
            for (double start = 0.002; start <= 1; start *= 1.05) {
                double x = start;
                for (int round = 0; round < NewtonSchulz::kRounds; round++) {
                    const auto [a, b, c] = NewtonSchulz::of(iteration, round);
                    x *= a + x * x * (b + c * x * x);
                }
                expect(x > 0.65 && x < 1.21, format("%g becomes %g", start, x));
            }
        }
    });
    return true;
}();

constexpr MuonIteration kPolar = MuonIteration::PolarExpress;
// clang-format off
const bool rows = add_rows("Muon", check_muon, {
    {Small, "WideTallAndSquare", {{16, 72, 2}, {72, 16, 2}, {24, 24, 1}}},
    {Small, "OddShapes", {{1, 1, 1}, {1, 9, 1}, {13, 7, 2}}},
    {Small, "SeveralBlocks", {{8, 1100, 1}}},
    {Small, "TwoBatches", {{2, 4, 65}}},
    {Small, "NoMasters", {{8, 24, 2}}, false},
    {Small, "Clipped", {{8, 24, 1}}, true, {3, 12}},
    {Small, "StateOfOneRank", {{8, 24, 2}}, true, {3, 0.5f}, 128},
    {Small, "StateFromAnOddPlace", {{8, 24, 1}}, true, {3, 0.5f}, 5},
    {Small, "ZeroGradient", {{8, 24, 1}}, true, {3, 0}, 0, 0},
    {Small, "TinyGradient", {{8, 24, 1}}, true, {3, 1e-6f}, 0, 1e-7f},  // below all that fp16 holds
    {Small, "NanLoss", {{8, 24, 1}}, true, {NAN, 0.5f}},
    {Small, "InfiniteNorm", {{8, 24, 1}}, false, {3, INFINITY}},
    {Small, "Polar", {{16, 72, 2}, {72, 16, 2}, {24, 24, 1}, {3, 7, 1}}, true, {3, 0.5f}, 0, 1, kPolar},
    {Small, "PolarZeroGradient", {{8, 24, 1}}, true, {3, 0}, 0, 0, kPolar},
    {Large, "Polar", {{512, 512, 2}, {2048, 512, 1}, {512, 2048, 1}}, true, {3, 0.5f}, 0, 1, kPolar},
    {Misaligned, "Wide", {{8, 16, 1}}},
    {Large, "Gpt2", {{768, 768, 2}, {3072, 768, 1}, {768, 3072, 1}}},
    {Large, "OddShapes", {{130, 515, 3}, {515, 130, 3}}},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
