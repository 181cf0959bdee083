// A back end's fused decoder, where it has one, against a decoding step in double precision.
#include <deque>

#include "dev/test/ops/attention_reference.h"
#include "llmc/model/position_tables.h"
#include "llmc/ops/decode.h"

namespace llmc::test {
namespace {

// Offset is GPT-2 with a residual stream whose mean is several times its spread.
enum Family { Gpt2, Llama, Qwen2, Alibi, Offset };

struct Row {
    Kind kind;
    Family family;
    int N, position;  // of the first row; the second is at 0 and the others are in between
    int L, C, H, NH, NKV, HS, V;
    WeightFormat weights = WeightFormat::Native;

    bool llama_like() const { return family == Llama || family == Qwen2; }
    std::string name() const {
        const char* const names[] = {"Gpt2", "Llama", "Qwen2", "Alibi", "Offset"};
        return format("%s_N%d_At%d_C%d_H%d_NH%d_NKV%d_HS%d%s", names[family], N, position, C, H, NH, NKV, HS,
                      weights == WeightFormat::Int8   ? "_Int8"
                      : weights == WeightFormat::Int4 ? "_Int4"
                                                      : "");
    }
};

constexpr int kSteps = 3;

using Values = std::vector<double>;

// Random weights and caches, on the device and on the host.
class Network {
  public:
    explicit Network(const Row& r)
        : row(r),
          capacity(r.position + kSteps),
          angles_(r.llama_like() ? rope_table(rope_config()) : std::vector<float>{}),
          slopes_(alibi_slopes(r.family == Alibi ? r.NH : 0)) {
        const bool gated = r.llama_like();
        net.C = r.C;
        net.V = r.V;
        net.heads = {r.NH, r.NKV, r.HS, slopes_.ptr()};
        net.activation = gated ? Activation::SwiGlu : Activation::Gelu;
        net.rope_table = angles_.ptr();
        net.wte = random(int64_t{r.V} * r.C, 1);
        net.wpe = gated || r.family == Alibi ? nullptr : random(int64_t{capacity} * r.C, 1, r.family == Offset ? 3 : 0);
        for (int l = 0; l < r.L; l++) {
            net.blocks.push_back({norm(), linear(net.heads.qkv_width(), r.C, r.family != Llama),
                                  linear(r.C, net.heads.out_width(), !gated), norm(),
                                  linear(gated ? 2 * r.H : r.H, r.C, r.family != Llama), linear(r.C, r.H, !gated)});
            caches.push_back({random(cache_at(r.N + 1, 0, 0), 2), random(cache_at(r.N + 1, 0, 0), 2), capacity});
        }
        net.lnf = norm();
        net.head = linear(static_cast<int>(round_up(r.V, 8)), r.C, false, true);
    }

    // The logits of one token. Stores its keys and values in the host's copy of the caches.
    Values step(int slot, int position, int token) {
        Values x(row.C);
        const floatX *wte = on_host(net.wte), *wpe = on_host(net.wpe);
        for (int64_t c = 0; c < row.C; c++) x[c] = at(wte, token * row.C + c) + at(wpe, position * row.C + c);
        const auto add = [&](const Values& branch) {
            for (int c = 0; c < row.C; c++) x[c] += branch[c];
        };
        for (int l = 0; l < row.L; l++) {
            const BlockWeights& w = net.blocks[l];
            add(apply(w.attproj, attend(apply(w.qkv, normed(w.ln1, x)), caches[l], slot, position)));
            add(apply(w.fcproj, activated(apply(w.fc, normed(w.ln2, x)))));
        }
        return apply(net.head, normed(net.lnf, x));
    }

    Tensor<floatX>& tensor_at(const floatX* pointer) {
        return *std::find_if(tensors_.begin(), tensors_.end(), [&](const auto& t) { return t.ptr() == pointer; });
    }

    const Row row;
    const int capacity;
    NetworkWeights net{};
    std::vector<KvCache> caches;

