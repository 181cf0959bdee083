// The ops of LoRA and DPO. model_test.cpp holds whole steps with them to steps without.
#include "dev/test/ops/harness.h"
#include "llmc/ops/dpo.h"
#include "llmc/ops/lora.h"

namespace llmc::test {
namespace {

// The matrix is three stacked parts, of half, a quarter and a quarter of its rows. Bit p of `adapted` is for part p.
struct Row {
    Kind kind;
    int N, OC, C, rank, adapted;

    std::string name() const { return format("N%d_OC%d_C%d_Rank%d_Parts%d", N, OC, C, rank, adapted); }
    LoraShape shape() const {
        LoraShape shape{OC, C, rank, 1.5f};
        const int cuts[] = {0, OC / 2, OC * 3 / 4, OC};
        for (int p = 0; p < 3; p++) {
            if (adapted >> p & 1) shape.part[shape.parts++] = {cuts[p], cuts[p + 1] - cuts[p]};
        }
        return shape;
    }
};

void check_merge(const Row& row) {
    const LoraShape shape = row.shape();
    const int64_t count = int64_t{row.OC} * row.C;
    const Tensor<floatX> weight(uniform(count)), in_place(weight.host), adapter(uniform(shape.size(), 0.3f));
    Tensor<floatX> merged(count);
    run_twice({&merged}, [&] { lora_merge(merged.ptr(), weight.ptr(), adapter.ptr(), shape, 7); });
    expect_close("merged", merged, [&](int64_t i) -> Expected {
        Sum sum;
        sum.add(weight.at(i));
        for (int p = 0; p < shape.parts; p++) {
            const int64_t own = i / row.C - shape.part[p].first_row;
            for (int64_t k = 0; k < row.rank && own >= 0 && own < shape.part[p].rows; k++) {
                sum.add(shape.scale * adapter.at(shape.b_offset(p) + own * row.rank + k) *
                        adapter.at(shape.a_offset(p) + k * row.C + i % row.C));
            }
        }
        if (sum.terms == 1) return {sum.total, 0};
        return rounded(rounded(sum.in_fp32()));  // stochastic rounding may go to the farther neighbour
    });
    lora_merge(in_place.ptr(), in_place.ptr(), adapter.ptr(), shape, 7);
    expect(in_place.download() == merged.download(), "in place, it gives the same bits");
}

// An update of a sixteenth of bf16's last bit, which rounding to nearest would drop, and one of zero.
void check_small_updates(const Row& row) {
    constexpr float kUpdate = 0x1p-11f;
    const int64_t count = int64_t{row.OC} * row.C;
    const Tensor<floatX> weight(uniform(count, 0.25f, 1.5f)), ones(uniform(row.OC + row.C, 0, 1));
    Tensor<floatX> out(count);
    add_low_rank(out.ptr(), weight.ptr(), ones.ptr(), ones.ptr(), row.OC, row.C, 1, 0, 7);
    expect(out.download() == weight.download(), "no update leaves the weights' bits");
    add_low_rank(out.ptr(), weight.ptr(), ones.ptr(), ones.ptr(), row.OC, row.C, 1, kUpdate, 7);
    out.fetch();
    double gained = 0;
    for (int64_t i = 0; i < count; i++) gained += (out.at(i) - weight.at(i)) / kUpdate;
    const auto wanted = static_cast<double>(count);
    expect(std::abs(gained - wanted) < 5 * std::sqrt(15 * wanted),
           format("%g updates arrive, near %g", gained, wanted));
}

// Values that F holds exactly once they are multiplied by `scale`, its subnormals among them.
template <class F>
std::vector<F> make_exact_in(std::vector<floatX>& values, float scale) {
    std::vector<F> rounded;
    for (floatX& value : values) {
        rounded.push_back(to_fp8<F>(scale * widen(value)));
        value = narrow<floatX>(widen(rounded.back()) / scale);
    }
    return rounded;
}

template <bool kFp8>
void check_backward(const Row& row) {
    constexpr float kInputScale = 1.0f / 32, kGradientScale = 0x1p-12f;
    const LoraShape shape = row.shape();
    const int64_t N = row.N, C = row.C, OC = row.OC, R = shape.width(), rank = row.rank,
                  period = std::min<int64_t>(N, 7);
    std::vector<floatX> x = uniform(period * C), dy = uniform(period * OC);
    const auto inp8 = kFp8 ? Tensor<e4m3>(make_exact_in<e4m3>(x, kInputScale), N * C) : Tensor<e4m3>(0);
    const auto dout8 = kFp8 ? Tensor<e5m2>(make_exact_in<e5m2>(dy, kGradientScale), N * OC) : Tensor<e5m2>(0);
    const Tensor<floatX> inp(x, N * C), dout(dy, N * OC), adapter(uniform(shape.size()));
    Fp8Layer fp8;
    fp8.dout = {dout8.ptr(), kGradientScale}, fp8.inp_scale = kInputScale;
    const Tensor<floatX> narrow(N * R), dense(OC * R);
    const Tensor<float> ddense(OC * R);
    // x A^T and scale * dy B, for each distinct row.
    std::vector<Sum> forward(period * R), backward(period * R);
    for (int64_t i = 0; i < period * R; i++) {
        const int64_t n = i / R, column = i % R;
        const auto p = static_cast<int>(column / rank);
        for (int64_t c = 0; c < C; c++) forward[i].add(inp.at(n * C + c) * adapter.at(column * C + c));
        for (int64_t own = 0; own < shape.part[p].rows; own++) {
            backward[i].add(shape.scale * dout.at(n * OC + shape.part[p].first_row + own) *
                            adapter.at(shape.b_offset(p) + own * rank + column % rank));
        }
    }
    for (const bool accumulate : {false, true}) {
        const Tensor<float> gradient(uniform<float>(shape.size()));
        run_twice({&gradient}, [&] {
            lora_backward(gradient.ptr(), kFp8 ? nullptr : dout.ptr(),
                          kFp8 ? reinterpret_cast<const floatX*>(inp8.ptr()) : inp.ptr(), adapter.ptr(), shape,
                          {narrow.ptr(), dense.ptr(), ddense.ptr()}, N, accumulate, fp8);
        });
        expect_close("the adapter's gradient", gradient, [&](int64_t i) -> Expected {
            const bool is_a = i < shape.b_offset(0);
            int p = 0;
            while (!is_a && i >= shape.b_offset(p + 1)) p++;
            const int64_t in_b = i - shape.b_offset(p);
            Sum sum;
            double inherited = 0;  // from the rounding of the narrow factor, and for dA of scale * B too
            sum.add(accumulate ? gradient.at(i) : 0);
            for (int64_t n = 0; n < period; n++) {
                const Sum& factor = is_a ? backward[n * R + i / C] : forward[n * R + p * rank + in_b % rank];
                const double other = is_a ? inp.at(n * C + i % C)
                                          : shape.scale * dout.at(n * OC + shape.part[p].first_row + in_b / rank);
                const auto times = static_cast<double>(occurrences(n, period, N));
                sum.add(factor.total * other, times);
                inherited += times * std::abs(other) *
                             (rounded(factor.in_fp32()).slack + (is_a ? kRound * factor.magnitude : 0));
            }
            return {sum.total, sum.in_fp32().slack + inherited};
        });
    }
}

struct PairsRow {
    Kind kind;
    int pairs, longest, C, spread;

