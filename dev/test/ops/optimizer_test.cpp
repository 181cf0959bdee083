// The gradient norm, clipping, AdamW and stochastic rounding.
#include "dev/test/ops/harness.h"
#include "llmc/ops.h"
#include "llmc/ops/cast.h"

namespace llmc::test {
namespace {

constexpr uint32_t kRoundingSeed = 0xC0FFEE11u;

struct CountRow {
    Kind kind;
    int64_t count;

    std::string name() const { return format("N%lld", static_cast<long long>(count)); }
};

void check_global_norm(const CountRow& row) {
    const int64_t distinct = std::min<int64_t>(row.count, 300007);
    const Tensor<float> grads(uniform<float>(distinct), row.count), norm(1);
    double squares = 0;
    for (int64_t i = 0; i < distinct; i++) squares += grads.at(i) * grads.at(i) * occurrences(i, distinct, row.count);
    const auto set_last = [&](float value) { device::upload(grads.ptr() + row.count - 1, &value, sizeof value); };
    const auto expect_norm = [&](double want) {
        run_twice({&norm}, [&] { global_norm(norm.ptr(), grads.ptr(), row.count); });
        expect_close("norm", norm, [&](int64_t) { return Expected{want, 32 * kRoundFp32 * want}; });
    };
    expect_norm(std::sqrt(squares));

    // One element that outweighs the rest shows that the tail is read.
    const auto heavy = static_cast<float>(std::sqrt(row.count));
    set_last(heavy);
    expect_norm(std::sqrt(squares - std::pow(grads.at((row.count - 1) % distinct), 2) + double{heavy} * heavy));

    for (const float broken : {NAN, INFINITY}) {
        set_last(broken);
        Tensor<float> result(std::vector<float>{0});
        global_norm(result.ptr(), grads.ptr(), row.count);
        expect(!std::isfinite(result.fetch()[0]), format("a gradient of %g gives a norm that is not finite", broken));
    }
}

void check_round_weights(const CountRow& row) {
    const Tensor<float> master(uniform<float>(row.count));
    const Tensor<floatX> params(row.count);
    const int64_t first = row.count / 3;
    round_weights(params.ptr(), master.ptr(), kRoundingSeed, row.count, first);
    expect_close("params", params, [&](int64_t i) {
        return Expected{widen(round_stochastically<floatX>(master.host[i], kRoundingSeed, first + i)), 0};
    });
}

void check_casts(const CountRow& row) {
    const Tensor<float> values(uniform<float>(row.count)), widened(row.count);
    const Tensor<bf16> narrowed(row.count);
    cast(narrowed.ptr(), values.ptr(), row.count);
    cast(widened.ptr(), narrowed.ptr(), row.count);
    const auto nearest = [&](int64_t i) { return Expected{widen(narrow<bf16>(values.host[i])), 0}; };
    expect_close("narrowed", narrowed, nearest);
    expect_close("widened", widened, nearest);
}

// clang-format off
const bool norms = add_rows("GlobalNorm", check_global_norm, {
    {Small, 1}, {Small, 7}, {Small, 1024}, {Small, 4099}, {Small, 200003}, {Misaligned, 1027},
    {Large, 124475904}, {Large, (int64_t{1} << 31) + 5},
});
const bool roundings = add_rows("RoundWeights", check_round_weights, {
    {Small, 1}, {Small, 7}, {Small, 4099}, {Misaligned, 1027}, {Large, 3000001},
});
const bool casts = add_rows("GradientCasts", check_casts, {
    {Small, 1}, {Small, 4099}, {Small, 4100}, {Misaligned, 1028}, {Large, 3000000},
});
// clang-format on

enum Masters { NoMasters, WithMasters };

struct Row {
    Kind kind;
    const char* label;
    std::vector<int64_t> sizes;  // of the groups; those at even places decay
    Masters masters = WithMasters;
    StepTotals totals = {3, 0.5f};
    float clip = 1;
    int step = 7;

