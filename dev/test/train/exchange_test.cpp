// The exchanges themselves, with this test program as each of the ranks.
#include "dev/test/train/child.h"
#include "llmc/base/rand.h"
#include "llmc/comm/transport.h"
#include "llmc/model/config.h"
#include "llmc/model/gradient_exchange.h"

namespace llmc::test {
namespace {

// Rank r starts from (r + 1) * pattern(i), so a value that is summed twice, or never, shows. With bf16 gradients the
// sums stay below 256, where they are exact, and each value carries a fraction that only the rounding takes away.
void check_sums(const ModelConfig& config, const BatchPlan& plan) {
    const int rank = plan.ranks.own, count = plan.ranks.count;
    const bool rounds = plan.ranks.bf16_gradients;
    const auto pattern = [&](int64_t i) { return static_cast<float>(i % (rounds ? 17 : 1009) + 1); };
    const float all = static_cast<float>(count * (count + 1)) / 2;
    GradientExchange exchange(config, plan);
    Arena arena;
    arena.allocate([&](Arena& memory) { exchange.lay_out(memory); });
    DeviceVector grads(DType::FP32, parameter_count(tensor_table(config)));
    for (int64_t i = 0; i < grads.size(); i++)
        grads.as<float>()[i] = pattern(i) * static_cast<float>(rank + 1) + (rounds ? 0x1p-10f : 0);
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

struct Stepped {
    std::vector<float> weights, m;
    int64_t first;
};

Stepped step_once(const ModelConfig& config, const BatchPlan& plan) {
    Model model(config);
    std::vector<float> weights(model.params.size());
    Mt19937(1).fill_uniform(weights.data(), model.params.size());
    model.params.write(0, weights.data(), model.params.size());
    Runner runner(model, plan);
    const int tokens[] = {1, 2, plan.ranks.own, 4, 5};
    runner.accumulate(tokens, tokens + 1, 0);
    UpdateRule rule;
    rule.clip = 0;  // clipping would bring in the norm, whose last bit depends on the shards
    runner.update(rule);
    return {model.params.read(), runner.optimizer().m.read(), runner.optimizer().first};
}

// Over TCP the sums are in the order of the ranks, so every way to shard gives the same bits. Unless a program asks for
// interleaved shards, its optimizer's state is the one run that starts at `first`.
void check_layouts(Optimizer optimizer) {
    const ModelConfig config = llama_config(8, 40, 3, 2, 1, 16);
    BatchPlan plan{1, 4, true};
    plan.optimizer = optimizer;
    plan.ranks = {comm::place().rank, comm::place().count};
    const Stepped whole = step_once(config, plan);
    plan.ranks.sharded = true;
    const Stepped contiguous = step_once(config, plan);
    EXPECT_TRUE(contiguous.weights == whole.weights);
    EXPECT_TRUE(std::equal(contiguous.m.begin(), contiguous.m.end(), whole.m.begin() + contiguous.first));
    plan.ranks.interleaved = true;
    const Stepped interleaved = step_once(config, plan);
    EXPECT_TRUE(interleaved.weights == whole.weights);
    std::vector<float> share;
    for (const UpdatePlan& run : plan_update(config, plan))
        share.insert(share.end(), whole.m.begin() + run.first, whole.m.begin() + run.first + run.size);
    EXPECT_TRUE(interleaved.m == share);
}

int check_as_a_rank() {
    const comm::Place place = comm::place();
    std::mt19937 rng(1);
    for (int trial = 0; trial < 48; trial++) {
        const auto up_to = [&](int most) { return 1 + static_cast<int>(rng() % most); };
        const int C = 2 * up_to(40), L = up_to(3), V = up_to(trial == 0 ? 9000 : 300);
        ModelConfig config = trial % 2 ? llama_config(8, V, L, 1, 1, C) : gpt2_config(up_to(9), V, L, 1, C);
        config.tied_head = up_to(2) == 1;
        BatchPlan plan;
        plan.optimizer = up_to(2) == 1 ? Optimizer::Muon : Optimizer::AdamW;
        plan.ranks = {place.rank, place.count, trial % 3 > 0, up_to(3) > 1, up_to(3) == 1};
        check_sums(config, plan);
    }
    for (const Optimizer optimizer : {Optimizer::AdamW, Optimizer::Muon}) check_layouts(optimizer);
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

// The share of [first, first + size) that travels as reduce-scatters, or as all-gathers.
double scattered_share(const std::vector<ParamShard>& shards, int ranks, int64_t first, int64_t size) {
    static const std::unique_ptr<char[]> addresses(new char[1 << 28]);  // one for each parameter, and never touched
    std::vector<comm::Buffer> buffers;
    for (const ParamShard& shard : shards) {
        const int64_t begin = std::max(first, shard.first), end = std::min(first + size, shard.first + shard.size);
        if (begin < end) buffers.push_back({addresses.get() + begin, end - begin, shard.owner});
    }
    double scattered = 0;
    for (const comm::Buffer& buffer : comm::coalesce(buffers, ranks))
        scattered += buffer.owner == comm::kEachRank ? static_cast<double>(buffer.bytes) : 0;
    return scattered / static_cast<double>(size);
}

TEST(Shards, OfGpt2AreEvenAndTravelAsWholeCollectives) {
    const TensorTable tensors = tensor_table(gpt2_config(1024, 50257, 12, 12, 768));
    const int64_t P = parameter_count(tensors);
    for (const int ranks : {2, 3, 4, 7, 8, 64}) {
        for (const Optimizer optimizer : {Optimizer::AdamW, Optimizer::Muon}) {
            SCOPED_TRACE(ranks);
            const bool muon = optimizer == Optimizer::Muon;
            const std::vector<ParamShard> shards = plan_shards(tensors, optimizer, {0, ranks, true, true});
            std::vector<int64_t> owned(ranks);
            for (const ParamShard& shard : shards) owned[shard.owner] += shard.size;
            const int64_t excess = *std::max_element(owned.begin(), owned.end()) - P / ranks;
            EXPECT_LE(excess, muon ? 2 * tensors[FCW].layer_size() : 8 * ranks * 4 * NUM_TENSORS);
            EXPECT_GT(scattered_share(shards, ranks, 0, tensors[WTE].size()), 0.999);
            if (!muon || 12 % ranks == 0) {
                EXPECT_GT(scattered_share(shards, ranks, 0, P), 0.999);
            }
            for (int l = 0; l < 12 && !muon; l++) {
                const int64_t size = tensors[FCW].layer_size();
                EXPECT_GT(scattered_share(shards, ranks, tensors[FCW].offset + l * size, size), 0.999);
            }
        }
    }
}

}  // namespace
}  // namespace llmc::test
