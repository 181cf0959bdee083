// The GEMMs of decoding on a GPU: a few rows by a read-only matrix, in each format, with the ops that are fused into
// them.
#include "dev/test/ops/harness.h"
#include "llmc/ops/residual.h"

namespace llmc::test {
namespace {

struct Row {
    Kind kind;
    int N, C, OC;
    WeightFormat weights = WeightFormat::Native;

    std::string name() const {
        return format("N%d_C%d_OC%d%s", N, C, OC,
                      weights == WeightFormat::Int8   ? "_Int8"
                      : weights == WeightFormat::Int4 ? "_Int4"
                                                      : "");
    }
};

// A quantised matrix is held to what it stands for, and that to the matrix that it came from.
struct Layer {
    explicit Layer(const Row& r)
        : row(r),
          weight(uniform(int64_t{r.OC} * r.C, 3 / std::sqrt(static_cast<float>(r.C)))),
          bias(uniform(r.N % 2 == 1 ? r.OC : 0)),
          inp(uniform(int64_t{r.N} * r.C)),
          linear{weight.ptr(), bias.ptr(), r.OC, r.C, pack_matrix(weight.ptr(), r.OC, r.C, r.weights), {}, true} {
        if (!linear.packed) return;
        const std::vector<floatX> original = weight.host;
        unpack_matrix(weight.ptr(), *linear.packed);
        weight.fetch();
        linear.weight = nullptr;
        double squares = 0, errors = 0;
        for (int64_t i = 0; i < weight.size(); i++) {
            squares += std::pow(widen(original[i]), 2), errors += std::pow(widen(original[i]) - weight.at(i), 2);
        }
        // Uniform values on a grid of n steps err by 1 / n of their deviation, and unpacking rounds them once more.
        // That is a mean, from which a sample strays by 0.63 / sqrt(its size). bf16's coarse rounding covers this.
        const double spread = kFp16 ? 4 * 0.63 / std::sqrt(static_cast<double>(weight.size())) : 0;
        const double bound = r.weights == WeightFormat::Int4 ? 1.0 / 15 : std::hypot((1 + spread) / 254, kRound);
        expect(std::sqrt(errors / squares) < bound,
               format("quantising errs by %g, within %g", std::sqrt(errors / squares), bound));
    }

    Expected product(int64_t i) const {
        Sum sum;
        sum.add(bias.at(i % row.OC));
        double squares = 0;
        for (int64_t c = 0; c < row.C; c++) {
            const double term = inp.at(i / row.OC * row.C + c) * weight.at(i % row.OC * row.C + c);
            sum.add(term), squares += term * term;
        }
        // int8 is multiplied before its scale, and so without the rounding that unpacking adds to each weight.
        const Expected exact = sum.in_fp32();
        return {exact.value, exact.slack + (row.weights == WeightFormat::Int8 ? 3 * kRound * std::sqrt(squares) : 0)};
    }