    std::string name() const { return label; }
};

struct Updated {
    Expected m, v, w;
};

// One element of the update, from its values before.
Updated adamw(const UpdateState& state, double grad, double m, double v, double w, bool decay, double rate) {
    const UpdateRule& rule = state.rule;
    const double kept = rule.beta1 * m, gained = (1.0 - rule.beta1) * grad, m_size = std::abs(m) + std::abs(grad);
    const double new_v = rule.beta2 * v + (1.0 - rule.beta2) * grad * grad;
    const double per_m = rate / (state.correction1 * (std::sqrt(new_v / state.correction2) + rule.eps));
    const double new_w = w - per_m * (kept + gained) - (decay ? rule.learning_rate * rule.weight_decay * w : 0);
    return {{kept + gained, 4 * kRoundFp32 * m_size},
            {new_v, 8 * kRoundFp32 * (v + grad * grad)},
            {new_w, kRoundFp32 * (4 * std::abs(w) + 16 * per_m * m_size)}};
}

// Gradients of very different sizes, zero among them, so that eps and its place matter.
std::vector<float> scaled(std::vector<float> values, int power) {
    const float scales[] = {1, 1e-3f, 1e-8f, 0, 1};
    for (size_t i = 0; i < values.size(); i++) values[i] *= power == 1 ? scales[i % 5] : scales[i % 5] * scales[i % 5];
    return values;
}

void check_adamw(const Row& row) {
    std::vector<ParamGroup> groups;
    std::vector<bool> decays;
    std::vector<float> rates;
    constexpr float kRates[] = {0.01f, 0.3f, 0.04f, 0.01f};  // by RateGroup; the last has none of its own
    for (const int64_t size : row.sizes) {
        groups.push_back({static_cast<int64_t>(decays.size()), size, groups.size() % 2 == 0,
                          static_cast<RateGroup>(groups.size() % 4)});
        rates.insert(rates.end(), size, kRates[(groups.size() - 1) % 4]);
        decays.insert(decays.end(), size, groups.back().decay);
    }
    const auto count = static_cast<int64_t>(decays.size());
    UpdateRule rule{kRates[0], 0.85f, 0.97f, 2e-8f, 0.2f, row.clip, row.step};
    rule.embedding_rate = kRates[1], rule.head_rate = kRates[2];
    const UpdateState state{rule, static_cast<float>(1 - std::pow(rule.beta1, row.step)),
                            static_cast<float>(1 - std::pow(rule.beta2, row.step)), kRoundingSeed};
    const Tensor<floatX> params(uniform(count));
    Tensor<float> master(uniform<float>(row.masters == WithMasters ? count : 0));
    const Tensor<float> grads(scaled(uniform<float>(count), 1)), m(scaled(uniform<float>(count), 1));
    const Tensor<float> v(scaled(uniform<float>(count, 0.4f, 0.5f), 2));
    const auto state_there = device::make_array<UpdateState>(1);
    const auto totals_there = device::make_array<StepTotals>(1);
    device::upload(state_there.get(), &state, sizeof state);
    device::upload(totals_there.get(), &row.totals, sizeof row.totals);
    run_twice({&params, &master, &m, &v}, [&] {
        adamw_update({params.ptr(), master.ptr(), m.ptr(), v.ptr(), grads.ptr()}, groups, state_there.get(),
                     totals_there.get());
    });

    const bool skipped = !std::isfinite(row.totals.loss) || !std::isfinite(row.totals.grad_norm);
    const double clipping = row.clip > 0 && row.totals.grad_norm > row.clip ? row.clip / row.totals.grad_norm : 1;
    const auto updated = [&](int64_t i) {
        const double w = row.masters == WithMasters ? master.at(i) : params.at(i);
        if (skipped) return Updated{{m.at(i), 0}, {v.at(i), 0}, {w, 0}};
        return adamw(state, clipping * grads.at(i), m.at(i), v.at(i), w, decays[i], rates[i]);
    };
    expect_close("m", m, [&](int64_t i) { return updated(i).m; });
    expect_close("v", v, [&](int64_t i) { return updated(i).v; });
    expect_close("master", master, [&](int64_t i) { return updated(i).w; });
    master.fetch();
    expect_close("params", params, [&](int64_t i) {
        if (skipped) return Expected{params.at(i), 0};
        const Expected w = row.masters == WithMasters ? Expected{master.at(i), 0} : updated(i).w;
        const double low = widen(round_stochastically<floatX>(static_cast<float>(w.value - w.slack), kRoundingSeed, i));
        const double high =
            widen(round_stochastically<floatX>(static_cast<float>(w.value + w.slack), kRoundingSeed, i));
        return Expected{(low + high) / 2, (high - low) / 2};
    });
}

// clang-format off
const bool updates = add_rows("AdamW", check_adamw, {
    {Small, "OneElement", {1}},
    {Small, "EvenGroups", {4096, 128, 1024, 64}},
    {Small, "OddGroups", {5, 1, 2051, 0, 7, 130, 3}},
    {Small, "MostGroups", std::vector<int64_t>(kMaxParamGroups, 37)},
    {Small, "NoMasters", {1024, 33, 2050}, NoMasters},
    {Small, "FirstStep", {100, 28}, WithMasters, {3, 0.5f}, 1, 1},
    {Small, "Clipped", {100, 28}, WithMasters, {3, 12}, 0.7f},
    {Small, "ClippingOff", {100, 28}, NoMasters, {3, 12}, 0},
    {Small, "ZeroNorm", {100, 28}, WithMasters, {3, 0}},
    {Small, "NanLoss", {100, 28}, WithMasters, {NAN, 0.5f}},
    {Small, "NanNorm", {100, 28}, NoMasters, {3, NAN}},
    {Small, "InfiniteNorm", {100, 28}, WithMasters, {3, INFINITY}},
    {Misaligned, "Groups", {256, 64}},
    {Large, "Groups", {2359296, 9216, 786433, 768}},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
