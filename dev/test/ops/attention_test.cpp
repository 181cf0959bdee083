// Causal attention, forward and backward, and RoPE.
#include "dev/test/ops/attention_reference.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

enum Option { Alibi = 1, Rope = 2, NoBias = 4, Sharp = 8, GivenPositions = 16 };  // Sharp: scores of about ±100

struct Row {
    Kind kind;
    int B, T, NH, NKV, HS;
    int options = 0;

    bool has(Option option) const { return (options & option) != 0; }
    int64_t distinct_sequences() const { return std::min(B, 3); }
    std::string name() const {
        return format("B%d_T%d_NH%d_NKV%d_HS%d%s%s%s%s%s", B, T, NH, NKV, HS, has(Alibi) ? "_Alibi" : "",
                      has(Rope) ? "_Rope" : "", has(NoBias) ? "_NoBias" : "", has(Sharp) ? "_Sharp" : "",
                      has(GivenPositions) ? "_GivenPositions" : "");
    }
};

std::vector<float> rope_table(int positions, int HS) {
    std::vector<float> table(int64_t{positions} * HS);
    for (int64_t t = 0; t < positions; t++) {
        for (int i = 0; i < HS / 2; i++) {
            const double angle = t * std::pow(100.0, -2.0 * i / HS);
            table[t * HS + i] = static_cast<float>(std::cos(angle));
            table[t * HS + HS / 2 + i] = static_cast<float>(std::sin(angle));
        }
    }
    return table;
}

// Element d of a head turned by `direction` (1 or -1) times the angles in `angles`. `head` gives its elements.
template <class Head>
Expected rotated(const Head& head, int d, const float* angles, int HS, int direction) {
    const int half = HS / 2;
    const Expected own = head(d), partner = head((d + half) % HS);
    const double cosine = angles[d % half], sine = (d < half ? -direction : direction) * angles[half + d % half];
    return {own.value * cosine + partner.value * sine,
            std::abs(cosine) * (own.slack + 4 * kRoundFp32 * std::abs(own.value)) +
                std::abs(sine) * (partner.slack + 4 * kRoundFp32 * std::abs(partner.value))};
}

void check_rope(const Row& row) {
    const Heads heads{row.NH, row.NKV, row.HS};
    const int64_t N = int64_t{row.B} * row.T, distinct = row.distinct_sequences() * row.T, width = heads.qkv_width();
    const Tensor<floatX> qkv(uniform(distinct * width), N * width);
    const Tensor<float> table(rope_table(row.T + 40, row.HS));
    const Tensor<int> positions(random_ids(distinct, row.T + 40), row.has(GivenPositions) ? N : 0);
    run_twice({&qkv}, [&] { rope_forward(qkv.ptr(), table.ptr(), positions.ptr(), heads, row.B, row.T); });
    expect_close("qkv", qkv, distinct * width, [&](int64_t i) {
        if (i % width >= (row.NH + row.NKV) * row.HS) return Expected{qkv.at(i), 0};
        const int64_t n = i / width, position = row.has(GivenPositions) ? positions.host[n] : n % row.T;
        const auto head = [&](int d) { return Expected{qkv.at(i - i % row.HS + d), 0}; };
        return rounded(rotated(head, i % row.HS, &table.host[position * row.HS], row.HS, 1));
    });
}

struct Attention {
    explicit Attention(const Row& r)
        : row(r),
          slopes(alibi_slopes(r.has(Alibi) ? r.NH : 0)),
          table(rope_table(r.has(Rope) ? r.T : 0, r.HS)),
          heads{r.NH, r.NKV, r.HS, slopes.ptr()},
          N(int64_t{r.B} * r.T),
          distinct(r.distinct_sequences() * r.T),
          qkv(uniform(distinct * heads.qkv_width(), r.has(Sharp) ? 10 : 2), N * heads.qkv_width()),
          dout(uniform(distinct * heads.out_width()), N * heads.out_width()),
          out(dout.size()),
          dqkv(qkv.size()),
          lse(N * r.NH),
          dbias(uniform<float>(r.has(NoBias) ? 0 : heads.qkv_width())) {}