    const Row row;
    Tensor<floatX> weight, bias, inp;
    Linear linear;
};

void expect_like(const char* what, const Tensor<floatX>& got, Tensor<floatX>& want, double slack) {
    want.fetch();
    expect_close(what, got, [&](int64_t i) { return Expected{want.at(i), 2 * kRound * std::abs(want.at(i)) + slack}; });
}

// The fused ops are held to the separate ones, which have tests of their own, on the GEMM's result.
void check_fusions(const Layer& layer, const Tensor<floatX>& product) {
    const int N = layer.row.N, OC = layer.row.OC;
    for (const Activation activation : {Activation::Gelu, Activation::SwiGlu}) {
        const int H = is_gated(activation) ? OC / 2 : OC;
        Tensor<floatX> act(int64_t{N} * H), want(act.size()), pre(product.size());
        matmul_activation_forward(act.ptr(), pre.ptr(), layer.inp.ptr(), layer.linear, activation, N);
        activation_forward(want.ptr(), product.ptr(), activation, N, H);
        expect_like("act", act, want, 0);
    }

    const Tensor<floatX> before(uniform(product.size(), 2, 1)), gain(uniform(OC, 0.3f, 1)),
        shift(uniform(layer.bias.size()));
    const NormWeights norm{{shift.size() > 0 ? NormKind::Layer : NormKind::Rms}, gain.ptr(), shift.ptr()};
    Tensor<floatX> sum(product.size()), out(sum.size()), spare(sum.size()), want_sum(sum.size()), want_out(sum.size());
    const Tensor<float> mean(N), rstd(N);
    const Residual x = residual_forward(sum.ptr(), before.ptr(), layer.inp.ptr(), {layer.linear, {}, spare.ptr()}, N);
    layernorm_forward(out.ptr(), {mean.ptr(), rstd.ptr()}, x, norm, N, OC);
    fused_residual_forward(want_sum.ptr(), want_out.ptr(), {mean.ptr(), rstd.ptr()}, product.ptr(), before.ptr(), norm,
                           N, OC);
    expect(sum.download() == want_sum.download(), "the residual stream has the same bits");
    expect_like("the norm", out, want_out, 1e-5);

    for (const int HS : {8, 24, 64, 128}) {
        if (OC % HS != 0 || OC < 3 * HS) continue;
        const Heads heads{OC / HS - 2, 1, HS};
        const Tensor<float> table(uniform<float>(5 * heads.HS));
        const Tensor<int> positions(random_ids(N, 5));
        qkv_forward(out.ptr(), {}, layer.inp.ptr(), layer.linear, {table.ptr()}, positions.ptr(), heads, N, 1);
        device::copy(want_out.ptr(), product.ptr(), product.bytes());
        rope_forward(want_out.ptr(), table.ptr(), positions.ptr(), heads, N, 1);
        expect_like("qkv", out, want_out, 1e-5);
    }
}

void check_few_rows(const Row& row) {
    const Layer layer(row);
    const Tensor<floatX> out(int64_t{row.N} * row.OC);
    const Tensor<float> logits(out.size()), alone(row.OC);
    run_twice({&out, &logits}, [&] {
        matmul_forward(out.ptr(), layer.inp.ptr(), layer.linear, row.N);
        logits_forward(logits.ptr(), layer.inp.ptr(), layer.linear, row.N);
    });
    expect_close("out", out, [&](int64_t i) { return rounded(layer.product(i)); });
    expect_close("logits", logits, [&](int64_t i) { return layer.product(i); });
    if (row.N > 64) return;
    check_fusions(layer, out);
    logits_forward(alone.ptr(), layer.inp.ptr(), layer.linear, 1);
    expect(alone.download() == logits.download().substr(0, alone.bytes()), "a row alone gives the same bits");
}

// A long prompt takes the GEMMs of training, but need not keep the activation's input.
void check_many_rows(const Row& row) {
    const Layer layer(row);
    Linear trained = layer.linear;
    trained.read_only = false;
    const Tensor<floatX> pre(int64_t{row.N} * row.OC), act(pre.size() / 2), want(act.size());
    matmul_activation_forward(act.ptr(), pre.ptr(), layer.inp.ptr(), layer.linear, Activation::SwiGlu, row.N);
    matmul_activation_forward(want.ptr(), pre.ptr(), layer.inp.ptr(), trained, Activation::SwiGlu, row.N);
    expect(act.download() == want.download(), "the activation has the bits that training gives it");
}

// clang-format off
const bool many_rows = kHalf && add_rows("MatmulManyRows", check_many_rows, kFp16 ? CudaKernels : Ampere, {
    {Small, 130, 24, 272},
    {Large, 1090, 256, 4112},
});
const bool few_rows = kHalf && add_rows("MatmulFewRows", check_few_rows, kFp16 ? CudaKernels : Ampere, {
    {Small, 1, 8, 24},
    {Small, 7, 904, 32},
    {Small, 12, 136, 272},
    {Small, 31, 72, 24},
    {Small, 64, 200, 144},
    {Small, 2, 24, 1040},
    {Small, 37, 128, 192},
    {Small, 64, 64, 384},
    {Small, 3, 328, 144, WeightFormat::Int8},
    {Small, 40, 136, 32, WeightFormat::Int8},
    {Small, 8, 2120, 24, WeightFormat::Int4},
    {Small, 33, 264, 32, WeightFormat::Int4},
    {Small, 70, 40, 24, WeightFormat::Int4},
    {Small, 200, 40, 24, WeightFormat::Int8},
    {Large, 64, 2048, 3072},
    {Large, 33, 4096, 6144},
    {Large, 5, 960, 5120},
    {Large, 34, 128, 16400},
    {Large, 9, 8192, 2048},
    {Large, 16, 256, 49152, WeightFormat::Int8},
    {Large, 63, 4096, 1024, WeightFormat::Int4},
    {Large, 20, 960, 5120, WeightFormat::Int4},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
