// FP8: the two formats, the ops that write them, and the GEMMs that read them.
#include "llmc/ops/fp8.h"

#include "dev/test/ops/harness.h"

namespace llmc::test {
namespace {

constexpr float kGradientScale = 64;

template <class F>
std::vector<F> in_fp8(const std::vector<floatX>& values, float scale = 1) {
    std::vector<F> rounded;
    for (const floatX value : values) rounded.push_back(to_fp8<F>(scale * widen(value)));
    return rounded;
}

template <class F>
std::string bytes_of(const std::vector<F>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size()};
}

// The first `count` values of a floatX tensor that holds e4m3, or of an FP8 tensor, are `exact` rounded to F.
template <class F>
void expect_fp8(const char* what, const Block& got, int64_t count, int64_t period, const Reference& exact) {
    const std::string bytes = got.download();
    std::vector<Expected> want(period);
    parallel_for(period, 1 << 10, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) want[i] = exact(i);
    });
    for (int64_t i = 0; i < count; i++) {
        const auto [value, slack] = want[i % period];
        const float found = widen(F{static_cast<uint8_t>(bytes[i])});
        if (found >= widen(to_fp8<F>(value - slack)) && found <= widen(to_fp8<F>(value + slack))) continue;
        return expect(false,
                      format("%s[%lld] is %g, not %g within %g", what, static_cast<long long>(i), found, value, slack));
    }
}

// ---- The formats

template <class F>
void check_format(float least, uint8_t one) {
    expect(widen(F{1}) == least && widen(F{one}) == 1 && std::isnan(widen(to_fp8<F>(NAN))), "the landmarks are right");
    expect(widen(to_fp8<F>(-INFINITY)) == -F::kLargest, "infinity saturates");
    for (uint8_t bits = 0; widen(F{bits}) < F::kLargest; bits++) {
        const uint8_t next = bits + 1;
        const float low = widen(F{bits}), middle = (low + widen(F{next})) / 2;
        expect(low < middle && to_fp8<F>(low).bits == bits && to_fp8<F>(-low).bits == (bits | 0x80) &&
                   to_fp8<F>(std::nextafter(middle, 0.0f)).bits == bits && to_fp8<F>(middle).bits == (next & ~1) &&
                   to_fp8<F>(std::nextafter(middle, INFINITY)).bits == next,
               format("values around %g go to the nearest, and a tie to the even one", low));
    }
}

void check_cast() {
    std::vector<floatX> every;
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        const float value = widen(bf16{static_cast<uint16_t>(bits)});
        every.push_back(narrow<floatX>(std::isnan(value) ? 0 : value));
    }
    const Tensor<floatX> from(every);
    const Tensor<e5m2> to(from.size());
    cast_gradient({to.ptr(), kGradientScale}, from.ptr(), from.size());
    expect(to.download() == bytes_of(in_fp8<e5m2>(every, kGradientScale)), "every bf16 rounds as on the host");
}

// ---- GEMMs

struct Row {
    Kind kind;
    int N, C, OC;
    Activation activation = Activation::Gelu;
    bool biased = true;

    std::string name() const {
        return format("N%d_C%d_OC%d%s%s", N, C, OC,
                      is_gated(activation)              ? "_SwiGlu"
                      : activation == Activation::Relu2 ? "_Relu2"
                                                        : "",
                      biased ? "" : "_NoBias");
    }
};

// Tensor cores cut each FP8 term at about 2^-13 of the sum so far.
Expected fp8_sum(const Sum& sum) { return {sum.total, 0x1p-10 * sum.magnitude}; }

// The second of two layers, whose weights are far apart in size.
struct Layer {
    explicit Layer(const Row& row)
        : N(row.N),
          C(row.C),
          OC(row.OC),
          distinct(row.kind == Large ? 13 : N),
          weights(two_layers(OC * C, 3 / std::sqrt(static_cast<float>(C)))),
          bias(uniform(row.biased ? OC : 0)),
          rounded(weights.size()),
          transposed(weights.size()),
          unscales(int64_t{2} * kUnscaleStride),
          inp(in_fp8<e4m3>(uniform(distinct * C, 2)), N * C),
          dout(in_fp8<e5m2>(uniform(distinct * OC), kGradientScale), N * OC) {
        run_twice({&rounded, &transposed, &unscales}, [&] {
            round_to_e4m3(rounded.ptr(), transposed.ptr(), unscales.ptr(), weights.ptr(), 2, row.OC, row.C);
        });
        rounded.fetch(), transposed.fetch(), unscales.fetch();
    }

