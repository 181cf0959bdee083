#include "llmc/store/model_source.h"

#include <algorithm>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/formats/adapter_file.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/formats/peft.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/model/config.h"
#include "llmc/store/best_model.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/hub_names.h"
#include "llmc/text/tokenizer_lookup.h"

namespace llmc {
namespace {

Json load_hf_config(const std::string& folder) {
    return Json::load(join_path(folder, "config.json"), kMaxHfConfigBytes);
}

// transformers has a rule for each of these, but the user may have meant the other model.
void note_other_weights(const std::string& folder) {
    const std::string index = join_path(folder, kHfIndexFile);
    if (path_exists(join_path(folder, kHfWeightsFile)) && path_exists(index)) {
        notice_once(format("%s holds both %s and %s; using the first, as transformers does", folder.c_str(),
                           kHfWeightsFile, kHfIndexFile));
    }
    if (path_exists(join_path(folder, kPeftConfigFile))) {
        notice_once(format("%s also holds a PEFT adapter, which is not applied; name its %s to apply it",
                           folder.c_str(), kPeftConfigFile));
    }
}

ModelSource open_hf_folder(const std::string& folder) {
    const Json config = load_hf_config(folder);
    note_other_weights(folder);
    return {folder, open_hf_weights(folder, config), Tokenizer::folder_has_one(folder) ? folder : "",
            generation_from_hf(folder, config), folder};
}

// A base model may itself be an adapter.
ModelSource open_base(const std::string& folder, const std::string& recorded) {
    constexpr int kMaxDepth = 16;
    thread_local int depth = 0;
    if (depth == kMaxDepth) throw std::runtime_error(format("the adapter in %s is its own base model", folder.c_str()));
    const std::unique_ptr<int, void (*)(int*)> lower(&++depth, [](int* count) { --*count; });
    const std::string beside = join_path(folder, "base");
    if (path_exists(beside)) return open_model(follow_links(beside));
    try {
        return open_model(recorded);
    } catch (const Error& error) {
        fail("the adapter in %s needs its base model: %s. If that has moved, make %s a link to it", folder.c_str(),
             error.what(), beside.c_str());
    }
}

ModelSource with_updates(ModelSource base, const std::string& path, std::vector<LowRankUpdate> updates) {
    base.bases.push_back(base.path);
    base.path = path;
    base.base_dtype = base.base_dtype.value_or(base.weights.dtype);
    base.weights = merged(base.weights, std::move(updates));
    base.adapter.reset();
    return base;
}

// Its own tokenizer and generation settings, if it has any, come before the base model's.
ModelSource open_peft_folder(const std::string& folder) {
    const Json peft = load_peft_config(folder);
    const std::string name = peft.string_or("base_model_name_or_path", ""), revision = peft.string_or("revision", "");
    const ModelSource base = open_base(folder, revision.empty() || path_exists(name) ? name : name + "@" + revision);
    ModelSource source = with_updates(base, folder, read_peft_updates(folder, peft, base.weights.config));
    if (Tokenizer::folder_has_one(folder)) source.tokenizer_path = folder, source.hf_folder.clear();
    if (path_exists(join_path(folder, kGenerationConfigFile)))
        source.generation.values = generation_from_hf(folder, Json::object()).values;
    return source;
}

ModelSource open_adapter_file(const std::string& path, const Adapter& adapter) {
    const ModelSource base = open_base_model(parent_directory(path), adapter.config, adapter.lora);
    ModelSource source = with_updates(base, path, updates_of(adapter));
    source.hf_folder.clear();
    source.adapter = adapter;
    return source;
}

bool holds_hf_weights(const std::string& folder) {
    const auto has = [&](const char* name) { return path_exists(join_path(folder, name)); };
    return has("config.json") && (has(kHfWeightsFile) || has(kHfIndexFile) || has("pytorch_model.bin"));
}

// A file's own tokenizer comes before the folder's. llm.c keeps GPT-2's in the working directory.
std::string tokenizer_beside(const std::string& path, int vocab_size) {
    std::vector<std::string> candidates = tokenizer_candidates(path);
    if (vocab_size == kGpt2VocabSize) candidates.emplace_back("gpt2_tokenizer.bin");
    for (const std::string& candidate : candidates) {
        if (path_exists(candidate)) return candidate;
    }
    return "";
}

// A file with a tokenizer of its own has nothing to do with the folder's settings.
GenerationConfig generation_beside(const std::string& path, const std::string& tokenizer_path) {
    const std::string prefix = std::filesystem::path(path).replace_extension().string() + "_";
    if (path_exists(prefix + kGenerationConfigFile))
        return GenerationConfig::load_stored(prefix + kGenerationConfigFile);
    const std::string shared = join_path(parent_directory(path), kGenerationConfigFile);
    if (starts_with(tokenizer_path, prefix + "tokenizer.") || !path_exists(shared)) return {};
    return GenerationConfig::load_stored(shared);
}

Weights open_weights(const std::string& path) {
    return ends_with(path, ".safetensors") ? open_native_model(path) : open_model_file(path);
}

void check_weights(const std::string& path) {
    if (!read_adapter_file(path)) open_weights(path);
}

// A best model records it in its own header, and a checkpoint in its manifest.
std::string recorded_fingerprint(const std::string& path) {
    if (ends_with(path, ".safetensors")) {
        const SafetensorsFile file(path);
        if (file.metadata().count(kFingerprintKey) > 0) return file.metadata().at(kFingerprintKey);
    }
    const std::string name = std::filesystem::path(path).filename().string(), folder = parent_directory(path);
    for (const int step : starts_with(name, "model_") ? checkpoint_steps(folder) : std::vector<int>()) {
        if (!starts_with(name, format("model_%08d.", step))) continue;
        try {
            return read_manifest(manifest_path(folder, step)).record.tokenizer_fingerprint;
        } catch (const std::runtime_error&) {  // a file that is named outright opens whatever became of its manifest
        }
    }
    return "";
}

ModelSource open_file(const std::string& path) {
    if (ends_with(path, ".gguf"))
        fail("%s: llmx writes GGUF but does not read it; name the model it came from", path.c_str());
    const std::string name = std::filesystem::path(path).filename().string(), folder = parent_directory(path);
    const bool hf_file = name == "config.json" || name == kHfWeightsFile || name == kHfIndexFile;
    if (hf_file && path_exists(join_path(folder, "config.json"))) return open_hf_folder(folder);
    if (name == kPeftConfigFile || name == kPeftWeightsFile) return open_peft_folder(folder);

    const std::optional<Adapter> adapter = read_adapter_file(path);
    ModelSource source =
        adapter ? open_adapter_file(path, *adapter) : ModelSource{path, open_weights(path), "", {}, ""};
    // An adapter's file that has been taken out of its run has those of its base model.
    if (const std::string own = tokenizer_beside(path, source.weights.config.vocab_size); !adapter || !own.empty()) {
        source.tokenizer_path = own;
        source.generation = generation_beside(path, own);
    }
    source.tokenizer_fingerprint = recorded_fingerprint(path);
    return source;
}

// The file that stands for a run. Only damage to the weights makes it fall back on older ones.
std::string model_of_run(const std::string& folder) {
    const std::vector<int> steps = checkpoint_steps(folder);
    try {
        if (const std::optional<BestScore> best = read_best_score(folder)) {
            const std::string path = join_path(folder, kBestModelName);
            check_weights(path);
            if (!steps.empty() && steps.back() != best->step) {
                notice("using step %d, which had the best validation loss; name %s for another", best->step,
                       join_path(folder, "model_*").c_str());
            }
            return path;
        }
    } catch (const Error& error) {
        notice("skipping the best model: %s", error.what());
    }
    if (steps.empty()) {
        fail("%s holds no model: it has neither a config.json nor a finished checkpoint (a DONE file)", folder.c_str());
    }
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
        try {
            const std::string path = verified_model_path(folder, *step);
            check_weights(path);
            const std::string twin = std::filesystem::path(path).replace_extension(".bin").string();
            if (twin != path && path_exists(twin)) notice("using %s, and not %s", path.c_str(), twin.c_str());
            return path;
        } catch (const Error& error) {
            notice("skipping the checkpoint of step %d: %s", *step, error.what());
        }
    }
    fail("%s holds no whole checkpoint", folder.c_str());
}

ModelSource open_folder(const std::string& folder) {
    const bool holds_run = !checkpoint_steps(folder).empty() || path_exists(join_path(folder, kBestModelName));
    if (!holds_run && !holds_hf_weights(folder) && path_exists(join_path(folder, kPeftConfigFile)))
        return open_peft_folder(folder);
    if (!holds_run && path_exists(join_path(folder, "config.json"))) return open_hf_folder(folder);
    const std::string path = model_of_run(folder);
    if (holds_hf_weights(folder)) {
        fail("%s holds two models. Name %s for the Hugging Face one, or %s for the one that was trained there",
             folder.c_str(), join_path(folder, "config.json").c_str(), path.c_str());
    }
    return open_file(path);
}

void fetch_weights(HubSnapshot& snapshot, const std::string& name) {
    const char* lack = snapshot.offline() ? "the cache has no" : "the hub has no";
    if (snapshot.fetch(kHfWeightsFile)) return;
    if (!snapshot.fetch(kHfIndexFile)) fail("%s safetensors weights for %s", lack, name.c_str());
    for (const std::string& shard : hf_shard_names(join_path(snapshot.folder(), kHfIndexFile))) {
        if (!snapshot.fetch(shard)) fail("%s %s for %s", lack, shard.c_str(), name.c_str());
    }
}

bool holds_whole_model(const std::string& folder) {
    const auto has = [&](const std::string& name) { return path_exists(join_path(folder, name)); };
    if (!has("config.json") && has(kPeftConfigFile)) return has(kPeftWeightsFile);
    if (!has("config.json") || !(has(kHfWeightsFile) || has(kHfIndexFile))) return false;
    if (has(kHfWeightsFile)) return true;
    const auto shards = hf_shard_names(join_path(folder, kHfIndexFile));
    return std::all_of(shards.begin(), shards.end(), has);
}

std::string download_model(const std::string& name) {
    HubSnapshot snapshot(name, holds_whole_model);
    if (snapshot.fetch("config.json")) {
        config_from_hf(load_hf_config(snapshot.folder()));  // refuse before fetching gigabytes
        fetch_tokenizer(snapshot);
        fetch_weights(snapshot, name);
    } else if (snapshot.fetch(kPeftConfigFile) && snapshot.fetch(kPeftWeightsFile)) {
        fetch_tokenizer(snapshot);
    } else {
        fail("the %s has no config.json for %s", snapshot.offline() ? "cache" : "hub", name.c_str());
    }
    snapshot.remember();
    return snapshot.folder();
}

}  // namespace

