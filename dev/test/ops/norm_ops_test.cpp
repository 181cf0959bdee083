// The four norm ops that the model calls. The norm family beneath them has deeper tests of its own.
#include "dev/test/ops/harness.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

constexpr NormKind Layer = NormKind::Layer, Rms = NormKind::Rms;
enum Form { Apart, InPlace, Bare };  // Bare: the backward pass without dresidual and dinp_sum

struct Row {
    Kind kind;
    NormKind norm;
    int N, C;
    Form form = Apart;

    int64_t distinct() const { return kind == Large ? 37 : N; }
    std::string name() const {
        const char* const form_names[] = {"", "_InPlace", "_Bare"};
        return format("%s_N%d_C%d%s", norm == Layer ? "Layer" : "Rms", N, C, form_names[form]);
    }
};

constexpr float kEps = 1e-3f;  // not the default, and large enough to show if it is ignored
constexpr double kFp32Slack = 32 * kRoundFp32;

struct Statistics {
    double mean, rstd;
};

std::vector<Statistics> statistics(const Row& row, const Tensor<floatX>& x) {
    std::vector<Statistics> all;
    for (int64_t n = 0; n < row.distinct(); n++) {
        double mean = 0, variance = 0;
        for (int c = 0; c < row.C && row.norm == Layer; c++) mean += x.at(n * row.C + c) / row.C;
        for (int c = 0; c < row.C; c++) variance += std::pow(x.at(n * row.C + c) - mean, 2) / row.C;
        all.push_back({mean, 1 / std::sqrt(variance + kEps)});
    }
    return all;
}

struct Norm {
    explicit Norm(const Row& r)
        : row(r), weight(uniform(r.C, 0.5f, 1)), bias(uniform(r.norm == Layer ? r.C : 0)), mean(r.N), rstd(r.N) {}

    NormWeights weights() const { return {{row.norm, kEps}, weight.ptr(), bias.ptr()}; }
    NormStats stats() const { return {mean.ptr(), rstd.ptr()}; }

    void expect_normalised(const Tensor<floatX>& out, const Tensor<floatX>& x) const {
        const std::vector<Statistics> want = statistics(row, x);
        const int64_t rows = row.distinct(), C = row.C;
        if (row.norm == Layer) {
            expect_close("mean", mean, rows, [&](int64_t n) { return Expected{want[n].mean, kFp32Slack}; });
        }
        expect_close("rstd", rstd, rows, [&](int64_t n) { return Expected{want[n].rstd, kFp32Slack * want[n].rstd}; });
        expect_close("out", out, rows * C, [&](int64_t i) {
            const auto [m, r] = want[i / C];
            return rounded({(x.at(i) - m) * r * weight.at(i % C) + bias.at(i % C), kFp32Slack * (2 + 2 * r)});
        });

        const Tensor<floatX> again(out.size());
        layernorm_recompute(again.ptr(), stats(), x.ptr(), weights(), row.N, row.C);
        expect(again.download() == out.download(), "layernorm_recompute gives the same bits");
    }

    const Row row;
    const Tensor<floatX> weight, bias;
    const Tensor<float> mean, rstd;
};

Tensor<floatX> random_rows(const Row& row, float centre = 0) {
    return Tensor<floatX>(uniform(row.distinct() * row.C, 1, centre), int64_t{row.N} * row.C);
}

void check_forward(const Row& row) {
    const Norm norm(row);
    const Tensor<floatX> inp = random_rows(row, 0.5f), out(inp.size());
    run_twice({&out, &norm.mean, &norm.rstd},
              [&] { layernorm_forward(out.ptr(), norm.stats(), inp.ptr(), norm.weights(), row.N, row.C); });
    norm.expect_normalised(out, inp);
}

void check_residual_forward(const Row& row) {
    const Norm norm(row);
    Tensor<floatX> inp = random_rows(row, 0.5f), residual = random_rows(row), own_sum(inp.size()), own_out(inp.size());
    Tensor<floatX>&sum = row.form == InPlace ? residual : own_sum, &out = row.form == InPlace ? inp : own_out;
    run_twice({&sum, &out, &norm.mean, &norm.rstd}, [&] {
        fused_residual_forward(sum.ptr(), out.ptr(), norm.stats(), inp.ptr(), residual.ptr(), norm.weights(), row.N,
                               row.C);
    });
    expect_close("sum", sum, row.distinct() * row.C, [&](int64_t i) {
        return Expected{widen(narrow<floatX>(static_cast<float>(inp.at(i) + residual.at(i)))), 0};
    });
    sum.fetch(row.distinct() * row.C);
    norm.expect_normalised(out, sum);
}