    static std::vector<floatX> two_layers(int64_t size, float radius) {
        std::vector<floatX> both = uniform(size, 1000);
        for (const floatX weight : uniform(size, radius)) both.push_back(weight);
        return both;
    }

    Linear linear() const {
        return {nullptr,
                bias.ptr(),
                static_cast<int>(OC),
                static_cast<int>(C),
                {},
                {rounded.ptr() + OC * C,
                 transposed.ptr() + OC * C,
                 unscales.ptr() + kUnscaleStride,
                 {dout.ptr(), kGradientScale}}};
    }
    const floatX* input() const { return reinterpret_cast<const floatX*>(inp.ptr()); }
    double weight(int64_t o, int64_t c) const { return rounded.at((OC + o) * C + c) * unscales.at(kUnscaleStride); }

    // The product may be rounded before the bias is added.
    Expected forward(int64_t i) const {
        Sum sum;
        for (int64_t c = 0; c < C; c++) sum.add(inp.at(i / OC * C + c) * weight(i % OC, c));
        const Expected product = test::rounded(fp8_sum(sum));
        return test::rounded({product.value + bias.at(i % OC), product.slack});
    }
    Expected backward(int64_t i) const {
        Sum sum;
        for (int64_t o = 0; o < OC; o++) sum.add(dout.at(i / C * OC + o) / kGradientScale * weight(o, i % C));
        return test::rounded(fp8_sum(sum));
    }

    const int64_t N, C, OC, distinct;
    const Tensor<floatX> weights, bias;
    Tensor<e4m3> rounded, transposed;
    Tensor<float> unscales;
    const Tensor<e4m3> inp;
    const Tensor<e5m2> dout;
};

void expect_rounded_weights(const Layer& layer) {
    const int64_t size = layer.OC * layer.C;
    for (int64_t l = 0; l < 2; l++) {
        const float unscale = layer.unscales.host[l * kUnscaleStride];
        double largest = 0;
        int64_t wrong = 0;
        for (int64_t i = 0; i < size; i++) {
            const float scaled = widen(layer.weights.host[l * size + i]) / unscale;
            const uint8_t want = to_fp8<e4m3>(scaled).bits;
            largest = std::max<double>(largest, std::abs(scaled));
            wrong += layer.rounded.host[l * size + i].bits != want;
            wrong += layer.transposed.host[l * size + i % layer.C * layer.OC + i / layer.C].bits != want;
        }
        expect(largest >= 128 && largest < 256 && std::exp2(std::ilogb(unscale)) == unscale,
               "the scale suits the weights");
        expect(wrong == 0, "both layouts hold the rounded weights");
    }
}

// Each factor's errors are about those of plain rounding, and over an octave of factors they cancel.
void check_dither(const Row& row) {
    constexpr int kFactors = 31;
    const int64_t size = int64_t{row.OC} * row.C;
    const Tensor<floatX> weights(uniform(size, 1.99f));
    Tensor<e4m3> rounded(size), transposed(size);
    Tensor<float> unscale(kUnscaleStride);
    std::vector<double> mean_errors(size);
    for (int step = 0; step < kFactors; step++) {
        const Tensor<float> factor(
            std::vector<float>{widen(narrow<bf16>(std::exp2(static_cast<float>(step) / kFactors)))});
        round_to_e4m3(rounded.ptr(), transposed.ptr(), unscale.ptr(), weights.ptr(), 1, row.OC, row.C, factor.ptr());
        rounded.fetch(), unscale.fetch();
        int64_t far = 0;
        for (int64_t i = 0; i < size; i++) {
            const double error = rounded.at(i) * unscale.at(0) - weights.at(i);
            far += std::abs(error) > std::abs(weights.at(i)) / 16 + 0x1p-10 * unscale.at(0);
            mean_errors[i] += error / kFactors;
        }
        expect(far == 0, "every weight is within half a step");
    }
    double dithered = 0, plain = 0;
    for (int64_t i = 0; i < size; i++) {
        dithered += std::pow(mean_errors[i], 2);
        plain += std::pow(widen(to_fp8<e4m3>(128 * widen(weights.host[i]))) / 128 - weights.at(i), 2);
    }
    expect(dithered < plain / 16, format("the mean of the roundings has %g of one's squared error", dithered / plain));
}