ModelSource open_model(const std::string& name) {
    if (name.empty()) fail("the model's name is empty");
    if (is_directory(name)) return open_folder(name);
    if (path_exists(name)) return open_file(name);
    if (const std::string hub_name = hub_name_for(name); !hub_name.empty()) {
        const std::string folder = download_model(hub_name);
        return path_exists(join_path(folder, "config.json")) ? open_hf_folder(folder) : open_peft_folder(folder);
    }
    fail("there is no file or folder %s. %s", name.c_str(),
         is_hub_name(name) && is_directory(parent_directory(name))
             ? "To mean a model on the Hugging Face hub, add @main"
             : "A model on the Hugging Face hub is named as OWNER/NAME, such as openai-community/gpt2");
}

ModelSource open_base_model(const std::string& folder, const ModelConfig& config, const LoraConfig& lora) {
    ModelSource base = open_base(folder, lora.base);
    if (!fit_context(base.weights.config, config) || weights_fingerprint(base.weights) != lora.base_fingerprint) {
        fail("the adapter in %s was trained on other weights than %s has now; make %s a link to the right ones",
             folder.c_str(), base.path.c_str(), join_path(folder, "base").c_str());
    }
    return base;
}

bool fit_context(ModelConfig& config, const ModelConfig& other) {
    if (config.positions != Positions::Learned) config.max_seq_len = other.max_seq_len;
    return config_to_json(config) == config_to_json(other);
}