  private:
    ModelConfig rope_config() const {
        ModelConfig config;
        config.max_seq_len = capacity;
        config.head_size = row.HS;
        return config;
    }
    floatX* random(int64_t count, float radius, float centre = 0) {
        return tensors_.emplace_back(uniform(count, radius, centre)).ptr();
    }
    NormWeights norm() {
        const NormSpec spec{row.llama_like() ? NormKind::Rms : NormKind::Layer, 1e-2f};
        return {spec, random(row.C, 0.3f, 1), row.llama_like() ? nullptr : random(row.C, 0.3f)};
    }
    // The host's copy of a quantised matrix is what that stands for.
    Linear linear(int OC, int C, bool biased, bool is_head = false) {
        const float radius = std::sqrt(3.0f / static_cast<float>(C));
        floatX* weight = random(int64_t{OC} * C, radius);
        const auto packed = pack_matrix(weight, OC, C, is_head ? head_format(row.weights) : row.weights);
        if (packed) {
            unpack_matrix(weight, *packed);
            tensor_at(weight).fetch();
            device::zero(weight, sizeof(floatX) * OC * C);
        }
        return {weight, biased ? random(OC, 0.5f) : nullptr, OC, C, packed};
    }

    floatX* on_host(const floatX* pointer) { return pointer ? tensor_at(pointer).host.data() : nullptr; }
    static double at(const floatX* values, int64_t i) { return values ? widen(values[i]) : 0; }
    int64_t cache_at(int64_t slot, int head, int position) const {
        return ((slot * row.NKV + head) * capacity + position) * row.HS;
    }

    Values normed(const NormWeights& weights, Values x) {
        double mean = 0, variance = 0;
        for (const double value : x) mean += weights.spec.kind == NormKind::Layer ? value / row.C : 0;
        for (const double value : x) variance += (value - mean) * (value - mean) / row.C;
        const floatX *gain = on_host(weights.weight), *shift = on_host(weights.bias);
        const double spread = std::sqrt(variance + weights.spec.eps);
        for (int c = 0; c < row.C; c++) x[c] = (x[c] - mean) / spread * at(gain, c) + at(shift, c);
        return x;
    }

    Values apply(const Linear& linear, const Values& x) {
        const floatX *weight = on_host(linear.weight), *bias = on_host(linear.bias);
        Values y(linear.OC);
        parallel_for(linear.OC, 1024, [&](int64_t first, int64_t end) {
            for (int64_t o = first; o < end; o++) {
                y[o] = at(bias, o);
                for (int c = 0; c < linear.C; c++) y[o] += widen(weight[o * linear.C + c]) * x[c];
            }
        });
        return y;
    }

    Values activated(const Values& pre) const {
        Values act(row.H);
        for (int h = 0; h < row.H; h++) {
            const double x = pre[h];
            act[h] = row.llama_like() ? x / (1 + std::exp(-x)) * pre[row.H + h]
                                      : x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
        }
        return act;
    }

    Values attend(Values qkv, const KvCache& cache, int slot, int position) {
        const int HS = row.HS, half = HS / 2;
        for (int first = 0; net.rope_table && first < (row.NH + row.NKV) * HS; first += HS) {
            for (int i = 0; i < half; i++) {
                const double x = qkv[first + i], y = qkv[first + half + i];
                const double cosine = angles_.at(position * HS + i), sine = angles_.at(position * HS + half + i);
                qkv[first + i] = x * cosine - y * sine;
                qkv[first + half + i] = y * cosine + x * sine;
            }
        }
        floatX *keys = on_host(cache.keys), *values = on_host(cache.values);
        for (int i = 0; i < row.NKV * HS; i++) {
            const int64_t to = cache_at(slot, i / HS, position) + i % HS;
            keys[to] = narrow<floatX>(static_cast<float>(qkv[row.NH * HS + i]));
            values[to] = narrow<floatX>(static_cast<float>(qkv[(row.NH + row.NKV) * HS + i]));
        }
        Blend out(row.NH, HS);
        for (int h = 0; h < row.NH; h++) {
            const int64_t start = cache_at(slot, h / net.heads.group(), 0);
            Softmax(&qkv[h * HS], HeadRows(keys + start, HS, position + 1, HS), position, slopes_.at(h))
                .blend(out, h, HeadRows(values + start, HS, position + 1, HS));
        }
        return out.values;
    }

