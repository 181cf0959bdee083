// The loader, the state file, outlier scores, long HellaSwag rows and the choices of --text, without a whole run.
#include <fcntl.h>
#include <unistd.h>

#include <set>

#include "dev/test/train/trainer.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/store/checkpoint_writer.h"
#include "llmc/train/outliers.h"
#include "llmc/train/recipe.h"

namespace llmc::test {
namespace {

TEST(Loader, ReadsShuffledBatchesPastTwoGibibytes) {
    constexpr int kTokens = 1'500'000'000, kBatch = 1 << 20;
    const TempDir dir;
    const int file = ::open((dir / "sparse.bin").c_str(), O_WRONLY | O_CREAT, 0600);
    const Header header = make_header(FileKind::kShard16, 1, {kTokens});
    ASSERT_EQ(::write(file, header.data(), kHeaderBytes), 1024);
    ASSERT_EQ(::ftruncate(file, 1024 + int64_t{2} * kTokens), 0);
    Loader loader({{dir / "sparse.bin"}, 1024, 1024, 2000, true});
    int highest = 0;
    for (int i = 0; i < 20; i++) {
        const auto block = static_cast<uint16_t>(loader.state().block_order[i]);
        ASSERT_EQ(::pwrite(file, &block, 2, 1024 + 2 * (int64_t{block} * kBatch + 1)), 2);
        loader.next();
        EXPECT_EQ(loader.targets()[0], block);
        highest = std::max<int>(highest, block);
    }
    ::close(file);
    EXPECT_GT(highest, 1024);
}

TEST(Loader, VisitsEveryBlockOnceAnEpochAndLeavesOutShortShards) {
    const TempDir dir;
    std::filesystem::create_directory(dir / "odd [name]*");
    std::vector<int> expected;
    for (int shard = 0, id = 0; shard < 4; shard++) {
        std::vector<int> ids(std::array{61, 6, 30, 0}[shard]);
        for (int& value : ids) value = id++;
        write_shard(dir / format("odd [name]*/%d.bin", shard), ids, 100);
        for (size_t first = 0; first + 6 < ids.size(); first += 6) expected.push_back(ids[first]);
    }
    Loader loader({{glob_literal(dir / "odd [name]*") + "/*.bin"}, 2, 3, 100, true});
    EXPECT_EQ(loader.shards().size(), 2u);
    for (int epoch = 0; epoch < 3; epoch++) {
        std::vector<int> firsts;
        while (firsts.size() < expected.size()) {
            loader.next();
            firsts.push_back(loader.inputs()[0]);
            EXPECT_EQ(loader.targets()[5], loader.inputs()[0] + 6);
        }
        EXPECT_NE(firsts, expected);
        std::sort(firsts.begin(), firsts.end());
        EXPECT_EQ(firsts, expected);
    }
}

// Each token's id is its place in the data, so a row's first one names it.
void expect_one_line_of_rows(DataOrder order) {
    const TempDir dir;
    constexpr int kT = 3, kTaken = 120;
    std::vector<int> epoch;
    for (int shard = 0, id = 0; shard < 3; shard++) {
        std::vector<int> ids(std::array{61, 4, 30}[shard]);
        for (int& value : ids) value = id++;
        write_shard(dir / format("%d.bin", shard), ids, 100);
        for (size_t first = 0; first + kT < ids.size(); first += kT) epoch.push_back(ids[first]);
    }
    const auto line = [&](int B, int ranks, uint32_t seed) {
        std::vector<int> rows(kTaken);
        for (int rank = 0; rank < ranks; rank++) {
            Loader loader({{dir / "*.bin"}, B, kT, 100, true, seed, rank, ranks, order});
            for (int first = rank * B; first < kTaken; first += ranks * B) {
                loader.next();
                for (int b = 0; b < B; b++) rows[first + b] = loader.inputs()[b * kT];
                for (int i = 0; i < B * kT; i++) EXPECT_EQ(loader.inputs()[i], rows[first + i / kT] + i % kT);
                for (int i = 0; i < B * kT; i++) EXPECT_EQ(loader.targets()[i], loader.inputs()[i] + 1);
            }
        }
        return rows;
    };
    const std::vector<int> rows = line(1, 1, 42);
    for (const auto& [B, ranks] : {std::pair{4, 1}, {1, 3}, {5, 2}, {8, 5}}) EXPECT_EQ(line(B, ranks, 42), rows);
    EXPECT_NE(line(1, 1, 43), rows);
    std::set<std::vector<int>> orders = {epoch};
    for (auto first = rows.begin(); first != rows.end(); first += epoch.size()) {
        EXPECT_TRUE(std::is_permutation(epoch.begin(), epoch.end(), first));
        EXPECT_TRUE(orders.emplace(first, first + epoch.size()).second);
    }
}

TEST(Loader, TheGlobalOrderIsOneLineOfRowsForAnyRanksAndMicroBatch) { expect_one_line_of_rows(DataOrder::Global); }
TEST(Loader, AndSoIsTheMixedOrder) { expect_one_line_of_rows(DataOrder::Mixed); }

// Without a manifest's checksum, as from llm.c, the reader's own checks are all there is.
TEST(StateFile, AnyDamageIsAnErrorOrHarmless) {
    device::open();
    const TempDir dir;
    write_shard(dir / "ids.bin", walk(41, 1), 66);
    Model model(gpt2_config(4, 66, 1, 1, 2));
    Runner runner(model, {2, 4, true});
    Loader loader({{dir / "ids.bin"}, 2, 4, 66, true});
    save_checkpoint(dir.path(), 3, model, runner, loader);
    const std::string path = dir / state_name(3, 0), whole = read_bytes(path);
    const size_t orders = kHeaderBytes + 12 * model.params.size();
    int refused = 0;
    const auto load = [&](const std::string& bytes) {
        write_bytes(path, bytes);
        const std::string error = error_of([&] {
            load_checkpoint(dir.path(), 3, model, runner);
            restore_loader(dir.path(), 3, model, 0, loader);
            for (int i = 0; i < 8; i++) loader.next();
        });
        if (!error.empty()) {
            EXPECT_HAS(error, path);
        }
        refused += !error.empty();
    };
    for (size_t length = 0; length < whole.size(); length += 97) load(whole.substr(0, length));
    EXPECT_EQ(refused, ceil_div(whole.size(), 97));
    for (size_t at = 0; at < orders + 60; at = at == 140 ? orders : at + 1) {
        for (const int value : {0x01, 0x7f, 0xff}) load(std::string(whole).replace(at, 1, 1, static_cast<char>(value)));
    }
    const int refused_so_far = refused;
    load(whole);
    EXPECT_EQ(refused, refused_so_far);
}

TEST(Outliers, ScoreFromThe129thValueAndIgnoreNan) {
    OutlierWindow window;
    for (int i = 0; i < 128; i++) EXPECT_TRUE(std::isnan(window.score(3.3f)));
    EXPECT_EQ(window.score(3.3f), 0);
    EXPECT_TRUE(std::isnan(window.score(NAN)));
    EXPECT_TRUE(std::isnan(window.score(INFINITY)));
    EXPECT_NEAR(window.score(1e30f), std::sqrt(127.0), 1e-9);
    for (int i = 0; i < 127; i++) window.score(i % 2 ? 5.0f : 3.0f);
    EXPECT_DOUBLE_EQ(window.score(5.0f), 1);
}

TEST(HellaSwag, ALongRowLosesItsFirstTokensAndATieGoesToTheFirst) {
    device::open();
    Model model(gpt2_config(8, 66, 1, 2, 16));
    initialize_weights(model);
    Runner runner(model, {3, 4});
    const ChoiceScore score = score_choices(runner, {{{1, 2, 3, 4, 5}, {{6, 7}, {6, 7}}, 1}, {{3, 4, 5}, {{6, 7}}, 0}});
    EXPECT_EQ(score.ending_losses[0][0], score.ending_losses[1][0]);
    EXPECT_EQ(score.predictions, (std::vector<int>{0, 0}));
    EXPECT_EQ(score.correct, 1);
    EXPECT_EQ(score.truncated, 1);
}

TEST(Recipe, IsValidForAnyTextAndMachineAndGrowsWithBoth) {
    int64_t largest = 0;
    for (const double flops : {1e9, 1e13, 1e15, 4e16, 1e20}) {
        int64_t parameters = 0;
        for (const int64_t tokens : {300, 30'000, 1'000'000, 100'000'000, 2'000'000'000}) {
            SCOPED_TRACE(format("%g flops, %g tokens", flops, static_cast<double>(tokens)));
            RunPlan o;
            ModelConfig config = config_from_descriptor("d12");
            config.vocab_size = choose_vocab_size(flops, 3 * tokens, preset_named("gpt2"));
            choose_shape(o, flops, config.vocab_size, tokens);
            const TextRun run{apply_shape_flags(config, o.shape), false, tokens, tokens / 20};
            choose_batch_and_rate(o, flops, run);
            o.config = run.config;
            resolve_batch(o);
            choose_length(o, run, 1000);
            EXPECT_LT(int64_t{o.B} * o.T, run.val_tokens);
            EXPECT_GT(o.val_batches, 0);
            EXPECT_TRUE(o.schedule.warmup_steps < o.steps && o.steps <= 1000);
            EXPECT_GE(parameter_count(tensor_table(run.config)), parameters);
            parameters = parameter_count(tensor_table(run.config));
        }
        EXPECT_GT(parameters, largest);
        largest = parameters;
    }
}

}  // namespace
}  // namespace llmc::test
