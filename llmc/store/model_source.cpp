#include "llmc/store/model_source.h"

#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/formats/hf_config.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/model/config.h"
#include "llmc/store/best_model.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/hub.h"
#include "llmc/text/tokenizer.h"

namespace llmc {
namespace {

constexpr uint64_t kMaxConfigBytes = 1 << 20;

bool ends_with(const std::string& text, std::string_view end) {
    return text.size() >= end.size() && text.compare(text.size() - end.size(), end.size(), end) == 0;
}

Json load_hf_config(const std::string& folder) { return Json::load(join_path(folder, "config.json"), kMaxConfigBytes); }

ModelSource open_hf_folder(const std::string& folder) {
    const Json config = load_hf_config(folder);
    ModelSource source{folder, open_hf_weights(folder, config), "", stop_tokens_from_hf(config), folder};
    if (Tokenizer::folder_has_one(folder)) source.tokenizer_path = folder;
    if (const std::string path = join_path(folder, "generation_config.json"); path_exists(path)) {
        const std::vector<int> stops = stop_tokens_from_hf(Json::load(path, kMaxConfigBytes));
        if (!stops.empty()) source.stop_tokens = stops;
    }
    return source;
}

// A file's own tokenizer comes before the folder's. llm.c keeps GPT-2's in the working directory.
std::string tokenizer_beside(const std::string& path, int vocab_size) {
    std::string stem = std::filesystem::path(path).replace_extension().string();
    const std::string folder = parent_directory(path);
    std::vector<std::string> candidates = {stem + "_tokenizer.json", stem + "_tokenizer.bin"};
    if (ends_with(stem, "_bf16")) candidates.push_back(stem.substr(0, stem.rfind('_')) + "_tokenizer.bin");
    for (const char* name : {"tokenizer.json", "tokenizer.bin", "gpt2_tokenizer.bin"}) {
        candidates.push_back(join_path(folder, name));
    }
    if (vocab_size == kGpt2VocabSize) candidates.emplace_back("gpt2_tokenizer.bin");
    for (const std::string& candidate : candidates) {
        if (path_exists(candidate)) return candidate;
    }
    return "";
}

ModelSource open_file(const std::string& path) {
    if (ends_with(path, ".gguf"))
        fail("%s: llmx writes GGUF but does not read it; name the model it came from", path.c_str());
    const std::string name = std::filesystem::path(path).filename().string(), folder = parent_directory(path);
    const bool hf_file = name == "config.json" || name == kHfWeightsFile || name == kHfIndexFile;
    if (hf_file && path_exists(join_path(folder, "config.json"))) return open_hf_folder(folder);

    ModelSource source{
        path, ends_with(path, ".safetensors") ? open_native_model(path) : open_model_file(path), "", {}, ""};
    source.tokenizer_path = tokenizer_beside(path, source.weights.config.vocab_size);
    return source;
}

ModelSource open_run(const std::string& folder) {
    const std::vector<int> steps = checkpoint_steps(folder);
    try {
        if (const std::optional<BestScore> best = read_best_score(folder)) {
            ModelSource source = open_file(join_path(folder, kBestModelName));
            if (!steps.empty() && steps.back() != best->step) {
                std::fprintf(stderr, "using step %d, which had the best validation loss; name %s for another\n",
                             best->step, join_path(folder, "model_*").c_str());
            }
            return source;
        }
    } catch (const Error& error) {
        std::fprintf(stderr, "skipping the best model: %s\n", error.what());
    }
    if (steps.empty()) {
        fail("%s holds no model: it has neither a config.json nor a finished checkpoint (a DONE file)", folder.c_str());
    }
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
        try {
            return open_file(verified_model_path(folder, *step));
        } catch (const Error& error) {
            std::fprintf(stderr, "skipping the checkpoint of step %d: %s\n", *step, error.what());
        }
    }
    fail("%s holds no whole checkpoint", folder.c_str());
}

void fetch_weights(HubSnapshot& snapshot, const std::string& name) {
    const char* lack = snapshot.offline() ? "the cache has no" : "the hub has no";
    if (snapshot.fetch(kHfWeightsFile)) return;
    if (!snapshot.fetch(kHfIndexFile)) fail("%s safetensors weights for %s", lack, name.c_str());
    for (const std::string& shard : hf_shard_names(join_path(snapshot.folder(), kHfIndexFile))) {
        if (!snapshot.fetch(shard)) fail("%s %s for %s", lack, shard.c_str(), name.c_str());
    }
}

void fetch_tokenizer(HubSnapshot& snapshot) {
    snapshot.fetch("tokenizer_config.json");
    if (!snapshot.fetch("tokenizer.json") && snapshot.fetch("vocab.json")) snapshot.fetch("merges.txt");
}

std::string download_model(const std::string& name) {
    HubSnapshot snapshot(name);
    snapshot.fetch("config.json");
    config_from_hf(load_hf_config(snapshot.folder()));  // refuse before fetching gigabytes
    for (const char* optional : {"generation_config.json", "chat_template.jinja"}) snapshot.fetch(optional);
    fetch_tokenizer(snapshot);
    fetch_weights(snapshot, name);
    snapshot.remember();
    return snapshot.folder();
}

// Empty for what is meant as a path, so that a mistyped one is not sent to the hub.
std::string hub_name_for(const std::string& name) {
    for (const char* gpt2 : {"gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"}) {
        if (name == gpt2) return "openai-community/" + name;
    }
    if (name == "distilgpt2") return "distilbert/" + name;
    for (const char* extension : {".bin", ".safetensors", ".gguf", ".json"}) {
        if (ends_with(name, extension)) return "";
    }
    const bool in_local_folder = is_directory(parent_directory(name)) && name.find('@') == std::string::npos;
    return is_hub_name(name) && !in_local_folder ? name : "";
}

}  // namespace