void check_backward(const Row& row) {
    const int64_t rows = row.distinct(), C = row.C;
    const Norm norm(row);
    const Tensor<floatX> inp = random_rows(row, 0.5f), dout = random_rows(row);
    Tensor<floatX> dresidual(uniform(rows * C), row.form == Bare ? 0 : inp.size()), own_dinp(inp.size());
    Tensor<floatX>& dinp = row.form == InPlace ? dresidual : own_dinp;
    const Tensor<float> dweight(uniform<float>(C)), dbias(uniform<float>(norm.bias.size()));
    const Tensor<float> dinp_sum(uniform<float>(row.form == Bare ? 0 : C));
    const auto out = device::make_array<floatX>(inp.size());
    layernorm_forward(out.get(), norm.stats(), inp.ptr(), norm.weights(), row.N, row.C);
    run_twice({&dinp, &dweight, &dbias, &dinp_sum}, [&] {
        layernorm_backward(dinp.ptr(), dweight.ptr(), dbias.ptr(), dinp_sum.ptr(), dout.ptr(), dresidual.ptr(),
                           inp.ptr(), norm.stats(), norm.weights(), row.N, row.C);
    });

    const std::vector<Statistics> stats = statistics(row, inp);
    const auto unit = [&](int64_t i) { return (inp.at(i) - stats[i / C].mean) * stats[i / C].rstd; };
    const auto dunit = [&](int64_t i) { return dout.at(i) * norm.weight.at(i % C); };
    std::vector<double> shift(rows), stretch(rows);  // the parts of dunit that the norm takes out
    for (int64_t i = 0; i < rows * C; i++) {
        if (row.norm == Layer) shift[i / C] += dunit(i) / C;
        stretch[i / C] += dunit(i) * unit(i) / C;
    }
    expect_close("dinp", dinp, rows * C, [&](int64_t i) {
        const double rstd = stats[i / C].rstd, own = rstd * (dunit(i) - shift[i / C] - unit(i) * stretch[i / C]);
        return rounded({own + dresidual.at(i), kFp32Slack * (1 + 2 * rstd)});
    });
    const auto column_sums = [&](const Tensor<float>& before, bool times_unit) {
        return [&, times_unit](int64_t c) {
            Sum sum;
            sum.add(before.at(c));
            for (int64_t n = 0; n < rows; n++) {
                sum.add(dout.at(n * C + c) * (times_unit ? unit(n * C + c) : 1), occurrences(n, rows, row.N));
            }
            return Expected{sum.total, sum.in_fp32().slack + kFp32Slack * row.N};
        };
    };
    expect_close("dweight", dweight, column_sums(dweight, true));
    expect_close("dbias", dbias, column_sums(dbias, false));
    expect_column_sums("dinp_sum", dinp_sum, dinp.fetch(rows * C), row.N);
}

// clang-format off
const bool forward = add_rows("NormForward", check_forward, {
    {Small, Layer, 1, 1},
    {Small, Layer, 7, 33},
    {Small, Layer, 9, 768},
    {Small, Rms, 9, 576},
    {Misaligned, Layer, 3, 64},
    {Large, Layer, 4096, 768},
});

const bool residual = add_rows("ResidualNormForward", check_residual_forward, {
    {Small, Layer, 7, 33},
    {Small, Layer, 9, 768, InPlace},
    {Small, Rms, 5, 1600},
    {Small, Rms, 9, 31, InPlace},
    {Misaligned, Layer, 3, 64},
    {Large, Layer, 4096, 768, InPlace},
});

const bool backward = add_rows("NormBackward", check_backward, {
    {Small, Layer, 7, 33},
    {Small, Layer, 70, 128, InPlace},
    {Small, Layer, 9, 768, Bare},
    {Small, Rms, 5, 1600, InPlace},
    {Small, Rms, 9, 31, Bare},
    {Misaligned, Layer, 3, 64},
    {Large, Layer, 4096, 768, InPlace},
    {Large, Rms, 4097, 576},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
