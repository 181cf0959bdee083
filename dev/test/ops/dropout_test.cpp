// Dropout: its masks, and the sums that its backward pass takes.
#include "llmc/ops/dropout.h"

#include "dev/test/ops/harness.h"

namespace llmc::test {
namespace {

struct Row {
    Kind kind;
    int N, C, percent;

    std::string name() const { return format("N%d_C%d_Rate%d", N, C, percent); }
    float rate() const { return static_cast<float>(percent) / 100; }
};

void check_values(const Row& row) {
    const int64_t count = int64_t{row.N} * row.C;
    const uint32_t host_seed = next_seed();
    const Tensor<uint32_t> seed(std::vector<uint32_t>{host_seed});
    const Tensor<floatX> inp(uniform(count)), in_place(inp.host);
    const Tensor<float> dbias(uniform<float>(row.C));
    Tensor<floatX> out(count);
    const DropoutMask mask{row.rate(), seed.ptr(), 3}, on_host{row.rate(), &host_seed, 3};
    run_twice({&out, &dbias}, [&] { dropout(out.ptr(), dbias.ptr(), inp.ptr(), mask, row.N, row.C); });
    expect_close("out", out, [&](int64_t i) {
        const double value = on_host.factor(on_host.own_seed(), i) == 0 ? 0 : inp.at(i) / (1.0 - row.rate());
        return rounded({value, 4 * kRoundFp32 * std::abs(value)});
    });
    expect_column_sums("dbias", dbias, out.fetch(), row.N);
    dropout(in_place.ptr(), nullptr, in_place.ptr(), mask, row.N, row.C);
    expect(in_place.download() == out.download(), "in place, it gives the same bits");
}

// Within five standard deviations, values are dropped at the rate, whatever happens to their neighbours, or to them at
// another site or under the next seed.
void check_independence(const Row& row) {
    const int64_t count = int64_t{row.N} * row.C;
    const Tensor<uint32_t> seeds(std::vector<uint32_t>{7, 8});
    const Tensor<floatX> ones(uniform(count, 0, 1));
    const auto draw = [&](int seed, int site) {
        Tensor<floatX> out(count);
        dropout(out.ptr(), nullptr, ones.ptr(), {row.rate(), seeds.ptr() + seed, site}, row.N, row.C);
        return out.fetch();
    };
    const std::vector<floatX> first = draw(0, 0);
    const auto expect_share = [&](const char* what, const std::vector<floatX>& other, int64_t shift, double share) {
        double both = 0;
        for (int64_t i = 0; i < count; i++) both += widen(first[i]) == 0 && widen(other[(i + shift) % count]) == 0;
        const double wanted = share * static_cast<double>(count);
        expect(std::abs(both - wanted) < 5 * std::sqrt(wanted), format("%s: %g dropped, near %g", what, both, wanted));
    };
    const double squared = row.rate() * row.rate();
    expect_share("alone", first, 0, row.rate());
    expect_share("with the next column", first, 1, squared);
    expect_share("with the next row", first, row.C, squared);
    expect_share("at the next site", draw(0, 1), 0, squared);
    expect_share("under the next seed", draw(1, 0), 0, squared);
}

// clang-format off
const bool values = add_rows("Dropout", check_values, {
    {Small, 1, 1, 0},
    {Small, 7, 33, 10},
    {Small, 70, 264, 50},
    {Small, 9, 770, 99},
    {Misaligned, 5, 64, 25},
    {Large, 8192, 768, 10},
    {Large, 65537, 8, 10},
});
const bool independence = add_rows("DropoutMasks", check_independence, {{Small, 256, 256, 10}, {Small, 128, 256, 50}});
// clang-format on

}  // namespace
}  // namespace llmc::test
