// The GEMMs, alone and fused with the MLP's activation.
#include "dev/test/ops/harness.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

constexpr Activation Gelu = Activation::Gelu, SwiGlu = Activation::SwiGlu, Relu2 = Activation::Relu2;
enum Bias { NoBias, WithBias };

// The relative error allowed in tanh and the logistic function. With bf16 results, the GPU's quick tanh will do.
constexpr double kFunctionSlack = kHalf ? 0x1p-11 : 1e-6;

// A (OC,C) layer and N rows of input.
struct Layer {
    Layer(Kind kind, int64_t rows, int inputs, int outputs, Bias with_bias)
        : N(rows),
          C(inputs),
          OC(outputs),
          distinct(kind == Large ? std::min<int64_t>(N, 13) : N),
          weight(uniform(OC * C, 3 / std::sqrt(static_cast<float>(C)))),
          bias(uniform(with_bias == WithBias ? OC : 0)) {}

    Linear linear() const { return {weight.ptr(), bias.ptr(), static_cast<int>(OC), static_cast<int>(C), packed}; }
    Tensor<floatX> random_rows(int64_t width, float radius = 1) const {
        return Tensor<floatX>(uniform(distinct * width, radius), N * width);
    }
    // Element i of inp * weight^T + bias.
    Expected forward(const Tensor<floatX>& inp, int64_t i) const {
        const floatX *x = &inp.host[i / OC * C], *w = &weight.host[i % OC * C];
        Sum sum;
        sum.add(bias.at(i % OC));
        for (int64_t c = 0; c < C; c++) sum.add(double{widen(x[c])} * widen(w[c]));
        return sum.in_fp32();
    }
    // Element i of dout * weight.
    Expected backward(const Tensor<floatX>& dout, int64_t i) const {
        const floatX *d = &dout.host[i / C * OC], *w = &weight.host[i % C];
        Sum sum;
        for (int64_t o = 0; o < OC; o++) sum.add(double{widen(d[o])} * widen(w[o * C]));
        return sum.in_fp32();
    }

    const int64_t N, C, OC, distinct;
    Tensor<floatX> weight, bias;
    std::shared_ptr<const PackedMatrix> packed;
};

// ---- Plain GEMMs

struct Row {
    Kind kind;
    int N, C, OC;
    Bias bias = WithBias;

    std::string name() const { return format("N%d_C%d_OC%d%s", N, C, OC, bias == WithBias ? "" : "_NoBias"); }
};

void expect_forward(const Layer& layer, double quantisation_slack = 0) {
    const Tensor<floatX> inp = layer.random_rows(layer.C), out(layer.N * layer.OC);
    const Tensor<float> logits(out.size());
    run_twice({&out, &logits}, [&] {
        matmul_forward(out.ptr(), inp.ptr(), layer.linear(), layer.N);
        logits_forward(logits.ptr(), inp.ptr(), layer.linear(), layer.N);
    });
    std::vector<Expected> want(layer.distinct * layer.OC);
    parallel_for(want.size(), 1 << 10, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
            want[i] = layer.forward(inp, i);
            want[i].slack += quantisation_slack;
        }
    });
    expect_close("out", out, want.size(), [&](int64_t i) { return rounded(want[i]); });
    expect_close("logits", logits, want.size(), [&](int64_t i) { return want[i]; });
}

// While SMs are shared, Hopper's GEMM draws its tiles from a counter, which each launch must leave at zero.
void check_dynamic_tiles(const Row& row) {
    const Layer layer(row.kind, row.N, row.C, row.OC, row.bias);
    const Tensor<floatX> dout = layer.random_rows(row.OC), saved = layer.random_rows(row.C), pre(saved.size()),
                         spare(saved.size());
    const auto run = [&] {
        device::copy(pre.ptr(), saved.ptr(), saved.bytes());
        matmul_activation_backward(pre.ptr(), nullptr, spare.ptr(), dout.ptr(), layer.linear(), Activation::Gelu,
                                   row.N);
    };
    run();
    const std::string alone = pre.download();
    device::share_processors(true);
    run_twice({&pre}, run);
    device::share_processors(false);
    expect(pre.download() == alone, "the schedule changes no bit");
}
const bool dynamic_tiles = kHalf && add_rows("MatmulDynamicTiles", check_dynamic_tiles, CudaKernels,
                                             {{Small, 1030, 8, 256}, {Large, 40000, 1024, 768}});

