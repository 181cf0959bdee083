// The Hugging Face folder of export.h.
#include <algorithm>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/store/export.h"

namespace llmc {
namespace {

const std::vector<std::string> kTokenizerFiles = {"tokenizer.json",     "tokenizer_config.json",   "vocab.json",
                                                  "merges.txt",         "special_tokens_map.json", "added_tokens.json",
                                                  "chat_template.jinja"};

bool splits_like_qwen2(const Vocabulary& vocabulary) {
    return vocabulary.nfc && vocabulary.split_patterns == std::vector<std::string>{std::string(kQwen2Pattern)};
}

// transformers 5 gives every Qwen2 model Qwen's way of splitting text, whatever its tokenizer.json says. With another
// tokenizer the ids would differ, so such a model goes out as the Llama that computes the same.
HfArchitecture choose_architecture(const ModelConfig& config, const Tokenizer* tokenizer) {
    if (family_of(config) == ModelFamily::Gpt2) return HfArchitecture::Gpt2;
    const bool qwen2_shape = config.qkv_bias && !config.attproj_bias && !config.mlp_bias;
    const bool qwen2_splitting = tokenizer == nullptr || splits_like_qwen2(tokenizer->vocabulary());
    return qwen2_shape && qwen2_splitting ? HfArchitecture::Qwen2 : HfArchitecture::Llama;
}

void require_room(const ModelConfig& config, HfArchitecture architecture) {
    if (const std::string beyond = beyond_hf(config, architecture); !beyond.empty()) {
        fail("transformers' GPT-2, Llama and Qwen2 cannot hold %s. --to llmx holds any model", beyond.c_str());
    }
    if (architecture == HfArchitecture::Llama && config.channels % config.num_heads != 0) {
        fail("transformers' Llama cannot hold %d heads in a width of %d, which they do not divide", config.num_heads,
             config.channels);
    }
}

// Without these transformers would assume the ids of its default vocabularies.
Json& set_special_ids(Json& json, const ModelSource& source, const Tokenizer* tokenizer) {
    std::vector<int> stops = source.stop_tokens;
    const int end = tokenizer != nullptr ? tokenizer->end_of_text() : -1;
    if (stops.empty() && end >= 0) stops = {end};
    const int begin = tokenizer != nullptr && tokenizer->begin_of_text() >= 0 ? tokenizer->begin_of_text() : end;
    json.set("bos_token_id", begin >= 0 ? Json(begin) : Json());
    return json.set("eos_token_id", stops.empty() ? Json() : stops.size() == 1 ? Json(stops[0]) : Json::array(stops));
}

}  // namespace

const std::vector<std::string>& hf_export_files() {
    static const std::vector<std::string> files = [] {
        std::vector<std::string> names = {"config.json", "generation_config.json", kHfWeightsFile};
        names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
        return names;
    }();
    return files;
}

void export_hf(const std::string& folder, const ModelSource& source, const Tokenizer* tokenizer) {
    const ModelConfig& config = source.weights.config;
    const HfArchitecture architecture = choose_architecture(config, tokenizer);
    require_room(config, architecture);
    const auto in_source = [&](const std::string& name) {
        return !source.hf_folder.empty() && path_exists(join_path(source.hf_folder, name));
    };
    const auto copy = [&](const std::string& name) {
        if (in_source(name))
            write_file(join_path(folder, name), read_file(join_path(source.hf_folder, name), kMaxJsonBytes));
    };

    make_directories(folder);
    write_hf_weights(join_path(folder, kHfWeightsFile),
                     with_zero_biases(source.weights, widen_for_hf(config, architecture)));
    for (const std::string& name : hf_export_files()) {
        if (name != kHfWeightsFile) std::filesystem::remove(join_path(folder, name));
    }
    if (tokenizer != nullptr && in_source("tokenizer.json")) {
        std::for_each(kTokenizerFiles.begin(), kTokenizerFiles.end(), copy);
    } else if (tokenizer != nullptr) {
        tokenizer->save(folder);
    }
    if (in_source("generation_config.json")) {
        copy("generation_config.json");
    } else {
        Json generation = Json::object();
        set_special_ids(generation, source, tokenizer).save(join_path(folder, "generation_config.json"));
    }
    // Last, because it is what makes the folder a model.
    Json json = config_to_hf(config, architecture, source.weights.dtype);
    set_special_ids(json, source, tokenizer).save(join_path(folder, "config.json"));
}

}  // namespace llmc