    std::deque<Tensor<floatX>> tensors_;
    Tensor<float> angles_, slopes_;
};

// Sequences in distinct slots, each with a rule of its own.
struct Batch {
    static std::vector<int> per_row(int N, const std::function<int(int)>& value) {
        std::vector<int> values(N);
        for (int n = 0; n < N; n++) values[n] = value(n);
        return values;
    }
    static std::vector<SamplingRule> mixed_rules(int N) {
        std::vector<SamplingRule> all(N);
        for (int n = 0; n < N; n++)
            all[n] = {n % 3 == 1 ? 0.0f : 0.9f, n % 3 == 2 ? 9 : 0, n % 3 == 2 ? 0.8f : 1, 77u + n};
        return all;
    }

    Batch(const Row& r, int capacity)
        : tokens(per_row(r.N, [&](int n) { return (7 * n + 3) % r.V; })),
          positions(per_row(r.N, [&](int n) { return n == 1 ? 0 : r.position * (r.N - n) / r.N; })),
          slots(per_row(r.N, [&](int n) { return r.N - n; })),
          drawn(std::vector<int>((r.N + 1) * capacity, -1)),
          rules(mixed_rules(r.N)),
          rows{r.N, tokens.ptr(), positions.ptr(), slots.ptr(), rules.ptr(), drawn.ptr(), capacity} {}

    std::string state() const { return tokens.download() + positions.download() + drawn.download(); }