void check_forward(const Row& row) { expect_forward(Layer(row.kind, row.N, row.C, row.OC, row.bias)); }

// Within a graph, where a GPU autotunes its GEMMs, and so twice over with the same bits as before it.
void check_residual(const Row& row) {
    const Layer layer(row.kind, row.N, row.C, row.OC, row.bias);
    const Tensor<floatX> inp = layer.random_rows(row.C), residual = layer.random_rows(row.OC, 4), sum(residual.size());
    bool done = false;
    const auto run = [&] {
        done = matmul_residual_forward(sum.ptr(), inp.ptr(), residual.ptr(), layer.linear(), row.N);
    };
    run();
    expect(done == (device::info().backend == "cuda" && int64_t{row.N} * row.OC >= int64_t{device::info().processors}
                                                                                       << 16),
           "a GPU takes it, if it is large");
    if (!done) return;
    const std::string untuned = sum.download();
    device::Graph graph;
    run_twice({&sum}, [&] { graph.run(run); });
    expect(sum.download() == untuned, "tuning changes no bit");
    expect_close("sum", sum, layer.distinct * row.OC, [&](int64_t i) {
        const Expected product = rounded(layer.forward(inp, i));
        return rounded({product.value + residual.at(i), product.slack});
    });
}

void check_backward_input(const Row& row) {
    const Layer layer(row.kind, row.N, row.C, row.OC, row.bias);
    const Tensor<floatX> dout = layer.random_rows(row.OC), dinp(layer.N * row.C);
    run_twice({&dinp}, [&] { matmul_backward_input(dinp.ptr(), dout.ptr(), layer.linear(), row.N); });
    expect_close("dinp", dinp, layer.distinct * row.C, [&](int64_t i) { return rounded(layer.backward(dout, i)); });
}

void check_backward_weight(const Row& row) {
    const int64_t N = row.N, C = row.C, OC = row.OC, distinct = row.kind == Large ? 5 : N;
    const Tensor<floatX> inp(uniform(distinct * C), N * C), dout(uniform(distinct * OC), N * OC);
    for (const bool accumulate : {false, true}) {
        if (accumulate && OC * C > 1 << 24) continue;
        const auto dweight = accumulate ? Tensor<float>(uniform<float>(OC * C, 8)) : Tensor<float>(OC * C);
        run_twice({&dweight},
                  [&] { matmul_backward_weight(dweight.ptr(), dout.ptr(), inp.ptr(), N, row.C, row.OC, accumulate); });
        std::vector<double> times(distinct);
        for (int64_t n = 0; n < distinct; n++) times[n] = occurrences(n, distinct, N);
        expect_close(accumulate ? "dweight, accumulated," : "dweight", dweight, [&](int64_t i) {
            const int64_t o = i / C, c = i % C;
            Sum sum;
            if (accumulate) sum.add(dweight.at(i));
            for (int64_t n = 0; n < distinct; n++) sum.add(dout.at(n * OC + o) * inp.at(n * C + c), times[n]);
            return sum.in_fp32();
        });
    }
}

// Gives the layer the weights that its 4-bit matrix stands for, which multiplying the identity reveals.
void take_int4_weights(Layer& layer) {
    const int64_t C = layer.C, OC = layer.OC;
    std::vector<floatX> identity(C * C);
    for (int64_t c = 0; c < C; c++) identity[c * C + c] = narrow<floatX>(1);
    const Tensor<floatX> inp(identity);
    const Tensor<float> out(C * OC);
    Linear linear = layer.linear();
    linear.bias = nullptr;
    logits_forward(out.ptr(), inp.ptr(), linear, C);
    std::vector<float> held(C * OC);
    device::download(held.data(), out.ptr(), held.size() * sizeof(float));
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < OC * C; i++) {
        const float rounded_weight = held[i % C * OC + i / C];
        errors += std::pow(rounded_weight - layer.weight.at(i), 2);
        squares += std::pow(layer.weight.at(i), 2);
        layer.weight.host[i] = narrow<floatX>(rounded_weight);
    }
    // Rounding uniform values to n even levels gives a relative error of 1 / n. A grid with a zero has 15 to spare.
    expect(std::sqrt(errors / squares) < 1.0 / 15,
           format("int4 has a relative error of %g", std::sqrt(errors / squares)));
}

