// The KV cache, attention over it, and the sampler.
#include "dev/test/ops/attention_reference.h"
#include "llmc/ops/decode.h"

namespace llmc::test {
namespace {

// ---- The cache and attention

enum Slopes { NoAlibi, Alibi };

enum Layout { Dense, Paged };

struct Row {
    Kind kind;
    int N, longest, NH, NKV, HS;  // `longest` is the most positions that a row attends to, or the prompt's length
    Slopes slopes = NoAlibi;
    Layout layout = Dense;
    int window = kNoWindow;

    std::string name() const {
        return format("N%d_T%d_NH%d_NKV%d_HS%d%s%s%s", N, longest, NH, NKV, HS, slopes == Alibi ? "_Alibi" : "",
                      layout == Paged ? "_Paged" : "", window == kNoWindow ? "" : "_Window");
    }
};

// A cache full of earlier values, and what it should hold after each `store`.
struct Cache {
    Cache(const Row& r, int slot_count, int positions)
        : row(r),
          capacity(positions),
          pages(static_cast<int>(ceil_div(positions, kPagePositions))),
          table(shuffled(r.layout == Paged ? slot_count * pages : 0)),
          keys(
              uniform(int64_t{slot_count} * r.NKV * (r.layout == Paged ? pages * kPagePositions : capacity) * r.HS, 2)),
          values(uniform(keys.size(), 2)) {}

    static std::vector<int> shuffled(int count) {
        std::vector<int> order(count);
        for (int i = 0; i < count; i++) order[i] = i, std::swap(order[i], order[next_seed() % (i + 1)]);
        return order;
    }
    int64_t offset(int64_t slot, int head, int position) const {
        if (row.layout != Paged) return ((slot * row.NKV + head) * capacity + position) * row.HS;
        const int64_t page = table.host[slot * pages + position / kPagePositions];
        return ((page * row.NKV + head) * kPagePositions + position % kPagePositions) * row.HS;
    }
    KvCache view() const { return {keys.ptr(), values.ptr(), capacity, table.ptr()}; }
    HeadRows gather(const Tensor<floatX>& tensor, int slot, int head, int count) const {
        std::vector<floatX> dense(int64_t{count} * row.HS);
        for (int t = 0; t < count; t++)
            std::copy_n(&tensor.host[offset(slot, head, t)], row.HS, &dense[int64_t{t} * row.HS]);
        return {dense.data(), row.HS, count, row.HS};
    }
    // Row `index` of `want` becomes what a query of head h sees from a position.
    void attend(Blend& want, int64_t index, const floatX* query, int slot, int h, int position, double slope) const {
        const int kv_head = h / (row.NH / row.NKV), first = std::max(0, position + 1 - row.window);
        Softmax(HeadRows(query, 0, 1, row.HS)[0], gather(keys, slot, kv_head, position + 1), position, slope, first)
            .blend(want, index, gather(values, slot, kv_head, position + 1));
    }
    void store(int slot, int position, const floatX* qkv_row) {
        for (int head = 0; head < row.NKV; head++) {
            const floatX* key = qkv_row + (row.NH + head) * row.HS;
            std::copy_n(key, row.HS, &keys.host[offset(slot, head, position)]);
            std::copy_n(key + row.NKV * row.HS, row.HS, &values.host[offset(slot, head, position)]);
        }
    }
    void expect_stored() const {
        expect_close("keys", keys, [&](int64_t i) { return Expected{keys.at(i), 0}; });
        expect_close("values", values, [&](int64_t i) { return Expected{values.at(i), 0}; });
    }

    const Row row;
    const int capacity, pages;
    const Tensor<int> table;
    Tensor<floatX> keys, values;
};

void check_cache_prompt(const Row& row) {
    const Heads heads{row.NH, row.NKV, row.HS};
    Cache cache(row, row.N + 1, row.longest + 2);
    const Tensor<floatX> qkv(uniform(int64_t{row.longest} * heads.qkv_width()));
    cache_prompt(cache.view(), row.N - 1, qkv.ptr(), heads, row.longest);
    for (int64_t t = 0; t < row.longest; t++) cache.store(row.N - 1, t, &qkv.host[t * heads.qkv_width()]);
    cache.expect_stored();
}

void check_attention_decode(const Row& row) {
    const Tensor<float> slopes(alibi_slopes(row.slopes == Alibi ? row.NH : 0));
    const Heads heads{row.NH, row.NKV, row.HS, slopes.ptr(), row.window};
    const int64_t N = row.N, width = heads.qkv_width();
    Cache cache(row, row.N + 1, row.longest);
    std::vector<int> places = random_ids(N, row.longest), slot_ids(N);
    places.back() = 0;
    places.front() = row.longest - 1;
    for (int n = 0; n < N; n++) slot_ids[n] = row.N - n;
    const Tensor<int> positions(places), slots(slot_ids);
    const Tensor<floatX> qkv(uniform(N * width, 2)), out(N * heads.out_width()), alone(heads.out_width());
    DecodeRows rows{row.N, nullptr, positions.ptr(), slots.ptr(), nullptr, nullptr, cache.capacity};
    run_twice({&out, &cache.keys, &cache.values},
              [&] { attention_decode(out.ptr(), qkv.ptr(), cache.view(), rows, heads); });

    for (int n = 0; n < N; n++) cache.store(slot_ids[n], places[n], &qkv.host[n * width]);
    cache.expect_stored();
    Blend want(row.N * row.NH, row.HS);
    parallel_for(N * row.NH, 16, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
            const auto n = static_cast<int>(i / row.NH), h = static_cast<int>(i % row.NH);
            cache.attend(want, i, &qkv.host[n * width + int64_t{h} * row.HS], slot_ids[n], h, places[n], slopes.at(h));
        }
    });
    expect_close("out", out, [&](int64_t i) { return rounded(want.at(i / row.HS, i % row.HS)); });

