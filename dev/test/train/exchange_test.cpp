// The exchanges themselves, with this test program as each of the ranks.
#include "dev/test/train/child.h"
#include "llmc/model/config.h"
#include "llmc/model/gradient_exchange.h"

namespace llmc::test {
namespace {

// Rank r starts from (r + 1) * pattern(i), so a value that is summed twice, or never, shows.
void check_sums(const ModelConfig& config, const BatchPlan& plan) {
    const int rank = plan.ranks.own, count = plan.ranks.count;
    const auto pattern = [](int64_t i) { return static_cast<float>(i % 1009 + 1); };
    const float all = static_cast<float>(count * (count + 1)) / 2;
    const GradientExchange exchange(config, plan);
    DeviceVector grads(DType::FP32, parameter_count(tensor_table(config)));
    for (int64_t i = 0; i < grads.size(); i++) grads.as<float>()[i] = pattern(i) * static_cast<float>(rank + 1);
    std::array<float, 7> around_loss{};
    around_loss.fill(static_cast<float>(rank + 1));
    std::array<float, 7> expected = around_loss;
    expected[3] = all;

    exchange.reduce_head(grads);
    for (int l = config.num_layers - 1; l >= 0; l--) exchange.reduce_block(grads, l);
    exchange.reduce_rest(grads, &around_loss[3]);
    exchange.all_gather(grads);
    EXPECT_EQ(around_loss, expected);
    int64_t wrong = 0;
    for (int64_t i = 0; i < grads.size(); i++) wrong += grads.as<float>()[i] != all * pattern(i);
    EXPECT_EQ(wrong, 0);
    EXPECT_EQ(comm::sum(static_cast<double>(exchange.owned())), grads.size() * (plan.ranks.sharded ? 1 : count));
}

int check_as_a_rank() {
    const comm::Place place = comm::place();
    std::mt19937 rng(1);
    for (int trial = 0; trial < 24; trial++) {
        const auto up_to = [&](int most) { return 1 + static_cast<int>(rng() % most); };
        const int C = 2 * up_to(40), L = up_to(3), V = up_to(trial == 0 ? 9000 : 300);
        ModelConfig config = trial % 2 ? llama_config(8, V, L, 1, 1, C) : gpt2_config(up_to(9), V, L, 1, C);
        config.tied_head = up_to(2) == 1;
        BatchPlan plan;
        plan.optimizer = up_to(2) == 1 ? Optimizer::Muon : Optimizer::AdamW;
        plan.ranks = {place.rank, place.count, trial % 3 > 0};
        check_sums(config, plan);
    }
    const auto text_of = [](int rank) { return std::string(rank * 5000, static_cast<char>('a' + rank)); };
    const std::vector<std::string> texts = comm::gather(text_of(place.rank));
    for (int rank = 0; rank < place.count; rank++) EXPECT_TRUE(texts.at(rank) == text_of(rank));
    return 0;
}

TEST(GradientExchange, SumsEachGradientOnceAndNothingBesideIt) {
    if (std::getenv("LLMX_TEST_IS_A_RANK")) {
        comm::run(
            {}, {},
            [] {
                device::open({0, 1});
            },
            check_as_a_rank);
        return;
    }
    const std::string itself = std::filesystem::read_symlink("/proc/self/exe").string();
    for (const int count : {2, 5}) {
        Job job;
        const int port = free_port();
        for (int rank = 0; rank < count; rank++) {
            const char* variables =
                "LLMX_TEST_IS_A_RANK=1 RANK=%d LOCAL_RANK=0 WORLD_SIZE=%d MASTER_ADDR=127.0.0.1 MASTER_PORT=%d";
            std::vector<std::string> words = command("/usr/bin/env", format(variables, rank, count, port - 1));
            words.insert(words.end(), {itself, "--gtest_filter=GradientExchange.*"});
            job.emplace_back(words, ".");
        }
        for (Child& rank : job) EXPECT_HAS(rank.wait().out, "[  PASSED  ] 1 test");
    }
}

}  // namespace
}  // namespace llmc::test