// Column c of a matrix is its product with unit vector c. A sum's terms are as large as the largest weights.
void expect_unpacks(const Layer& layer, const Row& row) {
    const int64_t C = row.C, OC = row.OC, rows = std::min<int64_t>(C, 5);
    const auto column = [&](int64_t n) { return rows == 1 ? 0 : n * (C - 1) / (rows - 1); };
    std::vector<floatX> units(rows * C, narrow<floatX>(0));
    for (int64_t n = 0; n < rows; n++) units[n * C + column(n)] = narrow<floatX>(1);
    Tensor<floatX> inp(units), unpacked(OC * C), out(rows * OC);
    run_twice({&unpacked}, [&] { unpack_matrix(unpacked.ptr(), *layer.packed); });
    unpacked.fetch();
    double largest = 0;
    for (int64_t i = 0; i < OC * C; i++) largest = std::max(largest, std::abs(unpacked.at(i)));
    matmul_forward(out.ptr(), inp.ptr(), {nullptr, nullptr, row.OC, row.C, layer.packed}, rows);
    expect_close("the unpacked matrix", out, [&](int64_t i) {
        return rounded(rounded({unpacked.at(i % OC * C + column(i / OC)), 4 * kRoundFp32 * largest}));
    });
}

void check_packed(const Row& row) {
    for (const WeightFormat held_as :
         {WeightFormat::Native, WeightFormat::BF16, WeightFormat::Int8, WeightFormat::Int4}) {
        Layer layer(row.kind, row.N, row.C, row.OC, row.bias);
        try {
            layer.packed = pack_matrix(layer.weight.ptr(), row.OC, row.C, held_as);
        } catch (const Error& error) {
            expect(held_as != WeightFormat::Native && device::info().backend != "cpu",
                   format("only a GPU refuses a format, and not its own: %s", error.what()));
            continue;
        }
        if (layer.packed && row.kind != Misaligned) expect_unpacks(layer, row);
        if (layer.packed && held_as == WeightFormat::BF16) {
            for (floatX& w : layer.weight.host) w = narrow<floatX>(widen(narrow<bf16>(widen(w))));
        }
        if (held_as == WeightFormat::Int4) take_int4_weights(layer);
        // Eight bits for the weights, and perhaps for the input, give an error whose deviation is 0.0056.
        expect_forward(layer, layer.packed && held_as == WeightFormat::Int8 ? 6 * 0.0056 : 0);
    }
}

// clang-format off
const std::initializer_list<Row> kProducts = {
    {Small, 1, 1, 1},
    {Small, 1, 768, 40},
    {Small, 2, 64, 259, NoBias},
    {Small, 3, 1031, 17},
    {Small, 7, 33, 31},
    {Small, 8, 8, 8},
    {Small, 9, 40, 72, NoBias},
    {Small, 17, 256, 384},
    {Small, 64, 64, 64},
    {Small, 65, 130, 127},
    {Small, 128, 128, 256},
    {Small, 257, 72, 136},
    {Small, 600, 20, 24, NoBias},
    {Misaligned, 1, 64, 64},
    {Misaligned, 16, 64, 32},
    {Large, 1, 768, 2304},
    {Large, 64, 3072, 768},
    {Large, 4096, 768, 2304},
    {Large, 4096, 768, 768},
    {Large, 4096, 3072, 768},
    {Large, 256, 768, 50304, NoBias},
    {Large, 1000, 1600, 1608},
    {Large, 1031, 770, 1283},
    {Large, 65537, 16, 24},
    {Large, 50001, 768, 768},
};
const bool forward = add_rows("MatmulForward", check_forward, kProducts);
const bool backward_input = add_rows("MatmulBackwardInput", check_backward_input, kProducts);
const bool backward_weight = add_rows("MatmulBackwardWeight", check_backward_weight, kProducts);
const bool residual = add_rows("MatmulResidualForward", check_residual, {
    {Small, 512, 8, 512},
    {Small, 2060, 8, 504},
    {Large, 16384, 3072, 768},
    {Large, 50001, 768, 760},
    {Large, 65536, 3072, 768, NoBias},
    {Large, 8192, 1600, 1600, NoBias},
});
// Sums long enough to be split among the blocks.
const bool long_sums = add_rows("MatmulBackwardWeight", check_backward_weight, {
    {Small, 490, 248, 248},
    {Small, 490, 184, 248},
    {Small, 490, 256, 184},
    {Large, 16384, 576, 3072},
    {Large, 20001, 1536, 576},
    {Large, 16384, 768, 2304},
    {Large, 20001, 1272, 760},
});