    if (row.N == 1 || row.kind == Misaligned) return;
    rows.N = 1;
    attention_decode(alone.ptr(), qkv.ptr(), cache.view(), rows, heads);
    expect(alone.download() == out.download().substr(0, alone.bytes()), "a row alone gives the same bits");
}

// Each sequence brings up to 150 new positions, cut at random. An empty chunk and a row of no chunk lie between them.
void check_attention_chunks(const Row& row) {
    const Tensor<float> slopes(alibi_slopes(row.slopes == Alibi ? row.NH : 0));
    const Heads heads{row.NH, row.NKV, row.HS, slopes.ptr(), row.window};
    Cache cache(row, row.N + 1, row.longest);
    std::vector<PromptChunk> chunks;
    std::vector<std::pair<int, int>> places;  // each row's slot and position
    for (int slot = row.N; slot > 0; slot--) {
        const int end = slot == row.N ? row.longest : 1 + static_cast<int>(next_seed() % row.longest);
        for (int position = std::max(0, end - 150); position < end;) {
            const int rows = std::min<int>(
                end - position, chunks.empty() ? PromptChunk::kMaxRows : 1 + next_seed() % PromptChunk::kMaxRows);
            chunks.push_back({static_cast<int>(places.size()), rows, slot, position});
            for (int i = 0; i < rows; i++) places.emplace_back(slot, position++);
        }
        chunks.push_back({0, 0, 0, 0});
        places.emplace_back(-1, 0);
    }
    const int64_t N = places.size(), width = heads.qkv_width();
    const Tensor<PromptChunk> table(chunks);
    const Tensor<floatX> qkv(uniform(N * width, 2)), out(uniform(N * heads.out_width()));
    run_twice({&out, &cache.keys, &cache.values}, [&] {
        attention_chunks(out.ptr(), qkv.ptr(), cache.view(), {table.ptr(), static_cast<int>(chunks.size())}, heads);
    });
    for (int64_t n = 0; n < N; n++) {
        if (places[n].first >= 0) cache.store(places[n].first, places[n].second, &qkv.host[n * width]);
    }
    cache.expect_stored();
    Blend want(static_cast<int>(N * row.NH), row.HS);
    parallel_for(N * row.NH, 16, [&](int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i++) {
            const auto [slot, position] = places[i / row.NH];
            const auto h = static_cast<int>(i % row.NH);
            if (slot >= 0)
                cache.attend(want, i, &qkv.host[i / row.NH * width + int64_t{h} * row.HS], slot, h, position,
                             slopes.at(h));
        }
    });
    expect_close("out", out, [&](int64_t i) {
        return places[i / heads.out_width()].first < 0 ? Expected{out.at(i), 0}
                                                       : rounded(want.at(i / row.HS, i % row.HS));
    });
}

// clang-format off
const bool chunked = add_rows("AttentionChunks", check_attention_chunks, {
    {Small, 1, 1, 1, 1, 64},
    {Small, 2, 171, 2, 1, 64, Alibi, Paged},
    {Small, 1, 200, 1, 1, 128, NoAlibi, Paged, 45},
    {Small, 2, 40, 3, 1, 20, Alibi, Paged, 9},
    {Misaligned, 1, 9, 2, 1, 64},
    {Large, 3, 1100, 8, 2, 64, NoAlibi, Paged},
    {Large, 3, 700, 6, 2, 128, Alibi, Dense, 300},
});