void check_products(const Row& row) {
    const Layer layer(row);
    expect_rounded_weights(layer);
    const Tensor<floatX> out(layer.N * row.OC), dinp(layer.N * row.C);
    run_twice({&out, &dinp}, [&] {
        matmul_forward(out.ptr(), layer.input(), layer.linear(), row.N);
        matmul_backward_input(dinp.ptr(), nullptr, layer.linear(), row.N);
    });
    expect_close("out", out, layer.distinct * row.OC, [&](int64_t i) { return layer.forward(i); });
    expect_close("dinp", dinp, layer.distinct * row.C, [&](int64_t i) { return layer.backward(i); });
}

void check_residual(const Row& row) {
    const Layer layer(row);
    const Tensor<floatX> residual(uniform(layer.distinct * row.OC, 4), layer.N * row.OC), sum(residual.size());
    run_twice({&sum}, [&] {
        expect(matmul_residual_forward(sum.ptr(), layer.input(), residual.ptr(), layer.linear(), row.N),
               "a GPU takes a product this large");
    });
    expect_close("sum", sum, layer.distinct * row.OC, [&](int64_t i) {
        const Expected product = layer.forward(i);
        return rounded({product.value + residual.at(i), product.slack});
    });
}

// The activations themselves are tested in floatX, so here their floatX ops are the reference.
void check_mlp_forward(const Row& row) {
    const Layer up(row);
    const int H = is_gated(row.activation) ? row.OC / 2 : row.OC;
    Tensor<floatX> pre(up.N * row.OC), act(up.N * H), again(act.size()), wide(act.size());
    run_twice({&act, &pre},
              [&] { matmul_activation_forward(act.ptr(), pre.ptr(), up.input(), up.linear(), row.activation, row.N); });
    expect_close("pre", pre, up.distinct * row.OC, [&](int64_t i) { return up.forward(i); });
    activation_forward(wide.ptr(), pre.ptr(), row.activation, row.N, H);
    wide.fetch(up.distinct * H);
    expect_fp8<e4m3>("act", act, act.size(), up.distinct * H, [&](int64_t i) {
        return rounded({wide.at(i) * fp8_scale_of(row.activation), 0});
    });
    activation_forward(again.ptr(), pre.ptr(), row.activation, row.N, H, true);
    expect(again.download() == act.download(), "activation_forward gives the same bits");
}

void check_mlp_backward(const Row& row) {
    const Layer down({row.kind, row.N, row.OC, row.C});
    const int64_t N = row.N, H = row.OC, width = is_gated(row.activation) ? 2 * H : H;
    const bool squared = row.activation == Activation::Relu2;  // its inputs then reach where e4m3 cuts it off
    const Tensor<floatX> pre(uniform(down.distinct * width, squared ? 100 : 4), N * width), spare(N * H);
    // The slopes, from a floatX layer whose every input gradient is 1.
    Tensor<floatX> slopes(pre.host);
    const Tensor<floatX> ones(std::vector<floatX>{narrow<floatX>(1)}, std::max(H, down.distinct));
    matmul_activation_backward(slopes.ptr(), nullptr, spare.ptr(), ones.ptr(), {ones.ptr(), nullptr, 1, row.OC, {}},
                               row.activation, down.distinct);
    slopes.fetch();
    activation_forward(spare.ptr(), pre.ptr(), row.activation, N, row.OC, true);
    const std::string stored = spare.download();
    for (size_t i = 0; squared && i < slopes.host.size(); i++) {
        const float act = widen(e4m3{static_cast<uint8_t>(stored[i])});
        slopes.host[i] = narrow<floatX>(act == e4m3::kLargest ? 0 : 2 * std::sqrt(act / fp8_scale_of(row.activation)));
    }
    const auto gradient = [&](int64_t i) {
        const Expected dact = down.backward(i / width * H + i % H);
        return rounded({dact.value * slopes.at(i), dact.slack * std::abs(slopes.at(i)) * (1 + kRound)});
    };

    const Tensor<e5m2> dpre(N * width);
    const Tensor<float> dbias(uniform<float>(row.biased ? width : 0));
    run_twice({&pre, &dpre, &dbias, &spare}, [&] {
        matmul_activation_backward(pre.ptr(), dbias.ptr(), spare.ptr(), nullptr, down.linear(), row.activation, N,
                                   {dpre.ptr(), 8});
    });
    expect_fp8<e5m2>("dpre", dpre, dpre.size(), down.distinct * width, [&](int64_t i) {
        const Expected want = gradient(i);
        return Expected{8 * want.value, 8 * want.slack};
    });
    expect_close("dbias", dbias, [&](int64_t c) {
        Expected sum{dbias.at(c), 1e-5};
        for (int64_t n = 0; n < down.distinct; n++) {
            const Expected term = rounded(gradient(n * width + c));
            const auto times = static_cast<double>(occurrences(n, down.distinct, N));
            sum = {sum.value + times * term.value, sum.slack + times * term.slack};
        }
        return sum;
    });
}