const bool packed = add_rows("PackedMatmul", check_packed, {
    {Small, 1, 768, 96},
    {Small, 1, 33, 31},
    {Small, 3, 130, 259, NoBias},
    {Small, 7, 301, 70},
    {Small, 20, 301, 70},
    {Small, 70, 64, 72},
    {Misaligned, 2, 64, 32},
});
// clang-format on

// ---- The MLP

struct MlpRow {
    Kind kind;
    Activation activation;
    int N, C, H;
    Bias bias = WithBias;

    int pre_width() const { return activation == SwiGlu ? 2 * H : H; }
    std::string name() const {
        const char* function = activation == Gelu ? "Gelu" : activation == Relu2 ? "Relu2" : "SwiGlu";
        return format("%s_N%d_C%d_H%d%s", function, N, C, H, bias == WithBias ? "" : "_NoBias");
    }
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
// GELU is x * logistic(gate), since 1 + tanh(z) = 2 * logistic(2z).
double gelu_gate(double x) { return std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x); }

// Element i of activation(pre).
Expected activated(const MlpRow& row, const Tensor<floatX>& pre, int64_t i) {
    const int64_t at = i / row.H * row.pre_width() + i % row.H;
    if (row.activation == Relu2) return rounded({std::pow(std::max(pre.at(at), 0.0), 2), 0});
    const double x = pre.at(at), linear = row.activation == Gelu ? x : x * pre.at(at + row.H);
    return rounded({linear * logistic(row.activation == Gelu ? gelu_gate(x) : x), kFunctionSlack * std::abs(linear)});
}

// The derivative, by element i of `pre`, of the one activation that it feeds.
Expected slope(const MlpRow& row, const Tensor<floatX>& pre, int64_t i) {
    const double x = pre.at(i);
    if (row.activation == Relu2) {  // from the rounded square
        const double subnormal = x > 0 ? 2 * std::min(kUnderflow / x, x) : 0;
        return {2 * std::max(x, 0.0), (kRound + 1e-6) * std::abs(x) + subnormal};
    }
    if (row.activation == Gelu) {
        const double s = logistic(gelu_gate(x)), gate_slope = std::sqrt(8 / M_PI) * (1 + 3 * 0.044715 * x * x);
        return {s + x * s * (1 - s) * gate_slope, 4 * kFunctionSlack};
    }
    if (i % row.pre_width() >= row.H) {
        const double gate = pre.at(i - row.H);
        return {gate * logistic(gate), kFunctionSlack * std::abs(gate) + kUnderflow};
    }
    const double s = logistic(x), up = pre.at(i + row.H);
    return {up * (s + x * s * (1 - s)), 4 * kFunctionSlack * std::abs(up) + kUnderflow};
}

// Values over the whole bend of the activation, with some far beyond it.
Tensor<floatX> random_pre(const MlpRow& row, int64_t distinct) {
    std::vector<floatX> values = uniform(distinct * row.pre_width(), 5);
    constexpr float kFar = kFp16 ? 250 : 1e4f;  // floatX must hold its square
    const float extremes[] = {10, -10, 20, -20, 100, -100, 0, kFar, -kFar};
    for (size_t k = 0; k < std::size(extremes) && 3 * k < values.size(); k++)
        values[3 * k] = narrow<floatX>(extremes[k]);
    return Tensor<floatX>(values, int64_t{row.N} * row.pre_width());
}

void check_activation(const MlpRow& row) {
    const int64_t distinct = row.kind == Large ? 13 : row.N;
    const Tensor<floatX> pre = random_pre(row, distinct), act(int64_t{row.N} * row.H);
    run_twice({&act}, [&] { activation_forward(act.ptr(), pre.ptr(), row.activation, row.N, row.H); });
    expect_close("act", act, distinct * row.H, [&](int64_t i) { return activated(row, pre, i); });
}

void check_mlp_forward(const MlpRow& row) {
    const Layer up(row.kind, row.N, row.C, row.pre_width(), row.bias);
    const Tensor<floatX> inp = up.random_rows(row.C, 2), act(up.N * row.H), again(act.size());
    Tensor<floatX> pre(up.N * up.OC);
    run_twice({&act, &pre},
              [&] { matmul_activation_forward(act.ptr(), pre.ptr(), inp.ptr(), up.linear(), row.activation, row.N); });
    expect_close("pre", pre, up.distinct * up.OC, [&](int64_t i) { return rounded(up.forward(inp, i)); });
    pre.fetch(up.distinct * up.OC);
    expect_close("act", act, up.distinct * row.H, [&](int64_t i) { return activated(row, pre, i); });
    activation_forward(again.ptr(), pre.ptr(), row.activation, row.N, row.H);
    expect(again.download() == act.download(), "activation_forward gives the same bits");
}

