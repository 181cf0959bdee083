// Attention and its masks, forward and backward, and what is done to queries and keys before it.
#include <array>

#include "dev/test/ops/attention_reference.h"
#include "llmc/ops.h"

namespace llmc::test {
namespace {

enum Option {
    Alibi = 1,
    Rope = 2,
    NoBias = 4,
    Sharp = 8,  // scores of about ±100
    GivenPositions = 16,
    Packed = 32,  // several documents to a sequence
    FixedNorm = 64,
    LearnedNorm = 128,
};

struct Row {
    Kind kind;
    int B, T, NH, NKV, HS;
    int options = 0, window = kNoWindow;

    bool has(Option option) const { return (options & option) != 0; }
    int64_t distinct_sequences() const { return std::min(B, 3); }
    std::string name() const {
        return format("B%d_T%d_NH%d_NKV%d_HS%d%s%s%s%s%s", B, T, NH, NKV, HS, has(Alibi) ? "_Alibi" : "",
                      has(Rope) ? "_Rope" : "", has(NoBias) ? "_NoBias" : "", has(Sharp) ? "_Sharp" : "",
                      has(GivenPositions) ? "_GivenPositions" : "") +
               (has(Packed) ? "_Packed" : "") + (has(FixedNorm) ? "_FixedNorm" : "") +
               (has(LearnedNorm) ? "_LearnedNorm" : "") + (window < kNoWindow ? format("_Window%d", window) : "");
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

// 0 opens a document. Some are of one token, and some longer than a tile.
std::vector<int> packed_tokens(const Row& row) {
    std::vector<int> tokens = random_ids(row.distinct_sequences() * row.T, 90);
    for (const size_t at : {2, 3, 32, 63, 64}) tokens[at % tokens.size()] = 0;
    return tokens;
}

struct Attention {
    explicit Attention(const Row& r)
        : row(r),
          slopes(alibi_slopes(r.has(Alibi) ? r.NH : 0)),
          table(rope_table(r.has(Rope) ? r.T : 0, r.HS)),
          tokens(packed_tokens(r), int64_t{r.B} * r.T),
          spans(r.has(Packed) ? tokens.size() : 0),
          heads{r.NH, r.NKV, r.HS, slopes.ptr(), r.window, {spans.ptr(), r.T}},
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
            for (int t = 0, document = 0; t < T; t++) {
                if (row.has(Packed) && tokens.host[b * T + t] == 0) document = t;
                const Softmax softmax(queries[t], keys, t, slopes.at(h), std::max(document, t - row.window + 1));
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
        if (row.has(Packed)) find_documents(heads.documents, tokens.ptr(), 0, row.B);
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
    const Tensor<int> tokens;
    const Tensor<DocumentSpan> spans;
    const Heads heads;
    const int64_t N, distinct;
    Tensor<floatX> qkv, dout, out, dqkv;
    const Tensor<float> lse, dbias;
    std::vector<Expected> want_out, want_lse, want_dqkv;
};

void check_attention(const Row& row) { Attention(row).check(); }

// TF32 keeps 11 bits of each operand, so its results lie near those of fp32, which check_attention holds to double.
void check_tf32(const Row& row) {
    Attention a(row);
    const auto run = [&](bool tf32) {
        device::Options options;
        options.tf32 = tf32;
        device::open(options);
        attention_forward(a.out.ptr(), a.lse.ptr(), a.qkv.ptr(), a.heads, row.B, row.T);
        attention_backward(a.dqkv.ptr(), nullptr, a.dout.ptr(), a.qkv.ptr(), a.out.ptr(), a.lse.ptr(), nullptr, a.heads,
                           row.B, row.T);
        return std::array{a.out.fetch(), a.dqkv.fetch()};
    };
    const auto fast = run(true), exact = run(false);
    for (int i = 0; i < 2; i++) {
        double error = 0, size = 0;
        for (size_t k = 0; k < exact[i].size(); k++) {
            error += std::pow(widen(fast[i][k]) - widen(exact[i][k]), 2);
            size += std::pow(widen(exact[i][k]), 2);
        }
        const double gap = std::sqrt(error / size);
        expect(gap > 0x1p-16 && gap < 0x1p-9, format("a relative difference of %g is that of TF32's rounding", gap));
    }
}

// The QKV GEMM with its transform, and attention's gradient back through that. The GEMM and attention are tested
// alone, so their own results are where the references start.
struct Transformed {
    static constexpr int C = 32;
    static constexpr float kEps = 0.05f;  // large enough to show

    explicit Transformed(const Row& r)
        : row(r),
          heads{r.NH, r.NKV, r.HS},
          N(int64_t{r.B} * r.T),
          distinct(r.distinct_sequences() * r.T),
          width(heads.qkv_width()),
          inp(uniform(distinct * C), N * C),
          weight(uniform(width * C, 0.7f)),
          bias(uniform(r.has(NoBias) ? 0 : width)),
          gains(uniform(r.has(LearnedNorm) ? 2 * r.HS : 0, 1.5f)),
          table(rope_table(r.has(Rope) ? r.T : 0, r.HS)),
          frequencies(rope_frequencies()),
          rstd(N * (r.NH + r.NKV)),
          normed(r.has(LearnedNorm) ? rstd.size() * r.HS : 0),
          plain(N * width),
          qkv(N * width) {}

    std::vector<float> rope_frequencies() const {
        std::vector<float> all(row.has(Rope) ? row.HS / 2 : 0);
        for (size_t i = 0; i < all.size(); i++) all[i] = static_cast<float>(std::pow(100.0, -2.0 * i / row.HS));
        return all;
    }
    QkTransform transform() const {
        const QkNorm norm = row.has(LearnedNorm) ? QkNorm::Learned : row.has(FixedNorm) ? QkNorm::Fixed : QkNorm::None;
        return {table.ptr(), frequencies.ptr(), norm, kEps, gains.ptr()};
    }
    bool is_normed() const { return transform().norm != QkNorm::None; }
    bool is_value(int64_t i) const { return i % width >= (row.NH + row.NKV) * row.HS; }
    int gain_index(int64_t head, int d) const { return (head % width < heads.out_width() ? 0 : row.HS) + d; }
    double gain(int64_t head, int d) const {
        return gains.size() > 0 ? gains.at(gain_index(head, d)) : is_normed() ? kQkGain : 1;
    }
    // `head` is the index of a head's first element.
    double rstd_of(int64_t head) const {
        double squares = 0;
        for (int d = 0; d < row.HS; d++) squares += std::pow(plain.at(head + d), 2);
        return is_normed() ? 1 / std::sqrt(squares / row.HS + kEps) : 1;
    }
    template <class Head>
    Expected turned(const Head& values, int64_t head, int d, int direction) const {
        if (!row.has(Rope)) return values(d);
        const int64_t t = head / width % row.T;
        const auto with_angle_error = [&](int c) {  // a kernel may compute the angle in fp32
            const Expected own = values(c);
            return Expected{own.value, own.slack + 8 * kRoundFp32 * (t + 4) *
                                                       (std::abs(values(d).value) +
                                                        std::abs(values((d + row.HS / 2) % row.HS).value))};
        };
        return rotated(with_angle_error, d, &table.host[t * row.HS], row.HS, direction);
    }

    void check_forward() {
        const Linear linear{weight.ptr(), bias.ptr(), static_cast<int>(width), C, {}};
        matmul_forward(plain.ptr(), inp.ptr(), linear, N);
        plain.fetch(distinct * width);
        run_twice({&qkv}, [&] {
            qkv_forward(qkv.ptr(), {rstd.ptr(), normed.ptr()}, inp.ptr(), linear, transform(), nullptr, heads, row.B,
                        row.T);
        });
        expect_close("qkv", qkv, distinct * width, [&](int64_t i) {
            // Another GEMM kernel may round the other way.
            const auto input = [&](int64_t at) {
                return Expected{plain.at(at), 2 * kRound * std::abs(plain.at(at)) + 1e-5};
            };
            if (is_value(i)) return input(i);
            const int64_t head = i - i % row.HS;
            const double factor = rstd_of(head);
            const auto scaled = [&](int d) {
                const Expected x = input(head + d);
                return Expected{x.value * factor * gain(head, d), 1.5 * x.slack * factor * std::abs(gain(head, d))};
            };
            return rounded(turned(scaled, head, static_cast<int>(i - head), 1));
        });
    }

    void check_backward() {
        const Tensor<floatX> dout(uniform(distinct * heads.out_width()), N * heads.out_width()), out(dout.size());
        const Tensor<float> lse(N * row.NH), dbias(uniform<float>(bias.size())), dgains(uniform<float>(gains.size()));
        Tensor<floatX> dy(qkv.size()), dqkv(qkv.size());
        attention_forward(out.ptr(), lse.ptr(), qkv.ptr(), heads, row.B, row.T);
        attention_backward(dy.ptr(), nullptr, dout.ptr(), qkv.ptr(), out.ptr(), lse.ptr(), nullptr, heads, row.B,
                           row.T);
        dy.fetch(distinct * width);
        run_twice({&dqkv, &dbias, &dgains, &normed}, [&] {
            attention_backward({dqkv.ptr(),
                                dbias.ptr(),
                                dout.ptr(),
                                qkv.ptr(),
                                out.ptr(),
                                lse.ptr(),
                                heads,
                                row.B,
                                row.T,
                                transform(),
                                {rstd.ptr(), normed.ptr()},
                                dgains.ptr()});
        });
        std::vector<Expected> want(dy.host.size()), want_gains(gains.size());
        for (int64_t i = 0; i < gains.size(); i++) want_gains[i] = {dgains.at(i), 1e-5};
        for (int64_t head = 0; head < distinct * width; head += row.HS) {
            const auto stored = [&](int d) { return rounded({dy.at(head + d), 0}); };
            const double factor = rstd_of(head), times = occurrences(head / width, distinct, N);
            double along = 0, size = 0;
            for (int d = 0; d < row.HS; d++) {
                const Expected g = want[head + d] =
                    is_value(head) ? Expected{dy.at(head + d), 0} : turned(stored, head, d, -1);
                along += g.value * gain(head, d) * plain.at(head + d) * factor / row.HS;
                size += std::pow(g.value * gain(head, d), 2) / row.HS;
            }
            for (int d = 0; d < row.HS && !is_value(head); d++) {
                const Expected g = want[head + d];
                const double unit = plain.at(head + d) * factor;
                // The normalised values are read back after up to three roundings.
                const double slack =
                    g.slack * std::abs(gain(head, d)) + (8 * kRound + 1e-6) * std::sqrt(size) * (1 + std::abs(unit));
                want[head + d] = rounded(
                    is_normed() ? Expected{factor * (g.value * gain(head, d) - unit * along), factor * slack} : g);
                if (gains.size() == 0) continue;
                Expected& sum = want_gains[gain_index(head, d)];
                sum = {sum.value + times * g.value * unit,
                       sum.slack + times * std::abs(unit) * (g.slack + (4 * kRound + 1e-6) * std::abs(g.value))};
            }
        }
        expect_close("dqkv", dqkv, want.size(), [&](int64_t i) { return want[i]; });
        expect_close("dgains", dgains, [&](int64_t i) { return want_gains[i]; });
        expect_column_sums("dbias", dbias, dqkv.fetch(want.size()), N);
    }

    const Row row;
    const Heads heads;
    const int64_t N, distinct, width;
    const Tensor<floatX> inp, weight, bias, gains;
    const Tensor<float> table, frequencies, rstd;
    Tensor<floatX> normed, plain, qkv;
};

void check_transform(const Row& row) {
    Transformed transformed(row);
    transformed.check_forward();
    transformed.check_backward();
}

// clang-format off
const bool transforms = add_rows("QkTransform", check_transform, {
    {Small, 2, 7, 3, 1, 6, FixedNorm | Rope},
    {Small, 2, 9, 2, 2, 32, LearnedNorm | Rope},
    {Small, 1, 5, 1, 1, 80, LearnedNorm | NoBias},
    {Small, 2, 67, 3, 1, 64, FixedNorm | Rope},
    {Small, 1, 70, 3, 1, 64, Rope | NoBias},
    {Small, 1, 9, 2, 1, 64, FixedNorm},
    {Small, 1, 9, 1, 1, 64, LearnedNorm | Rope},
    {Small, 1, 66, 1, 1, 128, FixedNorm | Rope | NoBias},
    {Misaligned, 1, 3, 1, 1, 48, LearnedNorm | Rope},
    {Large, 16, 1024, 6, 6, 128, FixedNorm | Rope | NoBias},
    {Large, 16, 1000, 9, 3, 64, Rope | NoBias},
    {Large, 30, 300, 7, 1, 64, FixedNorm | Rope},
    {Large, 8, 512, 8, 4, 128, LearnedNorm | Rope | NoBias},
});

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

const bool tf32 = kHalf || add_rows("AttentionTf32", check_tf32, Ampere, {
    {Small, 1, 140, 2, 1, 32, Alibi},
    {Small, 1, 70, 2, 1, 64, 0, 20},
    {Small, 1, 40, 1, 1, 80},
    {Small, 1, 40, 1, 1, 96},
    {Small, 1, 70, 2, 1, 128},
    {Large, 16, 1000, 4, 2, 64},
    {Large, 16, 700, 4, 2, 128},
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
    // Windows and documents
    {Small, 1, 7, 2, 1, 32, 0, 1},
    {Small, 1, 330, 1, 1, 64, 0, 70},
    {Small, 1, 270, 1, 1, 128, Packed, 128},
    {Small, 2, 200, 2, 1, 64, Packed | Alibi},
    {Small, 1, 200, 1, 1, 32, 0, 64},
    {Small, 2, 150, 1, 1, 32, Packed},
    {Small, 2, 150, 1, 1, 6, Packed, 20},
    {Large, 16, 1024, 4, 4, 128, 0, 256},
    {Large, 16, 1000, 6, 2, 64, Packed, 100},
    {Large, 16, 1000, 4, 4, 128, Packed},
    {Large, 16, 600, 4, 2, 96, Packed, 129},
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