    std::string name() const { return format("Pairs%d_Longest%d_C%d_Spread%d", pairs, longest, C, spread); }
};

// A large spread of the losses gives margins at which a naive sigmoid overflows.
void check_dpo(const PairsRow& row) {
    constexpr float kBeta = 0.3f;
    const std::vector<int> lengths = random_ids(int64_t{2} * row.pairs, row.longest);
    std::vector<PreferencePair> host_pairs(row.pairs + 1);  // the last is padding
    std::vector<int> pair_of;
    for (int64_t i = 0; i < row.pairs; i++) {
        const auto first = static_cast<int>(pair_of.size());
        host_pairs[i] = {first, first + lengths[2 * i] + 1, first + lengths[2 * i] + lengths[2 * i + 1] + 2};
        pair_of.resize(host_pairs[i].end, static_cast<int>(i));
    }
    const auto N = static_cast<int64_t>(pair_of.size());
    const auto radius = static_cast<float>(row.spread);
    const Tensor<float> losses(uniform<float>(N, radius, radius)), reference(uniform<float>(N, radius, radius));
    const auto pairs = device::make_array<PreferencePair>(host_pairs.size());
    device::upload(pairs.get(), host_pairs.data(), host_pairs.size() * sizeof(PreferencePair));
    Tensor<float> pair_losses(row.pairs + 1), weights(N);
    run_twice({&pair_losses, &weights}, [&] {
        dpo_loss({pair_losses.ptr(), weights.ptr(), losses.ptr(), reference.ptr(), pairs.get(), row.pairs + 1, kBeta});
    });
    const auto scaled_margin = [&](const PreferencePair& pair) {
        Sum sum;
        for (int n = pair.first; n < pair.end; n++)
            sum.add((n < pair.middle ? kBeta : -kBeta) * (reference.at(n) - losses.at(n)));
        return sum.in_fp32();
    };
    // Neither function has a slope above 1.
    expect_close("the pairs' losses", pair_losses, [&](int64_t i) -> Expected {
        const auto [x, slack] = scaled_margin(host_pairs[i]);
        return i == row.pairs ? Expected{0, 0} : Expected{std::log1p(std::exp(-x)), slack + 8 * kRoundFp32};
    });
    expect_close("weights", weights, [&](int64_t n) -> Expected {
        const PreferencePair& pair = host_pairs[pair_of[n]];
        const auto [x, slack] = scaled_margin(pair);
        return {(n < pair.middle ? kBeta : -kBeta) / (1 + std::exp(x)), kBeta * (slack + 8 * kRoundFp32)};
    });

    const Tensor<floatX> values(uniform(N * row.C));
    weights.fetch();
    weigh_rows(values.ptr(), weights.ptr(), N, row.C);
    expect_close("weighed rows", values, [&](int64_t i) {
        const double value = values.at(i) * weights.at(i / row.C);
        return rounded({value, kRoundFp32 * std::abs(value)});
    });
}

// clang-format off
const std::initializer_list<Row> kAdapters = {
    {Small, 1, 4, 1, 1, 7},
    {Small, 9, 37, 33, 3, 5},
    {Small, 20, 48, 72, 8, 2},
    {Misaligned, 3, 16, 8, 8, 3},
    {Large, 4096, 3072, 2048, 16, 7},
    {Large, 16384, 2048, 1024, 16, 1},
    {Large, 1000, 1540, 776, 5, 6},
};
const bool merge = add_rows("LoraMerge", check_merge, kAdapters);
const bool small_updates = add_rows("LoraSmallUpdates", check_small_updates, {{Small, 0, 128, 256, 1, 1}});
const bool backward = add_rows("LoraBackward", check_backward<false>, kAdapters);
// Several bands of rows and chunks of columns, parts that start within a packet, and more ranks than one pass takes.
const std::initializer_list<Row> kTiledAdapters = {
    {Small, 150, 80, 528, 16, 1},
    {Small, 21, 1072, 32, 5, 7},
    {Small, 16, 32, 32, 19, 6},
    {Large, 16384, 16384, 2048, 16, 3},
    {Large, 4112, 2048, 8192, 40, 7},
};
const bool tiled_backward = add_rows("LoraBackward", check_backward<false>, kTiledAdapters);
const bool fp8_backward = add_rows("Fp8LoraBackward", check_backward<true>, Fp8, kTiledAdapters);
const bool dpo = add_rows("Dpo", check_dpo, {
    {Small, 1, 1, 1, 1},
    {Small, 9, 20, 33, 1},
    {Small, 9, 4, 16, 200},
    {Misaligned, 2, 3, 8, 1},
    {Large, 300, 100, 1024, 1},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
