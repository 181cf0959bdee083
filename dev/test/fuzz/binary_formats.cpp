// Models, training states, shards and eval files.
#include <algorithm>

#include "dev/test/fuzz/formats.h"
#include "llmc/data/packed_rows.h"
#include "llmc/formats/adapter_file.h"
#include "llmc/formats/debug_state.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/generation_config.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/formats/shard.h"
#include "llmc/formats/state_file.h"
#include "llmc/model/config.h"
#include "llmc/store/manifest.h"

namespace llmc::test {
namespace {

constexpr int kVocabulary = 1000;

std::string kept_checkpoint(const std::string& name) { return project_path("dev/test/train/checkpoint_v1/" + name); }

ModelConfig tiny_config(bool llama) {
    ModelConfig config = llama ? llama_config(2, 3, 1, 2, 1, 4) : gpt2_config(2, 3, 1, 1, 2);
    if (llama) config.hidden = 2, config.rope_scaling = {4, 1, 4, 2};
    config.padded_vocab_size = 4;
    return config;
}

Weights ones(const ModelConfig& config, DType dtype) {
    return {config, dtype, [table = tensor_table(config)](TensorId id, int, float* values) {
                std::fill_n(values, table[id].layer_size(), 1.0f);
            }};
}

void read_all(const Weights& weights) {
    for_each_layer(weights, [](TensorId, int, std::vector<float>&) {});
}

void write_models(const TempDir& dir, const KeepExample& keep) {
    for (const DType dtype : {DType::FP32, DType::BF16}) {
        write_model_file(dir / "model.bin", ones(tiny_config(false), dtype), dtype);
        keep();
    }
}

void write_debug_states(const TempDir& dir, const KeepExample& keep) {
    const ModelConfig config = tiny_config(false);
    const int B = 1, T = 2;
    OutputFile file(dir / "debug.bin");
    write_header(file, make_header(FileKind::kDebugState, 2, {B, T}));
    file.write(std::string(4 * (B * T * (2 + config.vocab_size) + 1 + parameter_count(tensor_table(config))), '\0'));
    file.commit();
    write_bytes(dir / "debug.json", read_bytes(project_path("dev/reference/fixtures/gpt2_debug_state.json")));
    keep();
}

void write_native_models(const TempDir& dir, const KeepExample& keep) {
    for (const bool llama : {false, true}) {
        OutputFile file(dir / "native.safetensors");
        write_native_model(file, ones(tiny_config(llama), llama ? DType::BF16 : DType::FP32));
        file.commit();
        keep();
    }
}

void write_adapters(const TempDir& dir, const KeepExample& keep) {
    for (const bool llama : {false, true}) {
        const LoraConfig lora{2, 4, parse_lora_targets("", llama ? "q,up" : "all"), "base", "0"};
        const std::vector<float> values(parameter_count(trained_table(tiny_config(llama), lora)), 1);
        OutputFile file(dir / "adapter.safetensors");
        write_adapter_file(file, {tiny_config(llama), lora, DType::BF16, values});
        file.commit();
        keep();
    }
}

void read_adapter(const TempDir& dir) {
    if (const auto adapter = read_adapter_file(dir / "adapter.safetensors")) updates_of(*adapter);
}

void write_hf_folders(const TempDir& dir, const KeepExample& keep) {
    for (const HfArchitecture architecture : {HfArchitecture::Gpt2, HfArchitecture::Llama, HfArchitecture::Qwen2}) {
        ModelConfig config = tiny_config(architecture != HfArchitecture::Gpt2);
        config.qkv_bias = architecture != HfArchitecture::Llama;
        write_bytes(dir / "config.json", config_to_hf(config, architecture, DType::FP16).dump());
        write_hf_weights(dir / kHfWeightsFile, ones(widen_for_hf(config, architecture), DType::FP16));
        keep();
    }
}

void read_hf_folder(const TempDir& dir) {
    const Json config = Json::load(dir / "config.json");
    generation_from_hf(dir.path(), config);
    read_all(open_hf_weights(dir.path(), config));
}

void write_indexes(const TempDir& dir, const KeepExample& keep) {
    write_bytes(dir / kHfIndexFile, R"({"metadata": {}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
    keep();
}

void read_index(const TempDir& dir) {
    for (const std::string& name : hf_shard_names(dir / kHfIndexFile)) {
        require(name.find('/') == std::string::npos && name != "..", "a shard lies beside its index: " + name);
    }
}

void write_states(const TempDir& dir, const KeepExample& keep) {
    write_bytes(dir / "state.bin", read_bytes(kept_checkpoint("state_00000130_00000.bin")));
    keep();
}

void read_state(const TempDir& dir) {
    static const ModelConfig config = open_model_file(kept_checkpoint("model_00000130.bin")).config;
    inspect_state_file(dir / "state.bin", tensor_table(config));
}

void write_manifests(const TempDir& dir, const KeepExample& keep) {
    write_bytes(dir / "manifest.json", Json::load(kept_checkpoint("manifest_00000130.json")).dump());
    keep();
}

void write_shards(const TempDir& dir, const KeepExample& keep) {
    for (const int vocab_size : {kVocabulary, 70000}) {
        for (const int second : {5, as_prompt(5), as_prompt(in_conversation(5))}) {
            const std::vector<int> ids = {0, second, 7, 999, 0, 1, 2, 3, 4};
            ShardWriter shard(dir / "shard.bin", vocab_size, 0);
            shard.write(ids.data(), static_cast<int64_t>(ids.size()));
            shard.commit();
            keep();
        }
    }
}

void read_shard(const TempDir& dir) {
    const ShardReader shard(dir / "shard.bin");
    for (const int64_t first : {shard.size() / 2, int64_t{0}}) {
        std::vector<int> ids(shard.size() - first);
        shard.read_marked(first, shard.size() - first, ids.data(), kVocabulary);
        for (const int id : ids) require(without_mark(id) < kVocabulary, "a shard's ids are in the vocabulary");
    }
    if (!shard.has_prompts() || shard.size() > 100) return;  // a long one is slow in rows this short, and shows no more
    constexpr int T = 3;
    const PackedRows rows(shard, T);
    int inputs[T], targets[T], positions[T];
    int64_t terms = 0;
    for (int64_t row = 0; row < rows.size(); row++)
        terms += rows.read(shard, row, kVocabulary, inputs, targets, positions);
    require(rows.counts().preferences > 0 || terms == rows.counts().terms, "packed rows hold each target once");
}

void write_evals(const TempDir& dir, const KeepExample& keep) {
    write_eval_file(dir / "eval.bin", {{{1, 2}, {{3}, {4, 5}, {6}, {7}}, 2}, {{9}, {{1}, {2}, {3}, {4}}, 0}});
    keep();
}

void read_eval(const TempDir& dir) {
    for (EvalExample& example : read_eval_file(dir / "eval.bin", kVocabulary)) {
        require(example.label >= 0 && example.label < static_cast<int>(example.endings.size()), "a label is an ending");
        example.endings.push_back(example.context);
        for (const std::vector<int>& ids : example.endings) {
            require(!ids.empty() && *std::max_element(ids.begin(), ids.end()) < kVocabulary, "an example has ids");
        }
    }
}

}  // namespace

std::vector<Format> binary_formats() {
    using Dir = const TempDir&;
    return {
        {"model", {"model.bin"}, write_models, [](Dir dir) { read_all(open_model_file(dir / "model.bin")); }},
        {"model",
         {"debug.bin", "debug.json"},
         write_debug_states,
         [](Dir dir) { read_debug_state(dir / "debug.bin", tiny_config(false)); }},
        {"safetensors",
         {"native.safetensors"},
         write_native_models,
         [](Dir dir) { read_all(open_native_model(dir / "native.safetensors")); }},
        {"safetensors", {"config.json", kHfWeightsFile}, write_hf_folders, read_hf_folder},
        {"safetensors", {"adapter.safetensors"}, write_adapters, read_adapter},
        {"safetensors", {kHfIndexFile}, write_indexes, read_index},
        {"state", {"state.bin"}, write_states, read_state},
        {"state", {"manifest.json"}, write_manifests, [](Dir dir) { read_manifest(dir / "manifest.json"); }},
        {"shard", {"shard.bin"}, write_shards, read_shard},
        {"eval", {"eval.bin"}, write_evals, read_eval},
    };
}

}  // namespace llmc::test