const bool prompts = add_rows("CachePrompt", check_cache_prompt, {
    {Small, 1, 1, 1, 1, 1},
    {Small, 2, 7, 6, 2, 6},
    {Small, 3, 65, 4, 4, 64},
    {Small, 2, 9, 3, 1, 80},
    {Misaligned, 2, 5, 2, 1, 32},
    {Large, 2, 1024, 12, 12, 64},
});

const bool decodes = add_rows("AttentionDecode", check_attention_decode, {
    {Small, 1, 1, 2, 2, 64},
    {Small, 3, 7, 2, 2, 64},
    {Small, 3, 64, 2, 2, 64},
    {Small, 3, 65, 4, 2, 32},
    {Small, 2, 130, 3, 1, 128},
    {Small, 3, 600, 1, 1, 64},
    {Small, 2, 200, 4, 1, 80},
    {Small, 2, 33, 5, 1, 96},
    {Small, 2, 65, 12, 2, 6},
    {Small, 2, 33, 7, 1, 20},
    {Small, 2, 33, 8, 1, 64},
    {Small, 2, 33, 12, 1, 32},
    {Small, 2, 65, 2, 1, 160},
    {Small, 3, 200, 6, 2, 64, Alibi},
    {Small, 2, 33, 3, 3, 6, Alibi},
    {Small, 2, 1100, 11, 1, 64, Alibi, Paged},
    {Small, 35, 600, 2, 1, 128, NoAlibi, Paged, 530},
    {Small, 2, 400, 2, 1, 24, NoAlibi, Paged, 350},
    {Large, 40, 3000, 8, 2, 64, NoAlibi, Paged},
    {Large, 2, 20000, 4, 1, 128, NoAlibi, Paged},
    {Misaligned, 2, 9, 2, 1, 64, Alibi},
    {Large, 1, 1024, 12, 12, 64},
    {Large, 64, 288, 12, 12, 64},
    {Large, 5, 4099, 14, 2, 128, Alibi},
    {Large, 16384, 2, 4, 2, 32},
});
// clang-format on

// ---- The sampler

enum Logits { Spread, Ties, High, Low, Flat, Infinite };

struct SampleRow {
    Kind kind;
    int N, V, Vp;
    Logits logits;
    float temperature = 1;
    int top_k = 0;
    float top_p = 1;

    std::string name() const {
        const char* const names[] = {"Spread", "Ties", "High", "Low", "Flat", "Infinite"};
        return format("N%d_V%d_Vp%d_%s_Temperature%ld_K%d_P%ld", N, V, Vp, names[logits],
                      std::lround(100 * temperature), top_k, std::lround(100 * top_p));
    }
};

std::vector<float> draw_logits(const SampleRow& row) {
    std::vector<float> logits = uniform<float>(int64_t{row.N} * row.Vp);
    for (size_t i = 0; i < logits.size(); i++) {
        const float x = logits[i],
                    by_kind[] = {
                        9 * x * x * x, std::round(3 * x), 97 + 3 * x, -120 + 10 * x, -2, x < -0.5f ? -INFINITY : x};
        logits[i] = static_cast<int>(i % row.Vp) < row.V ? by_kind[row.logits] : 1e4f;  // padding must never win
    }
    for (int n = 0; row.logits == Infinite && n < row.N; n++) logits[n * row.Vp + (n * 701 + 1500) % row.V] = INFINITY;
    return logits;
}

// Whether a sampler that sums in fp32 may draw `token`.
bool may_draw(int token, const float* logits, int V, const SamplingRule& rule, double coin) {
    constexpr double kMassSlack = 1e-5;
    if (token < 0 || token >= V) return false;
    const float* top = std::max_element(logits, logits + V);
    if (rule.temperature == 0 || *top == INFINITY) return token == top - logits;
    std::vector<float> ranked(logits, logits + V);
    std::sort(ranked.begin(), ranked.end(), std::greater<>());
    const auto weight = [&](float logit) { return std::exp((double{logit} - ranked[0]) / rule.temperature); };
    const auto coin_picks_token = [&](float least) {
        double before = 0, total = 0;
        for (int v = 0; v < V; v++) {
            if (v == token) before = total;
            if (logits[v] >= least) total += weight(logits[v]);
        }
        return logits[token] >= least && before / total <= coin + kMassSlack &&
               (before + weight(logits[token])) / total > coin - kMassSlack;
    };
    const float kth = ranked[rule.top_k > 0 ? std::min(rule.top_k, V) - 1 : V - 1];
    if (rule.top_p >= 1) return coin_picks_token(kth);
    double kept = 0, mass = 0;
    for (int v = 0; v < V && ranked[v] >= kth; v++) kept += weight(ranked[v]);
    for (int v = 0; v < V && ranked[v] >= kth && mass < rule.top_p + kMassSlack; v++) {
        mass += weight(ranked[v]) / kept;
        if (mass >= rule.top_p - kMassSlack && coin_picks_token(ranked[v])) return true;
    }
    return false;
}