void check_mlp_backward(const MlpRow& row) {
    const Layer down(row.kind, row.N, row.H, row.C, row.bias);
    const int64_t width = row.pre_width();
    const Tensor<floatX> dout = down.random_rows(row.C), spare(down.N * row.H);
    Tensor<floatX> pre = random_pre(row, down.distinct);
    const Tensor<float> dbias(uniform<float>(row.bias == WithBias ? width : 0));
    activation_forward(spare.ptr(), pre.ptr(), row.activation, row.N, row.H);
    run_twice({&pre, &dbias, &spare}, [&] {
        matmul_activation_backward(pre.ptr(), dbias.ptr(), spare.ptr(), dout.ptr(), down.linear(), row.activation,
                                   row.N);
    });
    expect_close("dpre", pre, down.distinct * width, [&](int64_t i) {
        const Expected dact = rounded(down.backward(dout, i / width * row.H + i % row.H)), s = slope(row, pre, i);
        const double slack = dact.slack * (std::abs(s.value) + s.slack) + std::abs(dact.value) * s.slack;
        return rounded({dact.value * s.value, slack});
    });
    expect_column_sums("dbias", dbias, pre.fetch(down.distinct * width), row.N);
}

void check_saved_slope(const MlpRow& row) {
    const Layer up(row.kind, row.N, row.C, row.pre_width(), row.bias), down(row.kind, row.N, row.H, row.C, row.bias);
    const Tensor<floatX> inp = up.random_rows(row.C, 2), dout = down.random_rows(row.C);
    const auto results = [&](Saved saved) {
        const Tensor<floatX> pre(up.N * up.OC), act(up.N * row.H);
        const Tensor<float> dbias(std::vector<float>(up.OC, 1.0f));
        matmul_activation_forward(act.ptr(), pre.ptr(), inp.ptr(), up.linear(), row.activation, row.N, saved);
        const std::string activations = act.download();
        matmul_activation_backward(pre.ptr(), dbias.ptr(), act.ptr(), dout.ptr(), down.linear(), row.activation, row.N,
                                   {}, saved);
        return activations + pre.download() + dbias.download();
    };
    expect(results(Saved::Derivative) == results(Saved::Input), "the same bits whichever is saved");
}

// clang-format off
const std::initializer_list<MlpRow> kMlps = {
    {Small, Gelu, 1, 1, 1},
    {Small, Gelu, 1, 64, 256},
    {Small, Gelu, 7, 33, 131},
    {Small, Gelu, 130, 40, 160, NoBias},
    {Small, Gelu, 128, 64, 256},
    {Small, Gelu, 130, 1280, 16},
    {Small, SwiGlu, 1, 64, 176, NoBias},
    {Small, SwiGlu, 7, 33, 31},
    {Small, SwiGlu, 65, 24, 68},
    {Small, SwiGlu, 128, 64, 128, NoBias},
    {Small, SwiGlu, 260, 16, 296, NoBias},
    {Small, Relu2, 7, 33, 31},
    {Small, Relu2, 130, 40, 160},
    {Misaligned, Relu2, 9, 32, 64, NoBias},
    {Large, Relu2, 4096, 768, 3072, NoBias},
    {Large, SwiGlu, 16400, 576, 1544, NoBias},
    {Misaligned, Gelu, 9, 32, 64},
    {Misaligned, SwiGlu, 9, 32, 64},
    {Large, Gelu, 4096, 768, 3072},
    {Large, Gelu, 1000, 1600, 6400},
    {Large, Gelu, 65537, 16, 24},
    {Large, SwiGlu, 2048, 576, 1536, NoBias},
    {Large, SwiGlu, 1031, 770, 1283},
};
// clang-format on
const bool activation = add_rows("ActivationForward", check_activation, kMlps);
const bool mlp_forward = add_rows("MatmulActivationForward", check_mlp_forward, kMlps);
const bool mlp_backward = add_rows("MatmulActivationBackward", check_mlp_backward, kMlps);
const bool saved_slope = add_rows("MatmulSavedSlope", check_saved_slope, kMlps);

}  // namespace
}  // namespace llmc::test
