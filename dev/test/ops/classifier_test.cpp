// The loss and its gradient, and the sum that averages it.
#include "dev/test/ops/harness.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

struct Row {
    Kind kind;
    int N, V, Vp;
    float dloss = 1.0f / 3;

    std::string name() const { return format("N%d_V%d_Vp%d%s", N, V, Vp, dloss == 0 ? "_LossOnly" : ""); }
};

// Every table row holds these in turn.
enum Flavour { Plain, LastToken, Ignored, High, Low, Spike, SpikeMissed, Wide, Flat, kFlavours };

// Reshapes one row of logits, which come in within ±4, and returns its target.
int shape_row(Flavour flavour, floatX* logits, const Row& row) {
    const int target = static_cast<int>(next_seed() % row.V);
    const float shift = flavour == High ? 100 : flavour == Low ? -120 : 0;
    const float stretch = flavour == Wide ? 2500 : flavour == Flat ? 0 : 1;
    for (int v = 0; v < row.V; v++) logits[v] = narrow<floatX>(widen(logits[v]) * stretch + shift);
    if (flavour == Spike) logits[target] = narrow<floatX>(200);
    if (flavour == SpikeMissed) logits[row.V - 1] = narrow<floatX>(200);
    for (int v = row.V; v < row.Vp; v++) logits[v] = narrow<floatX>(3e4f);  // would swamp the row if it were read
    return flavour == LastToken ? row.V - 1 : flavour == Ignored ? -1 - target : flavour == SpikeMissed ? 0 : target;
}

struct LogSum {
    double top, rest;  // log(sum(exp(x))) = top + rest
};

LogSum log_sum_exp(const floatX* logits, int V) {
    double top = -INFINITY, total = 0;
    for (int v = 0; v < V; v++) top = std::max<double>(top, widen(logits[v]));
    for (int v = 0; v < V; v++) total += std::exp(widen(logits[v]) - top);
    return {top, std::log(total)};
}

void check_classifier(const Row& row) {
    const int64_t distinct = std::min<int64_t>(row.N, kFlavours), Vp = row.Vp;
    std::vector<floatX> values = uniform(distinct * Vp, 4);
    std::vector<int> ids;
    std::vector<LogSum> sums;
    for (int64_t n = 0; n < distinct; n++) {
        ids.push_back(shape_row(static_cast<Flavour>(n), &values[n * Vp], row));
        sums.push_back(log_sum_exp(&values[n * Vp], row.V));
    }
    const Tensor<floatX> logits(values, row.N * Vp);
    const Tensor<int> targets(ids, row.N);
    const Tensor<float> losses(row.N);
    run_twice({&logits, &losses},
              [&] { classifier(logits.ptr(), losses.ptr(), targets.ptr(), row.dloss, row.N, row.V, row.Vp); });

    // The error of an exponent, and so the relative error of a probability.
    const auto exponent_slack = [&](int64_t n, int64_t v) {
        return kRoundFp32 * (128 + 4 * std::abs(sums[n].top) + 4 * std::abs(logits.at(n * Vp + v)));
    };
    expect_close("losses", losses, distinct, [&](int64_t n) {
        if (ids[n] < 0) return Expected{0, 0};
        return Expected{sums[n].top - logits.at(n * Vp + ids[n]) + sums[n].rest, exponent_slack(n, ids[n])};
    });
    expect_close("logits", logits, distinct * Vp, [&](int64_t i) {
        const int64_t n = i / Vp, v = i % Vp;
        if (row.dloss == 0) return Expected{logits.at(i), 0};
        if (ids[n] < 0 || v >= row.V) return Expected{0, 0};
        const double p = std::exp(logits.at(i) - sums[n].top - sums[n].rest), hot = v == ids[n] ? 1 : 0;
        // With bf16 results a kernel may keep its exponentials in 16 bits between its two passes.
        const double slack = p * (exponent_slack(n, v) + kRound) + 4 * kRoundFp32 * hot + 1e-30;
        return rounded({row.dloss * (p - hot), row.dloss * slack});
    });
}

// clang-format off
const bool classifiers = add_rows("Classifier", check_classifier, {
    {Small, 9, 1, 1},
    {Small, 1, 66, 128},
    {Small, 20, 66, 128},
    {Small, 9, 66, 66},
    {Small, 9, 256, 256},
    {Small, 9, 259, 384},
    {Small, 9, 259, 259},
    {Small, 9, 321, 384},
    {Small, 9, 321, 384, 0},
    {Small, 9, 4225, 4352},
    {Small, 9, 50257, 50304},
    {Small, 3, 50257, 50304, 0},
    {Small, 4, 50257, 50257},
    {Small, 9, 53248, 53248},  // the longest 16-bit row that registers hold
    {Small, 9, 53249, 53376},
    {Small, 4, 128256, 128256},
    {Misaligned, 4, 321, 384},
    {Large, 1024, 50257, 50304},
    {Large, 1024, 50257, 50304, 0},
    {Large, 400, 128256, 128256},
    {Large, 400, 151665, 151680},
    {Large, 65537, 66, 128},
    {Large, 43008, 50257, 50304},  // over 2^31 elements
});
// clang-format on

struct SumRow {
    Kind kind;
    int count;

    std::string name() const { return format("N%d", count); }
};

void check_add_sum(const SumRow& row) {
    const Tensor<float> values(uniform<float>(row.count, 3, 4)), total(std::vector<float>{2.5f});
    const float scale = 1.0f / static_cast<float>(row.count);
    run_twice({&total}, [&] { add_sum(total.ptr(), values.ptr(), scale, row.count); });
    double sum = 0;
    for (const float value : values.host) sum += value;
    expect_close("total", total, [&](int64_t) { return Expected{2.5 + scale * sum, 64 * kRoundFp32}; });
}

const bool sums =
    add_rows("AddSum", check_add_sum, {{Small, 1}, {Small, 33}, {Small, 1025}, {Small, 65537}, {Misaligned, 256}});

}  // namespace
}  // namespace llmc::test