void check_saved_slope(const Row& row) {
    const int H = is_gated(row.activation) ? row.OC / 2 : row.OC;
    const Layer up(row), down({row.kind, row.N, H, row.C});
    const auto results = [&](Saved saved) {
        const Tensor<floatX> pre(up.N * row.OC), act(up.N * H);
        const Tensor<e5m2> dpre(pre.size());
        const Tensor<float> dbias(std::vector<float>(row.biased ? row.OC : 0, 1.0f));
        matmul_activation_forward(act.ptr(), pre.ptr(), up.input(), up.linear(), row.activation, row.N, saved);
        const std::string activations = act.download();
        matmul_activation_backward(pre.ptr(), dbias.ptr(), act.ptr(), nullptr, down.linear(), row.activation, row.N,
                                   {dpre.ptr(), 8}, saved);
        return activations + dpre.download() + dbias.download();
    };
    expect(results(Saved::Derivative) == results(Saved::Input), "the same bits whichever is saved");
}

// Rows do not repeat here, or the errors of a long sum would all point one way. Large results repeat their columns.
void check_backward_weight(const Row& row) {
    const int64_t N = row.N, C = row.C, OC = row.OC, kinds = row.kind == Large ? 23 : std::max(C, OC);
    const std::vector<e4m3> x = in_fp8<e4m3>(uniform(kinds * N, 2));
    const std::vector<e5m2> d = in_fp8<e5m2>(uniform(kinds * N), kGradientScale);
    const auto spread = [&](auto columns, int64_t width) {
        decltype(columns) rows(N * width);
        for (int64_t i = 0; i < N * width; i++) rows[i] = columns[i % width % kinds * N + i / width];
        return rows;
    };
    const Tensor<e4m3> inp(spread(x, C));
    const Tensor<e5m2> dout(spread(d, OC));
    std::vector<Sum> sums(kinds * kinds);
    for (int64_t i = 0; i < kinds * kinds; i++) {
        if (i / kinds >= OC || i % kinds >= C) continue;
        for (int64_t n = 0; n < N; n++)
            sums[i].add(widen(d[i / kinds * N + n]) * widen(x[i % kinds * N + n]) / kGradientScale);
    }
    for (const bool accumulate : {false, true}) {
        const auto dweight = accumulate ? Tensor<float>(uniform<float>(OC * C, 100)) : Tensor<float>(OC * C);
        const auto run = [&] {
            matmul_backward_weight(dweight.ptr(), nullptr, reinterpret_cast<const floatX*>(inp.ptr()), N, row.C, row.OC,
                                   accumulate, {dout.ptr(), kGradientScale});
        };
        accumulate ? run() : run_twice({&dweight}, run);
        expect_close("dweight", dweight, [&](int64_t i) {
            const Expected product = fp8_sum(sums[i / C % kinds * kinds + i % C % kinds]);
            return Expected{product.value + (accumulate ? dweight.at(i) : 0), product.slack + 1e-4};
        });
    }
}

// ---- Norms and attention, against their own floatX results

void check_norms(const Row& row) {
    const int64_t size = int64_t{row.N} * row.C;
    const Tensor<floatX> inp(uniform(size)), other(uniform(size)), weight(uniform(row.C, 3)), bias(uniform(row.C));
    Tensor<floatX> sum(size), wide(size), out(size), again(size), dinp(size);
    const Tensor<float> mean(row.N), rstd(row.N);
    const NormStats stats{mean.ptr(), rstd.ptr()};
    NormWeights norm{{}, weight.ptr(), bias.ptr()};
    fused_residual_forward(sum.ptr(), wide.ptr(), stats, inp.ptr(), other.ptr(), norm, row.N, row.C);
    wide.fetch();
    norm.e4m3_out = true;
    fused_residual_forward(sum.ptr(), out.ptr(), stats, inp.ptr(), other.ptr(), norm, row.N, row.C);
    expect_fp8<e4m3>("out", out, size, size, [&](int64_t i) { return rounded({wide.at(i), 0}); });
    layernorm_recompute(again.ptr(), stats, sum.ptr(), norm, row.N, row.C);
    expect(again.download() == out.download(), "layernorm_recompute gives the same bits");

    const Tensor<e5m2> dinp8(size);
    layernorm_backward(wide.ptr(), nullptr, nullptr, nullptr, inp.ptr(), other.ptr(), sum.ptr(), stats, norm, row.N,
                       row.C);
    layernorm_backward(dinp.ptr(), nullptr, nullptr, nullptr, inp.ptr(), other.ptr(), sum.ptr(), stats, norm, row.N,
                       row.C, {dinp8.ptr(), kGradientScale});
    expect(dinp.download() == wide.download(), "dinp is as without FP8");
    expect(dinp8.download() == bytes_of(in_fp8<e5m2>(dinp.fetch(), kGradientScale)), "dinp8 is dinp, rounded");
}