ModelSource open_model(const std::string& name) {
    if (name.empty()) fail("the model's name is empty");
    if (is_directory(name)) return path_exists(join_path(name, "config.json")) ? open_hf_folder(name) : open_run(name);
    if (path_exists(name)) return open_file(name);
    if (const std::string hub_name = hub_name_for(name); !hub_name.empty())
        return open_hf_folder(download_model(hub_name));
    fail("there is no file or folder %s. %s", name.c_str(),
         is_hub_name(name) && is_directory(parent_directory(name))
             ? "To mean a model on the Hugging Face hub, add @main"
             : "A model on the Hugging Face hub is named as OWNER/NAME, such as openai-community/gpt2");
}

Tokenizer model_tokenizer(const ModelSource& source, const std::string& chosen) {
    const int V = source.weights.config.vocab_size;
    std::string path = chosen.empty() ? source.tokenizer_path : chosen;
    if (path.empty() && V == kGpt2VocabSize) {
        std::fprintf(stderr, "no tokenizer comes with %s; going by its size, it uses GPT-2's\n", source.path.c_str());
        path = "gpt2";
    }
    if (path.empty()) fail("no tokenizer comes with %s: name one with --tokenizer", source.path.c_str());
    if (const std::string hub_name = hub_name_for(path); !path_exists(path) && !hub_name.empty()) {
        HubSnapshot snapshot(hub_name);
        snapshot.fetch("config.json");
        fetch_tokenizer(snapshot);
        snapshot.remember();
        path = snapshot.folder();
    }
    const Tokenizer tokenizer = Tokenizer::load(path);
    // Publishers round a vocabulary up: Qwen2.5 by 399 rows of 152,064.
    const int most_spare_rows = std::max(128, V / 16);
    if (tokenizer.vocab_size() > V || V - tokenizer.vocab_size() > most_spare_rows) {
        fail(
            "the tokenizer %s has %d tokens and the model %s has %d, so they do not belong together. Name the right "
            "one with --tokenizer",
            path.c_str(), tokenizer.vocab_size(), source.path.c_str(), V);
    }
    return tokenizer;
}

}  // namespace llmc
