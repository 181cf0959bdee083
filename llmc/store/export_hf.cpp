// The Hugging Face and PEFT folders of export.h, and their two files of settings as they lie beside a lone model.
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/peft.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/io/utf8.h"
#include "llmc/store/export.h"
#include "llmc/text/config_files.h"

namespace llmc {
namespace {

const std::vector<std::string> kTokenizerFiles = {"tokenizer.json",     "tokenizer_config.json",   "vocab.json",
                                                  "merges.txt",         "special_tokens_map.json", "added_tokens.json",
                                                  "chat_template.jinja"};

bool splits_like_qwen2(const Vocabulary& vocabulary) {
    return vocabulary.nfc && !vocabulary.ignore_merges &&
           vocabulary.split_patterns == std::vector<std::string>{std::string(kQwen2Pattern)};
}

// transformers 5 gives every Qwen2 model Qwen's way of splitting text, whatever its tokenizer.json says. With another
// tokenizer the ids would differ, so such a model goes out as the Llama that computes the same.
HfArchitecture choose_architecture(const ModelConfig& config, const Tokenizer* tokenizer) {
    if (family_of(config) == ModelFamily::Gpt2) return HfArchitecture::Gpt2;
    if (config.qk_norm != QkNorm::None)
        return is_gated(config.activation) ? HfArchitecture::Qwen3 : HfArchitecture::Apertus;
    const bool has_bias = config.qkv_bias || config.attproj_bias || config.mlp_bias;
    if (config.no_rope_every > 0) return HfArchitecture::SmolLm3;
    if (config.window > 0)
        return config.full_attention_every > 0 || has_bias ? HfArchitecture::SmolLm3 : HfArchitecture::Mistral;
    const bool qwen2_shape = config.qkv_bias && !config.attproj_bias && !config.mlp_bias;
    const bool qwen2_splitting = tokenizer == nullptr || splits_like_qwen2(tokenizer->vocabulary());
    return qwen2_shape && qwen2_splitting ? HfArchitecture::Qwen2 : HfArchitecture::Llama;
}

void require_room(const ModelConfig& config, HfArchitecture architecture) {
    if (const std::string beyond = beyond_hf(config, architecture); !beyond.empty()) {
        fail("the classes of transformers that llmx writes cannot hold %s. --to llmx holds any model", beyond.c_str());
    }
    if (architecture == HfArchitecture::Llama && config.channels % config.num_heads != 0) {
        fail("transformers' Llama cannot hold %d heads in a width of %d, which they do not divide", config.num_heads,
             config.channels);
    }
}

// The ids of a model whose files name no end token, as llm.c's and our new ones do not, come from its tokenizer.
GenerationConfig with_token_ids(GenerationConfig generation, const Tokenizer* tokenizer) {
    if (tokenizer == nullptr) return generation;
    const int named = tokenizer->config().id_of("bos_token"), end = tokenizer->end_of_text();
    const int begin = tokenizer->begin_of_text() >= 0 ? tokenizer->begin_of_text() : named;
    const bool is_unnamed = generation.token_id("bos_token_id") < 0;
    if (is_unnamed && begin >= 0) generation.model_values.set("bos_token_id", begin);
    if (!generation.stop_tokens().empty() || end < 0) return generation;
    if (is_unnamed) generation.values.set("bos_token_id", begin >= 0 ? begin : end);
    generation.add_stop_token(end);
    return generation;
}

// Unless a length is set, transformers' pipeline draws 256 tokens whatever the context, and learned positions end in an
// IndexError. With a longer context, a limit would only make its answers run on.
void limit_length(Json& generation, int context) {
    constexpr int kPipelineTokens = 256;
    if (generation.find("max_length") != nullptr || generation.find("max_new_tokens") != nullptr) return;
    if (context <= 2 * kPipelineTokens) generation.set("max_length", context);
}

// Each is written even as null, or transformers would assume the ids of its default vocabularies.
void set_special_ids(Json& config, const GenerationConfig& generation) {
    for (const char* key : {"bos_token_id", "eos_token_id"}) {
        const auto is_it = [&](const Json& member) { return member.key() == key; };
        if (std::any_of(config.members().begin(), config.members().end(), is_it)) continue;
        config.set(key, generation.values.find(key) ? generation.values.at(key) : Json());
    }
}

void copy_tokenizer(const std::string& from, const std::string& to, const Tokenizer& tokenizer) {
    for (const std::string& name : kTokenizerFiles) {
        if (path_exists(join_path(from, name)))
            write_file(join_path(to, name), read_file(join_path(from, name), kMaxJsonBytes));
    }
    // The copy lacks what config.json implied about the class, and the named templates. Our own file holds both.
    const std::string path = join_path(to, kTokenizerConfigFile);
    const std::string stated = path_exists(path) ? Json::load(path).string_or("tokenizer_class", "") : "";
    const std::string& own = tokenizer.config().tokenizer_class;
    const bool states_generic = stated.empty() || starts_with(stated, "PreTrained") || stated == "TokenizersBackend";
    if ((own.empty() ? states_generic : starts_with(stated, own)) &&
        !path_exists(join_path(from, kChatTemplatesFolder)))
        return;
    write_file(path, tokenizer.config_text());
    if (path_exists(join_path(from, kChatTemplatesFolder))) std::filesystem::remove(join_path(to, kChatTemplateFile));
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
    if (const std::string templates = join_path(folder, kChatTemplatesFolder); path_exists(templates)) {
        fail("%s would take the place of this model's chat templates; move it, or choose another folder",
             templates.c_str());
    }

    const bool is_new = !path_exists(folder);
    make_directories(folder);
    try {
        write_hf_weights(join_path(folder, kHfWeightsFile),
                         restated(source.weights, widen_for_hf(config, architecture)));
    } catch (const Error&) {  // damaged weights show only as they are read
        if (is_new) ::rmdir(folder.c_str());
        throw;
    }
    for (const std::string& name : hf_export_files()) {
        if (name != kHfWeightsFile) std::filesystem::remove(join_path(folder, name));
    }
    // What the files of a SentencePiece-style tokenizer mean depends on the model's type, which may have changed.
    if (tokenizer != nullptr && !tokenizer->vocabulary().sentencepiece && !source.hf_folder.empty() &&
        path_exists(join_path(source.hf_folder, "tokenizer.json"))) {
        copy_tokenizer(source.hf_folder, folder, *tokenizer);
    } else if (tokenizer != nullptr) {
        tokenizer->save(folder);
    }
    GenerationConfig generation = with_token_ids(source.generation, tokenizer);
    limit_length(generation.values, config.max_seq_len);
    generation.values.save(join_path(folder, kGenerationConfigFile));
    // Last, because it is what makes the folder a model.
    Json json = config_to_hf(config, architecture, source.weights.dtype);
    note_generation_in_hf(generation, json);
    set_special_ids(json, generation);
    // Or these classes would assume a padding token, and keep its row of the embedding from learning.
    const bool assumes_padding = architecture == HfArchitecture::Apertus || architecture == HfArchitecture::SmolLm3;
    if (assumes_padding && !json.find("pad_token_id")) json.set("pad_token_id", Json());
    json.save(join_path(folder, "config.json"));
}

const std::vector<std::string>& peft_export_files() {
    static const std::vector<std::string> files = [] {
        std::vector<std::string> names = {kPeftConfigFile, kPeftWeightsFile, kGenerationConfigFile};
        names.insert(names.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
        return names;
    }();
    return files;
}

void export_peft(const std::string& folder, const ModelSource& source, const Tokenizer* tokenizer, DType dtype) {
    if (!source.adapter) fail("--to peft writes the adapter of a --lora run, and %s is not one", source.path.c_str());
    require_room(source.weights.config, choose_architecture(source.weights.config, tokenizer));
    Adapter adapter = *source.adapter;
    adapter.dtype = dtype;
    const ModelSource base = open_base_model(parent_directory(source.path), adapter.config, adapter.lora);
    if (path_exists(join_path(parent_directory(source.path), "base")))
        adapter.lora.base = std::filesystem::absolute(base.path).string();
    if (base.hf_folder.empty() || base.base_dtype) {
        notice(
            "transformers cannot open the base model %s; convert that --to hf, and load this adapter onto the result",
            adapter.lora.base.c_str());
    }
    make_directories(folder);
    for (const std::string& name : peft_export_files()) {
        if (name != kPeftWeightsFile && name != kPeftConfigFile) std::filesystem::remove(join_path(folder, name));
    }
    if (tokenizer != nullptr) tokenizer->save(folder);
    with_token_ids(source.generation, tokenizer).values.save(join_path(folder, kGenerationConfigFile));
    write_peft(folder, adapter);
}

std::vector<ConfigSidecar> config_sidecars(const std::string& model_path, const ModelSource& source,
                                           const Tokenizer* tokenizer) {
    const std::string prefix = std::filesystem::path(model_path).replace_extension().string() + "_";
    return {{prefix + kTokenizerConfigFile,
             tokenizer != nullptr && tokenizer->needs_config() ? tokenizer->config_text() : ""},
            {prefix + kGenerationConfigFile, source.generation.stored_text()}};
}

}  // namespace llmc
