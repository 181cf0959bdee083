// The embedding lookup and its gradient.
#include "dev/test/ops/harness.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

enum Tokens { Uniform, Same, Zipf };
enum Place { InOrder, Given, NoTable };

struct Row {
    Kind kind;
    int B, T, C, V;
    Tokens tokens = Uniform;
    Place place = InOrder;

    std::string name() const {
        const char* const token_names[] = {"", "_OneToken", "_Zipf"};
        const char* const place_names[] = {"", "_GivenPositions", "_NoPositions"};
        return format("B%d_T%d_C%d_V%d%s%s", B, T, C, V, token_names[tokens], place_names[place]);
    }
};

std::vector<int> draw_tokens(const Row& row) {
    std::vector<int> tokens = random_ids(int64_t{row.B} * row.T, row.V);
    for (int& token : tokens) {
        if (row.tokens == Same) token = row.V / 2;
        if (row.tokens == Zipf) token = static_cast<int>(std::pow(row.V, static_cast<double>(token) / row.V)) - 1;
    }
    if (row.tokens != Same) tokens.back() = row.V - 1;
    return tokens;
}

void check_forward(const Row& row) {
    const int64_t N = int64_t{row.B} * row.T, C = row.C, table_rows = row.T + 3;
    const Tensor<int> tokens(draw_tokens(row)), positions(random_ids(row.place == Given ? N : 0, table_rows));
    const Tensor<floatX> wte(uniform(row.V * C)), wpe(uniform(row.place == NoTable ? 0 : table_rows * C)), out(N * C);
    run_twice({&out}, [&] {
        encoder_forward(out.ptr(), tokens.ptr(), positions.ptr(), wte.ptr(), wpe.ptr(), row.B, row.T, row.C);
    });
    expect_close("out", out, [&](int64_t i) {
        const int64_t n = i / C, c = i % C, position = row.place == Given ? positions.host[n] : n % row.T;
        const auto sum = static_cast<float>(wte.at(tokens.host[n] * C + c) + wpe.at(position * C + c));
        return Expected{widen(narrow<floatX>(sum)), 0};
    });
}

void check_backward(const Row& row) {
    const int64_t N = int64_t{row.B} * row.T, C = row.C;
    const Tensor<int> tokens(draw_tokens(row));
    const Tensor<floatX> dout(uniform(N * C));
    const Tensor<float> dwte(uniform<float>(row.V * C)), dwpe(uniform<float>(row.place == NoTable ? 0 : row.T * C));
    run_twice({&dwte, &dwpe},
              [&] { encoder_backward(dwte.ptr(), dwpe.ptr(), dout.ptr(), tokens.ptr(), row.B, row.T, row.C, row.V); });

    std::vector<std::vector<int64_t>> rows_of(row.V);
    for (int64_t n = 0; n < N; n++) rows_of[tokens.host[n]].push_back(n);
    expect_close("dwte", dwte, [&](int64_t i) {
        if (rows_of[i / C].empty()) return Expected{dwte.at(i), 0};
        Sum sum;
        sum.add(dwte.at(i));
        for (const int64_t n : rows_of[i / C]) sum.add(dout.at(n * C + i % C));
        return sum.in_fp32();
    });
    expect_close("dwpe", dwpe, [&](int64_t i) {
        Sum sum;
        sum.add(dwpe.at(i));
        for (int64_t b = 0; b < row.B; b++) sum.add(dout.at(b * row.T * C + i));
        return sum.in_fp32();
    });
}

// clang-format off
const bool forward = add_rows("EncoderForward", check_forward, {
    {Small, 1, 1, 1, 1},
    {Small, 3, 7, 33, 66},
    {Small, 2, 65, 128, 321},
    {Small, 5, 1, 64, 259, Uniform, Given},
    {Small, 2, 9, 770, 66, Uniform, Given},
    {Small, 2, 9, 40, 256, Uniform, NoTable},
    {Small, 1, 9, 8, 128256},
    {Misaligned, 2, 5, 64, 66, Uniform, Given},
    {Large, 4, 1024, 768, 4099},
    {Large, 65537, 1, 8, 321},
});

const bool backward = add_rows("EncoderBackward", check_backward, {
    {Small, 1, 1, 1, 1},
    {Small, 3, 7, 33, 66},
    {Small, 2, 65, 128, 321},
    {Small, 3, 200, 40, 259, Same},
    {Small, 5, 231, 24, 1000, Zipf},
    {Small, 2, 9, 770, 66, Zipf},
    {Small, 2, 9, 40, 256, Uniform, NoTable},
    {Small, 1, 40, 8, 128256},
    {Misaligned, 2, 5, 64, 66},
    {Large, 8, 1024, 768, 4099, Zipf},
    {Large, 64, 1024, 64, 50257, Zipf},
    {Large, 64, 1024, 32, 66, Same},
    {Large, 65537, 1, 8, 321},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
