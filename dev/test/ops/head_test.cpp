// head_backward: the head's GEMM, the loss and both gradients as one op.
#include "dev/test/ops/harness.h"
#include "llmc/ops/fp8.h"
#include "llmc/ops/loss_scale.h"

namespace llmc::test {
namespace {

struct HeadRow {
    Kind kind;
    int N, C, V, Vp;
    bool accumulate = false;
    float radius = 1;  // of the inputs; logits are about as large
    float cap = 0;
    bool fp8 = false;

    std::string name() const {
        return format("N%d_C%d_V%d_Vp%d_Radius%d%s", N, C, V, Vp, int(radius), accumulate ? "_Add" : "") +
               (cap > 0 ? "_Capped" : "");
    }
};

// The inputs are multiples of 1/4 and the weights -1, 0 or 1, so that logits are exact in bf16 and in FP8, however they
// are summed.
std::vector<floatX> coarse(int64_t count, float step, int steps) {
    std::vector<floatX> values;
    for (const int level : random_ids(count, 2 * steps + 1)) values.push_back(narrow<floatX>((level - steps) * step));
    return values;
}

void check_head(const HeadRow& row) {
    const int64_t C = row.C, V = row.V, distinct = std::min(row.N, row.kind == Large ? 13 : row.N);
    const float dloss = kFp16 ? LossScaleRule{}.initial : 1.0f / row.N;
    const Tensor<floatX> inp(coarse(distinct * C, row.radius / 8, 1), row.N * C), weight(coarse(row.Vp * C, 1, 1));
    std::vector<int> ids = random_ids(distinct, row.V);
    ids[0] = row.V - 1;
    ids[distinct / 2] = -1;
    const Tensor<int> targets(ids, row.N);
    const Tensor<float> dweight(uniform<float>(row.Vp * C, dloss)), losses(row.N);
    const Tensor<floatX> dinp(row.N * C), spare(int64_t{row.N} * row.Vp);
    Linear head{weight.ptr(), nullptr, row.Vp, row.C, {}};
    const Tensor<e4m3> weight8(row.fp8 ? weight.size() : 0), transposed(weight8.size());
    const Tensor<float> unscale(kUnscaleStride);
    if (row.fp8) round_to_e4m3(weight8.ptr(), transposed.ptr(), unscale.ptr(), weight.ptr(), 1, row.Vp, row.C);
    head.fp8 = {weight8.ptr(), transposed.ptr(), unscale.ptr(), {}};
    run_twice({&dinp, &dweight, &losses}, [&] {
        head_backward({dinp.ptr(), dweight.ptr(), losses.ptr(), spare.ptr(), inp.ptr(), targets.ptr(), head, dloss,
                       row.N, row.V, row.accumulate, row.cap});
    });
    const Tensor<floatX> frozen_dinp(dinp.size());
    head_backward({frozen_dinp.ptr(), nullptr, losses.ptr(), spare.ptr(), inp.ptr(), targets.ptr(), head, dloss, row.N,
                   row.V, row.accumulate, row.cap});
    expect(row.kind == Misaligned || frozen_dinp.download() == dinp.download(), "a frozen head gives the same dinp");

    std::vector<double> p(distinct * V), slopes(p.size(), 1), loss(distinct);
    parallel_for(distinct, 1, [&](int64_t first, int64_t end) {
        for (int64_t n = first; n < end; n++) {
            if (ids[n] < 0) continue;
            double* logits = &p[n * V];
            for (int64_t v = 0; v < V; v++) {
                for (int64_t c = 0; c < C; c++) logits[v] += inp.at(n * C + c) * weight.at(v * C + c);
                if (row.cap == 0) continue;
                logits[v] = row.cap * std::tanh(logits[v] / row.cap);
                slopes[n * V + v] = 1 - std::pow(logits[v] / row.cap, 2);
            }
            const double top = *std::max_element(logits, logits + V), own = logits[ids[n]];
            double sum = 0;
            for (int64_t v = 0; v < V; v++) sum += logits[v] = std::exp(logits[v] - top);
            for (int64_t v = 0; v < V; v++) logits[v] /= sum;
            loss[n] = top - own + std::log(sum);
        }
    });
    // A term passes through up to three roundings to floatX, and through exp, whose argument is rounded in fp32.
    // A GPU's quick tanh is off by 2^-11.
    const double tanh_slack = row.cap == 0 ? 0 : kHalf ? 0x1p-11 : 1e-6, logit_slack = 2 * row.cap * tanh_slack;
    const double term_slack = 3 * kRound + 2e-5 + logit_slack + 2 * tanh_slack;
    // In FP8 every term but the target's has one factor or two in e5m2. Their roundings are independent.
    const double fp8_slack = row.fp8 ? 0.27 : 0;
    struct Gradient {
        Sum sum;
        double slack = 1e-30, variance = 0;

        Expected expected() const { return {sum.total, sum.in_fp32().slack + slack + 2 * std::sqrt(variance)}; }
    };
    const auto add_term = [&](Gradient& to, int64_t n, int64_t v, double factor, double times) {
        const double probability = p[n * V + v], one_hot = v == ids[n], size = dloss * std::abs(factor) * times;
        to.sum.add(dloss * (probability - one_hot) * slopes[n * V + v] * factor, times);
        to.slack += term_slack * (probability + one_hot) * size + kUnderflow * std::abs(factor) * times;
        if (one_hot == 0) to.variance += std::pow(fp8_slack * probability * size, 2);
        if (row.fp8) to.slack += 0x1p-17 * size * (ids[n] < 0 ? 0 : p[n * V + ids[n]]);  // e5m2's smallest step
    };
    expect_close("losses", losses, distinct, [&](int64_t n) {
        return Expected{loss[n], 2e-5 + logit_slack + 1e-6 * loss[n]};
    });
    expect_close("dinp", dinp, distinct * C, [&](int64_t i) {
        Gradient gradient;
        for (int64_t v = 0; v < V; v++) add_term(gradient, i / C, v, weight.at(v * C + i % C), 1);
        return rounded(gradient.expected());
    });
    expect_close("dweight", dweight, row.Vp * C, [&](int64_t i) {
        Gradient gradient;
        if (row.accumulate) gradient.sum.add(dweight.at(i));
        for (int64_t n = 0; n < distinct && i / C < V; n++) {
            add_term(gradient, n, i / C, inp.at(n * C + i % C), ceil_div(row.N - n, distinct));
        }
        return gradient.expected();
    });
}

// clang-format off
const bool head = add_rows<HeadRow>("HeadBackward", check_head, {
    {Misaligned, 9,    16,  66,    72},
    {Small,      7,    12,  259,   259},
    {Small,      130,  72,  321,   384,   true},
    {Small,      20,   64,  512,   512},
    {Small,      40,   64,  300,   640,   false, 64},  // losses of hundreds, which overflow a careless exp
    {Large,      1000, 128, 50257, 50304, true},
    {Large,      300,  64,  50257, 50304, false, 64},
    {Large,      16384, 256, 4225, 4352},
    {Large,      4100, 200, 4225,  4352},
    {Small,      7,    12,  259,   259,   false, 8, 2},
    {Small,      20,   64,  300,   512,   true,  8, 15},
    {Large,      1000, 128, 50257, 50304, true,  8, 15},
});
const bool in_fp8 = add_rows<HeadRow>("Fp8HeadBackward", check_head, Fp8, {
    {Small,      144,  48,  321,   384,   true,  1, 0,  true},
    {Small,      32,   32,  300,   512,   false, 2, 3,  true},
    {Large,      4112, 128, 50257, 50304, true,  1, 0,  true},
    {Large,      16384, 256, 4225, 4352,  false, 1, 15, true},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