    HeadRows head_of(const Tensor<floatX>& tensor, int64_t b, int head) const {
        const int64_t width = tensor.size() / N;
        return {&tensor.host[b * row.T * width + head * row.HS], width, row.T, row.HS};
    }

    // A kernel may round a gradient before it turns it back.
    void record_gradient(const Blend& gradient, int64_t b, int head) {
        const bool turned = row.has(Rope) && head < row.NH + row.NKV;
        for (int64_t t = 0; t < row.T; t++) {
            const auto stored = [&](int d) { return rounded(gradient.at(t, d)); };
            Expected* to = &want_dqkv[(b * row.T + t) * heads.qkv_width() + head * row.HS];
            for (int d = 0; d < row.HS; d++) {
                to[d] = turned ? rounded(rotated(stored, d, &table.host[t * row.HS], row.HS, -1)) : stored(d);
            }
        }
    }

    // Everything that depends on one key and value head of one sequence.
    void compute_reference(int64_t b, int kv_head) {
        const int T = row.T, HS = row.HS, key_head = row.NH + kv_head, value_head = key_head + row.NKV;
        const HeadRows keys = head_of(qkv, b, key_head), values = head_of(qkv, b, value_head);
        Blend dkeys(T, HS), dvalues(T, HS);
        for (int h = kv_head * heads.group(); h < (kv_head + 1) * heads.group(); h++) {
            const HeadRows queries = head_of(qkv, b, h), douts = head_of(dout, b, h), outs = head_of(out, b, h);
            Blend result(T, HS), dqueries(T, HS);
            for (int t = 0; t < T; t++) {
                const Softmax softmax(queries[t], keys, t, slopes.at(h));
                softmax.blend(result, t, values);
                attend_backward({dqueries, dkeys, dvalues}, softmax, t, queries, keys, values, douts, outs);
                want_lse[(b * row.NH + h) * T + t] = softmax.lse;
                for (int d = 0; d < HS; d++) want_out[((b * T + t) * row.NH + h) * HS + d] = rounded(result.at(t, d));
            }
            record_gradient(dqueries, b, h);
        }
        record_gradient(dkeys, b, key_head);
        record_gradient(dvalues, b, value_head);
    }

    void check() {
        run_twice({&out, &lse}, [&] { attention_forward(out.ptr(), lse.ptr(), qkv.ptr(), heads, row.B, row.T); });
        run_twice({&dqkv, &dbias}, [&] {
            attention_backward(dqkv.ptr(), dbias.ptr(), dout.ptr(), qkv.ptr(), out.ptr(), lse.ptr(), table.ptr(), heads,
                               row.B, row.T);
        });
        want_out.resize(out.fetch(distinct * heads.out_width()).size());
        want_lse.resize(distinct * row.NH);
        want_dqkv.resize(qkv.host.size());
        parallel_for(row.distinct_sequences() * row.NKV, 1, [&](int64_t first, int64_t end) {
            for (int64_t unit = first; unit < end; unit++) compute_reference(unit / row.NKV, unit % row.NKV);
        });
        expect_close("out", out, want_out.size(), [&](int64_t i) { return want_out[i]; });
        expect_close("lse", lse, want_lse.size(), [&](int64_t i) { return want_lse[i]; });
        expect_close("dqkv", dqkv, want_dqkv.size(), [&](int64_t i) { return want_dqkv[i]; });
        expect_column_sums("dbias", dbias, dqkv.fetch(want_dqkv.size()), N);
    }

    const Row row;
    const Tensor<float> slopes, table;
    const Heads heads;
    const int64_t N, distinct;
    Tensor<floatX> qkv, dout, out, dqkv;
    const Tensor<float> lse, dbias;
    std::vector<Expected> want_out, want_lse, want_dqkv;
};