void check_sample_next(const SampleRow& row) {
    constexpr int kCapacity = 5;
    std::vector<SamplingRule> rules_before;
    std::vector<int> slot_ids;
    for (int n = 0; n < row.N; n++) {
        const uint64_t rng = (uint64_t{next_seed()} << 20) + 1;
        const bool greedy = n == 2;  // rules differ within a batch
        rules_before.push_back({greedy ? 0 : row.temperature, row.top_k, row.top_p, rng});
        slot_ids.push_back(row.N - n);
    }
    const std::vector<int> places = random_ids(row.N, kCapacity);
    std::vector<int> want_drawn((row.N + 1) * kCapacity, -7);
    const Tensor<float> logits(draw_logits(row));
    const std::string logits_before = logits.download();
    Tensor<int> tokens(row.N), positions(places), slots(slot_ids), drawn(want_drawn);
    Tensor<SamplingRule> rules(rules_before);
    const DecodeRows rows{row.N, tokens.ptr(), positions.ptr(), slots.ptr(), rules.ptr(), drawn.ptr(), kCapacity};
    run_twice({&tokens, &positions, &drawn, &rules}, [&] { sample_next(rows, logits.ptr(), row.V, row.Vp); });

    tokens.fetch();
    positions.fetch();
    rules.fetch();
    parallel_for(row.N, 2, [&](int64_t first, int64_t end) {
        for (int n = first; n < end; n++) {
            SamplingRule rule = rules_before[n];
            const double coin = rule.temperature == 0 ? 0 : random_coin(rule.rng);
            expect(may_draw(tokens.host[n], &logits.host[int64_t{n} * row.Vp], row.V, rule, coin),
                   format("row %d may draw %d with coin %.7f", n, tokens.host[n], coin));
            expect(rules.host[n].rng == rule.rng, format("row %d's generator moves by the coins it drew", n));
            expect(positions.host[n] == places[n] + 1, format("row %d's position advances", n));
            want_drawn[slot_ids[n] * kCapacity + places[n]] = tokens.host[n];
        }
    });
    expect(drawn.fetch() == want_drawn, "`drawn` gains the tokens and nothing else");
    expect(logits.download() == logits_before, "the logits are left as they are");
}

// clang-format off
const bool samples = add_rows("SampleNext", check_sample_next, {
    {Small, 3, 1, 1, Spread},
    {Small, 12, 4, 4, High},
    {Small, 12, 4, 128, Low},
    {Small, 8, 66, 128, Spread},
    {Small, 8, 259, 259, Flat},
    {Small, 8, 321, 384, Spread, 0.7f},
    {Small, 4, 321, 384, High, 0.01f},
    {Small, 4, 321, 384, Ties, 0},
    {Small, 4, 321, 384, Low, 0},
    {Small, 4, 321, 384, Spread, 1, 1},
    {Small, 8, 321, 384, Spread, 3, 5},
    {Small, 8, 321, 384, Low, 3, 40},
    {Small, 8, 321, 384, Ties, 1, 3},
    {Small, 4, 66, 128, Spread, 1, 1000},
    {Small, 8, 321, 384, Spread, 1, 0, 0.6f},
    {Small, 4, 321, 384, Spread, 1, 0, 0.01f},
    {Small, 8, 321, 384, Ties, 1, 0, 0.1f},
    {Small, 8, 259, 384, Flat, 1, 2, 0.5f},
    {Small, 8, 321, 384, Spread, 4, 20, 0.5f},
    {Small, 3, 50257, 50304, Spread},
    {Small, 2, 50257, 50304, Spread, 0.8f, 40, 0.9f},
    {Small, 2, 9000, 9000, High, 1, 0, 0.9f},
    {Small, 2, 9000, 9000, Spread, 1, 700},
    {Small, 2, 2000, 2000, Flat, 1, 0, 0.9f},
    {Small, 4, 2000, 2000, Infinite},
    {Small, 6, 2000, 2000, Infinite, 1, 3},
    {Small, 6, 2000, 2000, Infinite, 1, 5, 0.9f},
    {Small, 4, 2000, 2000, Infinite, 1, 0, 0.9f},
    {Large, 2, 270000, 270000, Spread, 1, 50, 0.9f},
    {Small, 1, 128256, 128256, Ties, 0},
    {Misaligned, 2, 321, 384, Spread, 1, 9, 0.9f},
    {Large, 64, 50257, 50304, Spread},
    {Large, 16, 50257, 50304, Spread, 0.8f, 0, 0.9f},
    {Large, 16, 128256, 128256, Ties, 1, 50, 0.95f},
});
// clang-format on

}  // namespace
}  // namespace llmc::test