Tokenizer model_tokenizer(const ModelSource& source, const std::string& chosen) {
    const int V = source.weights.config.vocab_size;
    std::string path = chosen.empty() ? source.tokenizer_path : chosen;
    if (path.empty() && V == kGpt2VocabSize) {
        notice("no tokenizer comes with %s; going by its size, it uses GPT-2's", source.path.c_str());
        path = "gpt2";
    }
    if (path.empty()) fail("no tokenizer comes with %s: name one with --tokenizer", source.path.c_str());
    path = locate_tokenizer(path);
    const Tokenizer tokenizer = Tokenizer::load(path);
    // Publishers round a vocabulary up: Qwen2.5 by 399 rows of 152,064.
    const int most_spare_rows = std::max(128, V / 16);
    if (tokenizer.needed_vocab_size() > V || V - tokenizer.vocab_size() > most_spare_rows) {
        fail(
            "the tokenizer %s has %d tokens and the model %s has %d, so they do not belong together. Name the right "
            "one with --tokenizer",
            path.c_str(), tokenizer.vocab_size(), source.path.c_str(), V);
    }
    return paired_with(source, tokenizer);
}

Tokenizer paired_with(const ModelSource& source, const Tokenizer& tokenizer) {
    require_fingerprint(source.path, source.tokenizer_fingerprint, tokenizer);
    if (!source.tokenizer_path.empty()) {
        try {
            if (tokenizer.source() == Tokenizer::file_of(source.tokenizer_path)) return tokenizer;
            const Tokenizer own = Tokenizer::load(source.tokenizer_path);
            if (source.tokenizer_fingerprint.empty() &&
                own.encoding_fingerprint() != tokenizer.encoding_fingerprint()) {
                notice_once(format("%s gives other ids than the model's own %s", tokenizer.source().c_str(),
                                   own.source().c_str()));
            }
            if (own == tokenizer) return tokenizer.completed_by(own);
        } catch (const Error&) {  // that may be why another was named
        }
    }
    return tokenizer.with_same_ids_in_transformers();
}

void require_fingerprint(const std::string& model, const std::string& trained_with, const Tokenizer& tokenizer) {
    if (trained_with.empty() || trained_with == tokenizer.encoding_fingerprint()) return;
    fail(
        "%s was trained with another tokenizer than %s: the fingerprint was %s, and is %s. Put the right one back, "
        "or name it with --tokenizer",
        model.c_str(), tokenizer.source().c_str(), quote(trained_with).c_str(),
        quote(tokenizer.encoding_fingerprint()).c_str());
}

}  // namespace llmc
