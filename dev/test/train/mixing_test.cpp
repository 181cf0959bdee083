// The mixed order and the spread of validation, at sizes that no test could write to disk and in the loader.
#include <sys/resource.h>

#include <map>
#include <numeric>
#include <set>

#include "dev/test/train/trainer.h"
#include "llmc/data/loader.h"

namespace llmc::test {
namespace {

using Place = std::pair<int, int64_t>;

std::vector<Place> places(RowOrder& order, uint64_t first, int64_t count) {
    std::vector<Place> found;
    for (int64_t i = 0; i < count; i++) {
        const auto [shard, row] = order.at(first + i);
        found.emplace_back(shard, row);
    }
    return found;
}

// Pearson's statistic against equal counts, in standard deviations from its mean.
double chi_square_score(const std::vector<int>& counts) {
    const auto bins = static_cast<double>(counts.size());
    const double expected = std::accumulate(counts.begin(), counts.end(), 0.0) / bins;
    double sum = 0;
    for (const int count : counts) sum += (count - expected) * (count - expected) / expected;
    return (sum - (bins - 1)) / std::sqrt(2 * (bins - 1));
}

// Checkpoints hold only a position. These values come from a separate implementation in Python.
TEST(MixedOrder, NeverChanges) {
    const RowCounts rows = {{5, 100'000}, {2'000'000'000, 2'000'000'000, 2'000'000'000}};
    EXPECT_EQ(places(*mixed_order(rows, {}, 42), 7'000'000'000, 3),
              (std::vector<Place>{{3, 1807885686}, {2, 1467191334}, {3, 230737964}}));
    EXPECT_EQ(places(*mixed_order(rows, {2, 1}, 7), 1'000'000, 4),
              (std::vector<Place>{{1, 16129}, {1, 20035}, {3, 562675774}, {1, 10688}}));
}

TEST(MixedOrder, EachSourceHasItsShareOfAnyStretchAndEpochsOfItsOwn) {
    std::mt19937 rng(1);
    for (int trial = 0; trial < 40; trial++) {
        RowCounts rows(1 + rng() % 4);
        std::vector<double> weights;
        std::vector<size_t> source_of;
        for (size_t source = 0; source < rows.size(); source++) {
            rows[source].resize(1 + rng() % 3);
            for (int64_t& count : rows[source]) count = 1 + static_cast<int64_t>(rng() % 150);
            source_of.resize(source_of.size() + rows[source].size(), source);
            weights.push_back(0.1 * static_cast<double>(1 + rng() % 30));
        }
        const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
        std::vector<std::set<Place>> epoch(rows.size());
        std::vector<int> taken(rows.size());
        int position = 0;
        for (const Place& place : places(*mixed_order(rows, weights, trial), 0, 1500)) {
            const size_t source = source_of.at(place.first);
            const int64_t shard =
                place.first - (std::find(source_of.begin(), source_of.end(), source) - source_of.begin());
            ASSERT_LT(place.second, rows[source][shard]);
            if (taken[source]++ % std::accumulate(rows[source].begin(), rows[source].end(), int64_t{0}) == 0) {
                epoch[source].clear();
            }
            ASSERT_TRUE(epoch[source].insert(place).second) << "trial " << trial;
            ASSERT_NEAR(taken[source], ++position * weights[source] / sum, rows.size()) << "trial " << trial;
        }
    }
}

TEST(MixedOrder, AShortRunSamplesATrillionTokensEvenly) {
    constexpr int kShards = 10'000, kRows = 97'656, kDrawn = 100'000;
    const std::vector<Place> drawn = places(*mixed_order({std::vector<int64_t>(kShards, kRows)}, {}, 42), 0, kDrawn);
    std::vector<int> by_shard(kShards), by_row(100), by_neighbour(400);
    for (int i = 0; i < kDrawn; i++) {
        by_shard.at(drawn[i].first)++;
        by_row.at(drawn[i].second * 100 / kRows)++;
        if (i % 2 == 1) by_neighbour[drawn[i - 1].first / 500 * 20 + drawn[i].first / 500]++;
    }
    for (const auto& counts : {by_shard, by_row, by_neighbour}) EXPECT_NEAR(chi_square_score(counts), 0, 4);
    EXPECT_EQ(std::set<Place>(drawn.begin(), drawn.end()).size(), drawn.size());
}

TEST(MixedOrder, EveryOrderOfAFewRowsIsAsLikely) {
    const auto order = mixed_order({{4}}, {}, 42);
    std::map<std::vector<Place>, int> seen;
    for (uint64_t epoch = 0; epoch < 4800; epoch++) seen[places(*order, 4 * epoch, 4)]++;
    std::vector<int> counts;
    for (const auto& entry : seen) counts.push_back(entry.second);
    EXPECT_EQ(counts.size(), 24u);
    EXPECT_NEAR(chi_square_score(counts), 0, 4);
}

TEST(SpreadOrder, TakesTheMiddlesOfEqualPartsOfEverySource) {
    const auto spread = [](const RowCounts& rows, const std::vector<double>& weights, int count, int read) {
        return places(*spread_order(rows, weights, count), 0, read);
    };
    EXPECT_EQ(spread({{60, 40}}, {}, 5, 6), (std::vector<Place>{{0, 10}, {0, 30}, {0, 50}, {1, 10}, {1, 30}, {-1, 0}}));
    EXPECT_EQ(spread({{1000}, {}, {3}}, {}, 3, 3), (std::vector<Place>{{0, 250}, {0, 750}, {1, 1}}));
    EXPECT_EQ(spread({{1000}, {6}}, {1, 3}, 4, 4), (std::vector<Place>{{0, 500}, {1, 1}, {1, 3}, {1, 5}}));
    EXPECT_EQ(spread({{1}, {2}}, {9, 1}, 100, 4), (std::vector<Place>{{0, 0}, {1, 0}, {1, 1}, {-1, 0}}));
}

TEST(MixedLoader, ReadsMoreShardsThanItMayKeepOpen) {
    constexpr int kShards = 150;
    const TempDir dir;
    write_shard(dir / "pattern", {0, 0}, kShards);
    std::string bytes = read_bytes(dir / "pattern");
    for (int shard = 0; shard < kShards; shard++) {
        bytes[bytes.size() - 2] = static_cast<char>(shard);
        write_bytes(dir / format("%03d.bin", shard), bytes);
    }
    const auto read_an_epoch = [&] {
        const rlimit few{64, 64};
        ::setrlimit(RLIMIT_NOFILE, &few);
        Loader loader({{dir / "*.bin"}, kShards, 1, kShards, true, 42, 0, 1, DataOrder::Mixed});
        loader.next();
        std::_Exit(std::set<int>(loader.targets(), loader.targets() + kShards).size() == kShards ? 0 : 1);
    };
    EXPECT_EXIT(read_an_epoch(), testing::ExitedWithCode(0), "");
}

// Examples of a one-token prompt and a one-token completion, which is the example's number.
void write_examples(const std::string& path, int first, int count) {
    std::vector<int> marked;
    for (int example = first; example < first + count; example++)
        marked.insert(marked.end(), {0, as_prompt(1), example});
    ShardWriter shard(path, 1 << 20, 0);
    shard.write(marked.data(), static_cast<int64_t>(marked.size()));
    shard.commit();
}

TEST(MixedLoader, WeighsExamplesAndPlainText) {
    const TempDir dir;
    write_examples(dir / "pairs.bin", 100, 30);
    write_shard(dir / "plain.bin", std::vector<int>(4001, 2), 1 << 20);
    Loader loader({{dir / "pairs.bin", dir / "plain.bin"}, 40, 4, 1 << 20, true, 42, 0, 1, DataOrder::Mixed, {3, 1}});
    loader.next();
    const std::multiset<int> targets(loader.targets(), loader.targets() + 160);
    for (int example = 100; example < 130; example++) EXPECT_EQ(targets.count(example), 1u);
    EXPECT_EQ(targets.count(2), 40u);
    EXPECT_EQ(loader.batch_share(), 0.75 * 0.5 + 0.25);
    EXPECT_EQ(loader.target_share(), 0.625f);
}

TEST(ExampleRows, OpenWithTheSeparatorOnlyIfItIsBeginOfText) {
    const TempDir dir;
    for (const bool begins_text : {false, true}) {
        const std::vector<int> marked = {9, as_prompt(1), 2};
        ShardWriter writer(dir / "pair.bin", 10, 9, begins_text);
        writer.write(marked.data(), 3);
        writer.commit();
        const ShardReader shard(dir / "pair.bin");
        std::vector<int> row(6);  // the inputs, then the targets
        ExampleRows(shard, 3).read(shard, 0, 10, &row[0], &row[3]);
        EXPECT_EQ(row, (begins_text ? std::vector{9, 1, 2, -1, 2, 9} : std::vector{1, 2, 0, 2, 9, -1}));
    }
}

TEST(ExampleRows, AreTheSameFromTheTemporaryFile) {
    const TempDir dir;
    std::shared_ptr<ExampleRows::SpillFile> file;
    for (const int T : {2, 5}) {
        write_examples(dir / "pairs.bin", 100, 30);
        const ShardReader shard(dir / "pairs.bin");
        const ExampleRows kept(shard, T);
        ExampleRows spilled(shard, T);
        spilled.spill_to(file);
        ASSERT_EQ(spilled.size(), T == 2 ? 30 : 15);
        for (int64_t row = 0; row <= kept.size(); row++) {
            std::array<int, 10> expected{}, actual{};
            kept.read(shard, row, 200, &expected[0], &expected[5]);
            spilled.read(shard, row, 200, &actual[0], &actual[5]);
            EXPECT_EQ(actual, expected);
        }
    }
}

}  // namespace
}  // namespace llmc::test