    Tensor<int> tokens, positions, slots, drawn;
    Tensor<SamplingRule> rules;
    DecodeRows rows;
};

// Activations and logits are of order 1, and each has been rounded to floatX some tens of times on its way.
constexpr double kSlack = kFp16 ? 0.02 : kHalf ? 0.08 : 5e-5;

void check_fused(const Row& row) {
    Network network(row);
    const std::unique_ptr<FusedDecoder> fused = make_fused_decoder(network.net, network.caches);
    expect(fused && fused->max_rows() >= row.N, "a GPU has a fused decoder for these shapes");
    if (!fused || fused->max_rows() < row.N) return;

    const int Vp = network.net.head.OC;
    Batch stepwise(row, network.capacity), resampled(row, network.capacity), at_once(row, network.capacity);
    const Tensor<float> logits(int64_t{row.N} * Vp), last_logits(logits.size());
    for (int step = 0; step < kSteps; step++) {
        Values want;
        for (int n = 0; n < row.N; n++) {
            const Values own =
                network.step(stepwise.slots.host[n], stepwise.positions.fetch()[n], stepwise.tokens.fetch()[n]);
            want.insert(want.end(), own.begin(), own.end());
        }
        fused->extend(stepwise.rows, logits.ptr(), 1);
        expect_close("logits", logits, [&](int64_t i) { return Expected{want[i], kSlack}; });
        sample_next(resampled.rows, logits.ptr(), row.V, Vp);
        expect(stepwise.state() == resampled.state(), "it draws what sample_next draws from those logits");
    }
    for (const KvCache& cache : network.caches) {
        for (const floatX* pointer : {cache.keys, cache.values}) {
            const Tensor<floatX>& stored = network.tensor_at(pointer);
            expect_close("the cache", stored, [&](int64_t i) { return Expected{stored.at(i), kSlack}; });
            // The new entries of one head are spoilt, so that the next call must write them before it reads them.
            for (int n = 0; n < row.N; n++) {
                const int64_t start =
                    (int64_t{at_once.slots.host[n]} * row.NKV * network.capacity + at_once.positions.host[n]) * row.HS;
                device::zero(stored.ptr() + start, sizeof(floatX) * kSteps * row.HS);
            }
        }
    }
    fused->extend(at_once.rows, last_logits.ptr(), kSteps);
    expect(at_once.state() == stepwise.state(), "several steps in one call draw what single steps do");
    expect(last_logits.download() == logits.download(), "and leave the same logits");
}

// Each of these networks would get wrong logits from the kernel, so the ops must be left to run it.
void check_declines(const Row& row) {
    const Network network(row);
    expect(make_fused_decoder(network.net, network.caches) != nullptr, "it takes the network as it is");
    const auto expect_declined = [&](const char* what, auto change) {
        NetworkWeights net = network.net;
        change(net.blocks.back());
        expect(!make_fused_decoder(net, network.caches), format("it declines a block with %s", what));
    };
    const e4m3 weight{};
    expect_declined("FP8 weights", [&](BlockWeights& block) { block.fc.fp8.weight = &weight; });
    expect_declined("a norm that writes FP8", [](BlockWeights& block) { block.ln1.e4m3_out = true; });
    expect_declined("another kind of norm", [](BlockWeights& block) { block.ln2.spec.kind = NormKind::Rms; });
    expect_declined("another epsilon", [](BlockWeights& block) { block.ln2.spec.eps *= 2; });
    expect_declined("a norm with no weight", [](BlockWeights& block) { block.ln1.weight = nullptr; });
    expect_declined("another width", [](BlockWeights& block) { block.fc.OC = block.fcproj.C = 8; });
}

// clang-format off
const bool fused_steps = add_rows("FusedDecode", check_fused, Ampere, {
    // kind family  N position L  C    H     NH  NKV HS   V
    {Small, Gpt2,   1, 5,    2, 64,   256,   1,  1,  64,  300},
    {Small, Offset, 3, 40,   1, 72,   136,   2,  2,  32,  66},
    {Small, Llama,  2, 700,  2, 48,   104,   3,  1,  16,  66},
    {Small, Qwen2,  8, 9,    1, 40,   88,    4,  2,  24,  21},
    {Small, Alibi,  1, 330,  1, 8,    8,     2,  1,  128, 3},
    {Small, Llama,  1, 2,    1, 1048, 8,     1,  1,  8,   9},
    {Small, Gpt2,   2, 3,    1, 8,    8,     1,  1,  8,   2100},
    {Large, Llama,  2, 40,   1, 64,   128,   1,  1,  64,  128256},
    {Large, Gpt2,   1, 287,  3, 768,  3072,  12, 12, 64,  50257},
    {Large, Offset, 8, 1020, 2, 768,  3072,  12, 12, 64,  4225},
    {Large, Gpt2,   2, 321,  2, 1600, 6400,  25, 25, 64,  4225},
    {Large, Llama,  5, 2500, 2, 576,  1536,  9,  3,  64,  49152},
    {Large, Llama,  1, 900,  1, 4096, 14336, 32, 8,  128, 1000},
    {Large, Qwen2,  4, 700,  2, 896,  4864,  14, 2,  64,  1000},
    {Large, Alibi,  3, 400,  2, 256,  1024,  144, 12, 32, 259},
    {Large, Alibi,  1, 100,  2, 512,  2048,  2,  1,  256, 259},
});
const bool fused_quantised = kHalf && add_rows("FusedDecode", check_fused, Ampere, {
    {Small, Llama,  1, 5,    1, 328,  136,   2,  1,  64,  66,   WeightFormat::Int4},
    {Small, Gpt2,   5, 5,    1, 72,   4360,  1,  1,  64,  66,   WeightFormat::Int4},
    {Small, Qwen2,  2, 5,    1, 136,  2200,  2,  1,  64,  66,   WeightFormat::Int8},
    {Large, Llama,  1, 90,   1, 4096, 14336, 32, 8,  128, 1000, WeightFormat::Int4},
    {Large, Llama,  3, 90,   2, 960,  2560,  15, 5,  64,  49152, WeightFormat::Int8},
});
const bool fused_declines = add_rows("FusedDeclines", check_declines, Ampere, {
    {Small, Gpt2,   1, 5,    2, 64,   256,   1,  1,  64,  300},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
