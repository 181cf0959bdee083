// Every launch that training and decoding make fits each card, at the sizes of real models. The emulator makes a dry
// run, so a new kernel is covered as soon as the model calls it.
#include <gtest/gtest.h>

#include <map>
#include <random>

#include "dev/test/launches/limits.h"
#include "dev/test/support/process.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/model/config.h"
#include "llmc/model/fp8_network.h"
#include "llmc/model/initial_weights.h"
#include "llmc/model/weights.h"

namespace llmc::test {
namespace {

using cuda::Card;

std::vector<Card> all_cards() {
    std::vector<Card> cards(std::begin(cuda::kCards), std::end(cuda::kCards));
    cards.push_back({"a100 MIG 1g.5gb", {14, 163 << 10, 164 << 10, 5 << 20, 80}});
    cards.push_back({"h100 MIG 1g.10gb", {16, 227 << 10, 228 << 10, 6 << 20, 90}});
    return cards;
}

const cuda::DeviceLimits& card_named(const std::string& name) {
    return std::find_if(std::begin(cuda::kCards), std::end(cuda::kCards),
                        [&](const Card& card) { return card.name == name; })
        ->limits;
}

// Of each kernel that was launched: the first objection to it, or nothing.
std::map<const Kernel*, std::string> launched;

void inspect(const void* address, const cuda::Launch& how) {
    const Kernel& kernel = kernel_at(address);
    std::string& first = launched[&kernel];
    if (first.empty()) first = objection(kernel, how, emulator::limits);
}

bool has_launched(const char* part) {
    return std::any_of(launched.begin(), launched.end(),
                       [&](const auto& one) { return contains(one.first->name, part); });
}

std::string objections() {
    std::string all;
    for (const auto& [kernel, why] : launched) all += why.empty() ? "" : kernel->name + ": " + why + "\n";
    return all;
}

struct Launches : testing::Test {
    Launches() {
        emulator::dry_run = inspect;
        device::open();
        launched.clear();
    }
};

void train(Model& model, BatchPlan plan) {
    plan.training = true, plan.micro_batches = 2, plan.lora = model.lora;
    static const std::vector<int> tokens(1 << 16, 1);
    ASSERT_LE(plan.B * plan.T, 1 << 16);
    Approximation approximation;
    if (plan.sampled_softmax) approximation = {0.2f, 128};
    Runner runner(model, plan);
    for (const int micro_batch : {0, 1}) runner.accumulate(tokens.data(), tokens.data(), micro_batch, 1, approximation);
    runner.update({});
    if (plan.recompute == 0 && !plan.sampled_softmax) runner.mean_loss(tokens.data(), tokens.data());
}

void decode(const Model& model, const DecoderPlan& plan, std::initializer_list<int> row_counts) {
    Decoder decoder(model, plan);
    for (const int length : {2, plan.capacity}) decoder.prefill(0, std::vector<int>(length, 1), {});
    for (const int rows : row_counts) {
        std::vector<Sequence> sequences;
        for (int slot = 0; slot < rows; slot++) sequences.push_back({slot, plan.capacity - 2, 1, {}});
        decoder.extend(sequences, 1);
    }
}

// Every number of rows that the fused decoder takes at the whole context, and then a server's many.
void decode(const Model& model) {
    decode(model, {9, model.config.max_seq_len}, {1, 2, 3, 4, 5, 6, 7, 8, 9});
    decode(model, {256, std::min(model.config.max_seq_len, 512)}, {64, 256});
}

// Between them, these turn on each option that has kernels of its own.
void use_every_way(Model& model, Model& adapted, int B, int T) {
    const ModelConfig& config = model.config;
    BatchPlan plan{B, T};
    train(model, plan);
    train(model, {1, std::min(config.max_seq_len, 8192)});
    plan.recompute = 2, plan.dropout = 0.1f, plan.optimizer = Optimizer::Muon, plan.ranks = {3, 8, true, true, true};
    train(model, plan);
    plan = {static_cast<int>(ceil_div(B, 8)), T};
    plan.recompute = 3, plan.packed = true;
    train(adapted, plan);
    plan = {B, T};
    plan.optimizer = Optimizer::Muon, plan.muon_iteration = MuonIteration::PolarExpress, plan.sampled_softmax = true;
    plan.fp8 = Fp8Network::obstacle(config, int64_t{B} * T).empty();
    plan.fp8_scope = Fp8Scope::All;
    train(model, plan);
    decode(model);
}

// Layers repeat their launches, so two stand for all.
void expect_fit(ModelConfig config, int B, int T) {
    config.num_layers = 2;
    SCOPED_TRACE(format("B %d, T %d, ", B, T) + config_to_json(config));
    validate_config(config, "the test");
    Model model(config), adapted(config, {16, 32});
    for (const auto& [name, limits] : all_cards()) {
        SCOPED_TRACE(name);
        emulator::limits = limits;
        launched.clear();
        use_every_way(model, adapted, B, T);
        EXPECT_EQ(objections(), "");
        ASSERT_GT(launched.size(), 15u);
        const bool has_tensor_cores = limits.arch >= 80 || device::info().precision == DType::FP16;
        if (has_tensor_cores && (config.head_size == 64 || config.head_size == 128)) {
            EXPECT_FALSE(has_launched("simt_attention")) << "attention does without tensor cores";
        }
    }
}

ModelConfig llama(const char* preset, int V, int C, int NH, int NKV, int HS, int H, int context) {
    ModelConfig config = with_preset(gpt2_config(context, V, 2, NH, C), preset_named(preset));
    config.num_heads = NH, config.num_kv_heads = NKV, config.head_size = HS, config.hidden = H;
    return config;
}

TEST_F(Launches, OfGpt2AndGpt3Fit) {
    for (const char* size : {"d6", "d12", "d24", "d36", "d48", "d72", "gpt3:c2560", "gpt3:c12288"})
        expect_fit(config_from_descriptor(size), 64, 1024);
}

TEST_F(Launches, OfPublishedModelsFit) {
    expect_fit(llama("llama", 49152, 576, 9, 3, 64, 1536, 8192), 32, 2048);        // SmolLM2 135M
    expect_fit(llama("llama", 49152, 2048, 32, 32, 64, 8192, 8192), 16, 2048);     // SmolLM2 1.7B
    expect_fit(llama("llama", 128256, 2048, 32, 8, 64, 8192, 131072), 8, 4096);    // Llama 3.2 1B
    expect_fit(llama("llama", 128256, 4096, 32, 8, 128, 14336, 32768), 4, 8192);   // Llama 3 8B
    expect_fit(llama("mistral", 32000, 4096, 32, 8, 128, 14336, 8192), 4, 8192);   // Mistral 7B
    expect_fit(llama("qwen3", 151936, 1024, 16, 8, 128, 3072, 8192), 16, 2048);    // Qwen3 0.6B
    for (ModelConfig qwen2 : {llama("llama", 151936, 896, 14, 2, 64, 4864, 8192),  // Qwen2.5 0.5B, 1.5B and 7B
                              llama("llama", 151936, 1536, 12, 2, 128, 8960, 8192),
                              llama("llama", 152064, 3584, 28, 4, 128, 18944, 8192)}) {
        qwen2.qkv_bias = true;
        expect_fit(qwen2, 8, 2048);
    }
}

// CUDA's context takes about 0.6 GiB of the 7.
TEST_F(Launches, OfDecodingLlama8BInInt4ShrinkToFitSevenGibibytes) {
    ModelConfig config = llama("llama", 128256, 4096, 32, 8, 128, 14336, 8192);
    config.num_layers = 32, config.tied_head = false;
    const bool in_16_bits = size_of(device::info().precision) == 2;
    const WeightFormat held_as = in_16_bits ? WeightFormat::Int4 : WeightFormat::Native;
    const auto fitted = [&](int64_t free) { return with_pass_that_fits(config, held_as, {1, 8192}, free); };
    const int64_t free = int64_t{6550} << 20;
    const DecoderPlan plan = fitted(free);
    EXPECT_EQ(fitted(int64_t{80} << 30).pass_rows, DecoderPlan{}.pass_rows);
    EXPECT_EQ(plan.pass_rows, kMostRowsPacked);
    const int64_t needed =
        static_cast<int64_t>(memory_needed(config, plan)) + bytes_added_by_packing(config, held_as, plan.pass_rows);
    EXPECT_EQ(needed <= free, in_16_bits) << needed;
}

// A card's memory must also hold CUDA's context and the ops' scratch memory, for which this leaves 2 GiB.
TEST_F(Launches, OfLoraOnLlama8BFitSmallCards) {
    ModelConfig config = llama("llama", 128256, 4096, 32, 8, 128, 14336, 2048);
    config.tied_head = false;
    for (const auto& [held_as, gibibytes] : {std::pair{WeightFormat::Native, 22}, {WeightFormat::Int4, 11}}) {
        const bool in_16_bits = size_of(device::info().precision) == 2;
        if (!in_16_bits && held_as != WeightFormat::Native) continue;  // FP32 has no quantised weights
        BatchPlan plan{1, 2048, true, 3};
        plan.lora = {16, 32}, plan.lora.frozen_format = held_as;
        config.num_layers = 32;
        EXPECT_LE(memory_needed(config, plan), static_cast<size_t>(gibibytes - 2) << (in_16_bits ? 30 : 31));
        config.num_layers = 2;
        Model model(config, plan.lora);
        initialize_weights(model);
        for (const auto& [name, limits] : all_cards()) {
            emulator::limits = limits;
            launched.clear();
            plan.fp8 = Fp8Network::obstacle(config, plan.T).empty();
            train(model, plan);
            EXPECT_EQ(objections(), "") << name;
            EXPECT_EQ(has_launched("products_kernel"), in_16_bits && limits.arch >= 80) << name;
        }
    }
}

TEST_F(Launches, OfEachArchitectureFit) {
    for (const Preset& preset : presets()) expect_fit(with_preset(config_from_descriptor("d12"), preset), 64, 1024);
}

TEST_F(Launches, OfRandomShapesFit) {
    std::mt19937 rng(1);
    const auto log_uniform = [&](int least, int most) {
        return static_cast<int>(least *
                                std::pow(static_cast<double>(most) / least, static_cast<double>(rng()) * 0x1p-32));
    };
    for (int trial = 0; trial < 48; trial++) {
        const int HS = std::array{8, 20, 32, 48, 64, 80, 96, 128, 256}[rng() % 9];
        const int NKV = log_uniform(1, 17), NH = NKV * log_uniform(1, 9), T = log_uniform(4, 2048);
        const int multiple = trial % 3 == 0 ? 1 : 64;
        const auto width = [&](int most) { return static_cast<int>(round_up(log_uniform(64, most), multiple)); };
        const int C = width(20000), H = width(60000), V = log_uniform(256, 270000);
        const char* preset = presets()[rng() % presets().size()].name;
        expect_fit(llama(preset, V, C, NH, NKV, HS, H, T), log_uniform(1, 32768 / T), T);
    }
}

// ---- The check can fail

TEST_F(Launches, ThatWerePlannedForHopperDoNotFitAnotherCard) {
    emulator::limits = card_named("h100");
    emulator::dry_run = [](const void* address, const cuda::Launch& how) {
        const Kernel& kernel = kernel_at(address);
        launched[&kernel] += objection(kernel, how, card_named("rtx4090"));
    };
    Model model(llama("llama", 32000, 12288, 96, 8, 128, 14336, 1024));
    train(model, {8, 1024});
    decode(model);
    EXPECT_TRUE(contains(objections(), "bytes of shared memory"));
    EXPECT_TRUE(contains(objections(), "it has clusters"));
    EXPECT_EQ(contains(objections(), "not those of sm_89"), device::info().precision == DType::BF16);
}

template <int kBytes>
__global__ void kernel_with_shared(char* out) {
    __shared__ volatile char bytes[kBytes];
    *out = bytes[threadIdx.x];
}

TEST_F(Launches, AreRefusedOneStepPastEachLimit) {
    const auto fits = [](const char* card, const cuda::Launch& how) {
        emulator::limits = card_named(card);
        launched.clear();
        cuda::launch(kernel_with_shared<1024>, how, nullptr);
        return objections().empty();
    };
    for (const unsigned past : {0, 1}) {
        SCOPED_TRACE(past);
        EXPECT_EQ(fits("rtx4090", {1, 32, (98 << 10) + past}), !past);  // with the static KB
        EXPECT_EQ(fits("t4", {1, 1024 + past}), !past);
        EXPECT_EQ(fits("t4", {{1, 65535 + past}, 32}), !past);
        EXPECT_EQ(fits("t4", {1 - past, 32}), !past);
        EXPECT_EQ(fits("h100", {72, 32, 0, nullptr, false, 8 + static_cast<int>(past)}), !past);
        EXPECT_EQ(fits("a100", {2, 32, 0, nullptr, false, 1 + static_cast<int>(past)}), !past);
        EXPECT_EQ(fits("rtx4090", {128 + past, 1024, 0, nullptr, false, 1, true}), !past);
        EXPECT_EQ(fits("a100", {108 + past, 32, 100 << 10, nullptr, false, 1, true}), !past);
    }
}

}  // namespace
}  // namespace llmc::test