// N is the length of the sequences, C the head size and OC their count.
void check_attention(const Row& row) {
    const Heads heads{1, 1, row.C};
    const int B = row.OC, T = row.N;
    const Tensor<floatX> qkv(uniform(B * T * heads.qkv_width())), dout(uniform(B * T * row.C));
    Tensor<floatX> dqkv(qkv.size()), out(dout.size());
    const Tensor<e4m3> out8(out.size());
    const Tensor<e5m2> dqkv8(qkv.size());
    const Tensor<float> lse(int64_t{B} * T);
    attention_forward(out.ptr(), lse.ptr(), qkv.ptr(), heads, B, T, out8.ptr());
    expect(out8.download() == bytes_of(in_fp8<e4m3>(out.fetch())), "out8 is out, rounded");
    for (const Fp8Out<e5m2> to : {Fp8Out<e5m2>{dqkv8.ptr(), kGradientScale}, Fp8Out<e5m2>{}}) {
        attention_backward(dqkv.ptr(), nullptr, dout.ptr(), qkv.ptr(), out.ptr(), lse.ptr(), nullptr, heads, B, T, to);
    }
    expect(dqkv8.download() == bytes_of(in_fp8<e5m2>(dqkv.fetch(), kGradientScale)), "dqkv8 is dqkv, rounded");
}

const bool formats = [] {
    add_case("Fp8Format", "E4m3", Small, [] { check_format<e4m3>(0x1p-9f, 0x38); });
    add_case("Fp8Format", "E5m2", Small, [] { check_format<e5m2>(0x1p-16f, 0x3c); });
    add_case("Fp8Format", "Cast", Small, check_cast, Fp8);
    return true;
}();

// clang-format off
const bool products = add_rows("Fp8Products", check_products, Fp8, {
    {Small, 16, 16, 48},
    {Small, 144, 144, 32},
    {Large, 512, 768, 2304},
    {Large, 4096, 768, 2304},
    {Large, 4112, 3072, 784},
});
const bool dither = add_rows("Fp8Dither", check_dither, Fp8, {{Small, 0, 32, 32}, {Large, 0, 1024, 2064}});
const bool residual = add_rows("Fp8Residual", check_residual, Fp8, {{Large, 16400, 3072, 784}, {Large, 50000, 3072, 768}});
const std::initializer_list<Row> kMlps = {
    {Small, 16, 32, 64},
    {Small, 144, 144, 48},
    {Small, 16, 32, 96, Activation::SwiGlu},
    {Small, 144, 32, 608, Activation::SwiGlu, false},
    {Small, 16, 32, 64, Activation::Relu2},
    {Small, 272, 16, 304, Activation::Relu2, false},
    {Large, 16400, 768, 3072, Activation::Relu2, false},
    {Large, 16400, 576, 3072, Activation::SwiGlu, false},
    {Large, 4096, 768, 3072},
    {Large, 1008, 1600, 6400},
    {Large, 2048, 576, 3072, Activation::SwiGlu},
};
const bool mlp_forward = add_rows("Fp8MlpForward", check_mlp_forward, Fp8, kMlps);
const bool mlp_backward = add_rows("Fp8MlpBackward", check_mlp_backward, Fp8, kMlps);
const bool saved_slope = add_rows("Fp8SavedSlope", check_saved_slope, Fp8, kMlps);
const bool backward_weight = add_rows("Fp8BackwardWeight", check_backward_weight, Fp8, {
    {Small, 16, 32, 48},
    {Small, 528, 16, 144},
    {Small, 528, 48, 32},
    {Large, 4096, 768, 2304},
    {Large, 32768, 768, 3072},
    {Large, 16400, 3088, 784},
});
const bool norms = add_rows("Fp8Norms", check_norms, Fp8, {{Small, 5, 48, 0}, {Large, 4096, 768, 0}, {Large, 304, 8192, 0}});
const bool attention = add_rows("Fp8Attention", check_attention, Fp8, {
    {Small, 20, 32, 1},
    {Small, 20, 64, 3},
    {Large, 400, 64, 120},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
