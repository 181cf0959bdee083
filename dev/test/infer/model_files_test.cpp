// The safetensors reader, our own model file, and the ways a model is named.
#include <gtest/gtest.h>

#include <filesystem>

#include "dev/test/infer/random_model.h"
#include "dev/test/support/files.h"
#include "dev/test/support/process.h"
#include "llmc/base/error.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/model/config.h"
#include "llmc/store/export.h"
#include "llmc/store/hub.h"

namespace llmc::test {
namespace {

#define EXPECT_REFUSED(call, cause)                       \
    do {                                                  \
        const std::string said = error_of([&] { call; }); \
        EXPECT_TRUE(contains(said, cause)) << said;       \
    } while (false)

std::string container(const std::string& header, const std::string& data) {
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string entry(const char* name, const char* type, const char* shape, const char* offsets) {
    return format(R"("%s":{"dtype":"%s","shape":[%s],"data_offsets":[%s]})", name, type, shape, offsets);
}

void save_native(const std::string& path, const Weights& weights) {
    OutputFile file(path);
    write_native_model(file, weights);
    file.commit();
}

TEST(Safetensors, ReadsUnalignedScalarAndEmptyTensors) {
    const TempDir dir;
    const std::string header = " {" + entry("mask", "BOOL", "1", "0,1") + "," + entry("none", "F32", "0,3", "1,1") +
                               "," + entry("one", "BF16", "", "1,3") + "," + entry("two", "F16", "2", "3,7") + "}";
    write_bytes(dir / "f", container(header, std::string("\1\xc0\x3f\0\xc0\0\x38", 7)));
    const SafetensorsFile file(dir / "f");
    EXPECT_EQ(file.expect("one", {}), DType::BF16);
    float values[3];
    file.read("one", 0, 1, values);
    file.read("two", 0, 2, values + 1);
    EXPECT_EQ(std::vector<float>(values, values + 3), (std::vector<float>{1.5f, -2.0f, 0.5f}));
    EXPECT_REFUSED(file.expect("mask", {1}), "is BOOL");
    EXPECT_REFUSED(file.expect("two", {1, 2}), "shape (2)");
}

TEST(Safetensors, RefusesWhatDoesNotAddUp) {
    const auto one = [](const char* shape, const char* offsets, size_t bytes) {
        return container("{" + entry("a", "F32", shape, offsets) + "}", std::string(bytes, '\0'));
    };
    const auto two = [](const char* name, const char* offsets, size_t bytes) {
        return container("{" + entry("a", "F32", "1", "0,4") + "," + entry(name, "F32", "1", offsets) + "}",
                         std::string(bytes, '\0'));
    };
    const std::pair<std::string, const char*> cases[] = {
        {"", "too short"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {std::string(8, '\xff'), "over 100 MB"},
        {container("{}", "").substr(0, 9), "cut short"},
        {container("[]", ""), "object"},
        {container(R"({"__metadata__":{"n":1}})", ""), "__metadata__.n"},
        {container("{" + entry("a", "F7", "1", "0,1") + "}", "x"), "F7"},
        {one("2", "0,8", 7), "cut short"},
        {one("2", "0,8", 9), "too long"},
        {one("2", "0,4", 4), "needs 8 bytes"},
        {one("-1", "0,4", 4), "shape"},
        {one("1", "4,0", 4), "data_offsets"},
        {one("1", "0", 4), "data_offsets"},
        {one("4294967296,4294967296", "0,0", 0), "overflows"},
        {one("1000000000000000", "0,4000000000000000", 4), "cut short"},
        {two("b", "2,6", 6), "overlaps"},
        {two("b", "8,12", 12), "gap"},
        {two("a", "4,8", 8), "twice"},
    };
    const TempDir dir;
    for (const auto& bad : cases) {
        write_bytes(dir / "f", bad.first);
        EXPECT_REFUSED(SafetensorsFile(dir / "f"), bad.second);
        EXPECT_REFUSED(SafetensorsFile(dir / "f"), dir / "f");
    }
}

void expect_same_config(const ModelConfig& a, const ModelConfig& b) {
    for (const ConfigField& field : config_fields()) EXPECT_EQ(field.get(a), field.get(b)) << field.key;
}

void expect_same_model(const Weights& a, const Weights& b) {
    expect_same_config(a.config, b.config);
    EXPECT_EQ(a.dtype, b.dtype);
    EXPECT_TRUE(all_values(a) == all_values(b));
}

void add_random_features(ModelConfig& config, std::mt19937& random) {
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    config.activation = static_cast<Activation>(below(3));
    config.qk_norm = static_cast<QkNorm>(below(3));
    config.logit_cap = 7.5f * static_cast<float>(below(3));
    config.window = below(5);
    config.full_attention_every = config.window > 0 ? below(3) : 0;
    config.value_embeddings = below(3);
    for (bool* flag : {&config.embedding_norm, &config.document_masks, &config.key_shift}) *flag = below(2) == 1;
    config.document_token = config.document_masks ? below(config.vocab_size) : 0;
}

TEST(NativeModel, HoldsAnyConfigurationExactly) {
    const TempDir dir;
    std::mt19937 random(1);
    for (int trial = 0; trial < 30; trial++) {
        ModelConfig config = random_config(random);
        if (trial % 2 == 1) add_random_features(config, random);
        const Weights weights = random_weights(config, static_cast<DType>(trial % 3), trial);
        save_native(dir / "m.safetensors", weights);
        expect_same_model(open_model(dir / "m.safetensors").weights, weights);
    }
}

// Spelled out here, not made by the writer: files like this one are on users' disks.
std::string version_1_file(const std::string& from = "", const std::string& to = "") {
    std::string header =
        R"({"__metadata__":{"llmx.config":"{\"version\":1,\"max_seq_len\":4,\"vocab_size\":7,\"padded_vocab_size\":8,)"
        R"(\"num_layers\":2,\"channels\":8,\"num_heads\":2,\"num_kv_heads\":1,\"head_size\":8,\"hidden\":8,)"
        R"(\"norm\":\"layer\",\"norm_eps\":1e-06,\"activation\":\"swiglu\",\"positions\":\"learned\",\"rope_theta\":500.0,)"
        R"(\"rope_factor\":1.0,\"rope_low_freq_factor\":2.0,\"rope_high_freq_factor\":3.0,\"rope_original_seq_len\":64,)"
        R"(\"qkv_bias\":true,\"attproj_bias\":true,\"mlp_bias\":true,\"tied_head\":false}"})";
    const std::tuple<const char*, int, int, int> tensors[] = {
        {"wte", 1, 8, 8},   {"wpe", 1, 4, 8},       {"ln1w", 2, 8, 1},     {"ln1b", 2, 8, 1},    {"qkvw", 2, 32, 8},
        {"qkvb", 2, 32, 1}, {"attprojw", 2, 8, 16}, {"attprojb", 2, 8, 1}, {"ln2w", 2, 8, 1},    {"ln2b", 2, 8, 1},
        {"fcw", 2, 16, 8},  {"fcb", 2, 16, 1},      {"fcprojw", 2, 8, 8},  {"fcprojb", 2, 8, 1}, {"lnfw", 1, 8, 1},
        {"lnfb", 1, 8, 1},  {"headw", 1, 8, 8}};
    std::vector<float> data;  // each value is its own index
    for (const auto& [name, layers, rows, cols] : tensors) {
        const size_t begin = data.size();
        for (int i = 0; i < layers * rows * cols; i++) data.push_back(static_cast<float>(data.size()));
        header += "," + entry(name, "F32", format("%d,%d,%d", layers, rows, cols).c_str(),
                              format("%zu,%zu", 4 * begin, 4 * data.size()).c_str());
    }
    header.replace(header.find(from), from.size(), to);
    return container(header + "}", std::string(reinterpret_cast<const char*>(data.data()), 4 * data.size()));
}

TEST(NativeModel, OpensVersion1) {
    const TempDir dir;
    write_bytes(dir / "m.safetensors", version_1_file());
    const Weights weights = open_native_model(dir / "m.safetensors");
    ModelConfig config{4,
                       7,
                       8,
                       2,
                       8,
                       2,
                       1,
                       8,
                       8,
                       {NormKind::Layer, 1e-6f},
                       Activation::SwiGlu,
                       Positions::Learned,
                       500,
                       {1, 2, 3, 64}};
    config.tied_head = false;
    expect_same_config(weights.config, config);
    const std::vector<float> values = all_values(weights);
    ASSERT_EQ(values.size(), 1520u);
    for (size_t i = 0; i < values.size(); i++) {
        const bool padding = (i >= 56 && i < 64) || i >= values.size() - 8;
        ASSERT_EQ(values[i], padding ? 0 : i);
    }
}

TEST(NativeModel, RefusesWhatItDoesNotUnderstand) {
    const char* cases[][3] = {{R"(version\":1)", R"(version\":2)", "upgrade"},
                              {R"(\"hidden)", R"(\"experts\":4,\"hidden)", "experts"},
                              {"swiglu", "relu", "activation"},
                              {R"(num_heads\":2)", R"(num_heads\":0)", "heads"},
                              {R"(num_layers\":2)", R"(num_layers\":1)", "ln1w"},
                              {R"(tied_head\":false)", R"(tied_head\":true)", "headw"},
                              {R"(channels\":8)", R"(channels\":1073741824)", "channels"},
                              {"llmx.config", "format", "name its folder"}};
    const TempDir dir;
    for (const auto& edit : cases) {
        write_bytes(dir / "m.safetensors", version_1_file(edit[0], edit[1]));
        EXPECT_REFUSED(open_native_model(dir / "m.safetensors"), edit[2]);
    }
}

TEST(NativeModel, DamagedHeadersAreRefusedOrReadInBounds) {
    const TempDir dir;
    const std::string whole = version_1_file();
    std::mt19937 random(2);
    int refused = 0;
    for (int trial = 0; trial < 500; trial++) {
        std::string bytes = whole;
        bytes[random() % (whole.size() - 4 * 1520)] =
            trial % 2 ? "0123456789-,\"{}"[random() % 15] : static_cast<char>(random());
        write_bytes(dir / "m", bytes);
        try {
            EXPECT_EQ(all_values(open_native_model(dir / "m")).size(), 1520u);
        } catch (const Error&) {
            refused++;
        }
    }
    EXPECT_GT(refused, 400);
}

TEST(ConfigFields, EachRowHasAMemberOfItsOwn) {
    const ModelConfig blank;
    for (const ConfigField& changed : config_fields()) {
        ModelConfig config;
        const double value = changed.get(blank) == changed.max ? changed.min : changed.max;
        changed.set(config, value);
        for (const ConfigField& field : config_fields()) {
            EXPECT_EQ(field.get(config), &field == &changed ? value : field.get(blank))
                << changed.key << " " << field.key;
        }
        EXPECT_EQ(changed.when_absent.value_or(changed.get(blank)), changed.get(blank)) << changed.key;
    }
}

TEST(HuggingFace, EveryConfigurationRoundTripsExactlyOrIsRefused) {
    std::mt19937 random(3);
    for (int trial = 0; trial < 45; trial++) {
        ModelConfig config = random_config(random);
        if (trial % 5 != 0) {  // most random mixes are of neither family
            const bool rope = config.positions == Positions::Rope;
            config.norm.kind = rope ? NormKind::Rms : NormKind::Layer;
            config.activation = rope ? Activation::SwiGlu : Activation::Gelu;
            if (!rope)
                config.positions = Positions::Learned, config.num_kv_heads = config.num_heads, config.head_size = 8;
        }
        const TempDir dir;
        const ModelSource source{"", random_weights(config, static_cast<DType>(trial % 3), trial), "", {}, ""};
        if (beyond_gguf(config).empty()) {
            export_hf(dir / "hf", source, nullptr);
            expect_same_model(open_model(dir / "hf").weights, source.weights);
        } else {
            EXPECT_EQ(trial % 5, 0);
            EXPECT_REFUSED(export_hf(dir / "hf", source, nullptr), "cannot hold");
            EXPECT_FALSE(path_exists(dir / "hf"));
        }
    }
}

TEST(ModelNames, ARunGivesItsNewestWholeCheckpoint) {
    const TempDir run;
    EXPECT_REFUSED(open_model(run.path()), "holds no model");
    const ModelConfig config = gpt2_config(8, 10, 1, 1, 8);
    for (const int step : {5, 10, 15, 20}) {
        write_model_file(run / format("model_%08d.bin", step), random_weights(config, DType::FP32, step), DType::FP32);
        if (step != 20) write_bytes(run / format("DONE_%08d", step), "");
    }
    std::filesystem::resize_file(run / "model_00000015.bin", 2000);
    write_bytes(run / "tokenizer.json", "");
    const ModelSource source = open_model(run.path());
    EXPECT_EQ(source.path, run / "model_00000010.bin");
    EXPECT_EQ(source.tokenizer_path, run / "tokenizer.json");
    expect_same_model(source.weights, random_weights(config, DType::FP32, 10));

    write_bytes(run / "model_00000010_tokenizer.bin", "");
    EXPECT_EQ(open_model(run.path()).tokenizer_path, run / "model_00000010_tokenizer.bin");
}

TEST(ModelNames, HubNamesStayWithinTheCache) {
    for (const char* name : {"a/b", "Qwen/Qwen2.5-0.5B", "a/b@v1.0", "a/b@refs/pr/3"})
        EXPECT_TRUE(is_hub_name(name)) << name;
    for (const char* name :
         {"a", "/a", "a/", "./a", "../a", "a/..", "a/b/c", "a/b c", "a--b/c", "a/b@", "a/b@../../x", "a/b@/x"}) {
        EXPECT_FALSE(is_hub_name(name)) << name;
    }
}

}  // namespace
}  // namespace llmc::test