void check_attention(const Row& row) { Attention(row).check(); }

// clang-format off
const bool rope = add_rows("Rope", check_rope, {
    {Small, 1, 1, 1, 1, 2},
    {Small, 2, 7, 3, 1, 6},
    {Small, 2, 33, 4, 2, 64},
    {Small, 1, 9, 2, 2, 80},
    {Small, 3, 1, 6, 2, 128, GivenPositions},
    {Small, 2, 5, 2, 1, 20, GivenPositions},
    {Misaligned, 2, 3, 2, 1, 32, GivenPositions},
    {Large, 8, 1024, 9, 3, 64},
    {Large, 65537, 1, 1, 1, 16, GivenPositions},
});

const bool attention = add_rows("Attention", check_attention, {
    // Lengths around the tile sizes
    {Small, 2, 1, 2, 2, 64},
    {Small, 3, 7, 2, 2, 64},
    {Small, 2, 64, 1, 1, 64},
    {Small, 1, 65, 2, 2, 64, NoBias},
    {Small, 1, 130, 1, 1, 64},
    {Small, 1, 200, 1, 1, 64},
    {Small, 1, 300, 2, 1, 64},
    // Head sizes, with kernels of their own and without
    {Small, 1, 200, 1, 1, 32},
    {Small, 2, 7, 2, 1, 80},
    {Small, 1, 65, 1, 1, 80},
    {Small, 1, 65, 1, 1, 96},
    {Small, 2, 1, 1, 1, 128},
    {Small, 1, 130, 1, 1, 128},
    {Small, 2, 7, 3, 3, 1},
    {Small, 1, 65, 2, 1, 6},
    {Small, 1, 130, 1, 1, 20},
    {Small, 1, 33, 1, 1, 160},
    // Group sizes
    {Small, 1, 7, 4, 2, 32},
    {Small, 2, 65, 3, 1, 64},
    {Small, 1, 7, 8, 2, 32},
    {Small, 1, 7, 5, 1, 128},
    {Small, 1, 7, 12, 2, 20},
    {Small, 1, 7, 14, 2, 64},
    {Small, 1, 7, 8, 1, 32},
    {Small, 1, 17, 12, 1, 32},
    // Positions and large scores
    {Small, 1, 130, 2, 1, 64, Alibi},
    {Small, 2, 7, 12, 4, 32, Alibi},
    {Small, 1, 33, 3, 3, 6, Alibi},
    {Small, 2, 65, 2, 1, 64, Rope},
    {Small, 1, 17, 3, 1, 80, Rope},
    {Small, 1, 17, 2, 2, 128, Rope | NoBias},
    {Small, 2, 7, 4, 2, 6, Rope},
    {Small, 1, 130, 1, 1, 64, Sharp},
    {Small, 1, 65, 1, 1, 20, Sharp},
    {Misaligned, 1, 7, 2, 1, 64, Alibi | Rope},
    // Several waves of blocks
    {Large, 16, 1024, 5, 5, 64},
    {Large, 16, 1000, 4, 4, 64, Alibi},
    {Large, 40, 384, 12, 12, 64},
    {Large, 60, 700, 6, 2, 64, Alibi},
    {Large, 24, 384, 9, 3, 64, Rope | NoBias},
    {Large, 16, 1024, 4, 4, 128},
    {Large, 12, 384, 12, 2, 128, Rope},
    {Large, 40, 384, 4, 4, 64, Sharp},
    {Large, 16, 1000, 4, 4, 32},
    {Large, 24, 384, 4, 4, 80},
    {Large, 24, 384, 4, 2, 96, Alibi},
    {Large, 8, 384, 4, 2, 160},
    {Large, 65536, 2, 1, 1, 32},
    {Large, 16384, 2, 4, 1, 64},
    {Large, 16384, 3, 4, 4, 6},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
