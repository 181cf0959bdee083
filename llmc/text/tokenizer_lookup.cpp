#include "llmc/text/tokenizer_lookup.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

bool is_model_file(const std::string& folder, const std::string& name) {
    if (ends_with(name, ".safetensors")) return true;
    return ends_with(name, ".bin") &&
           (starts_with(name, "pytorch_model") || is_file_of_kind(join_path(folder, name), FileKind::kModel));
}

// The tokenizer that the model has now, if one of `names` is it or would be found before it. Otherwise empty.
std::string displaced_tokenizer(const std::string& model, const std::vector<std::string>& names) {
    bool displaced = false;
    for (const std::string& candidate : tokenizer_candidates(model)) {
        const std::string name = std::filesystem::path(candidate).filename().string();
        displaced |= std::count(names.begin(), names.end(), name) > 0;
        if (path_exists(candidate)) return displaced ? candidate : "";
    }
    const std::string folder = parent_directory(model);  // which may have a vocab.json and merges.txt
    return displaced && Tokenizer::folder_has_one(folder) ? folder : "";
}

bool holds(const std::string& path, const Tokenizer& tokenizer) {
    try {
        return Tokenizer::load(path) == tokenizer;
    } catch (const Error&) {  // other programs may still read it
        return false;
    }
}

}  // namespace

std::vector<std::string> tokenizer_candidates(const std::string& model_path) {
    const std::string stem = std::filesystem::path(model_path).replace_extension().string();
    std::vector<std::string> candidates = {stem + "_tokenizer.json", stem + "_tokenizer.bin"};
    if (ends_with(stem, "_bf16")) candidates.push_back(stem.substr(0, stem.rfind('_')) + "_tokenizer.bin");
    for (const char* name : {"tokenizer.json", "tokenizer.bin", "gpt2_tokenizer.bin"}) {
        candidates.push_back(join_path(parent_directory(model_path), name));
    }
    return candidates;
}

bool check_shared_tokenizer(const std::string& flag, const std::string& folder, const std::vector<std::string>& names,
                            const Tokenizer* next, const std::function<bool(const std::string&)>& leaves) {
    std::set<std::string> compared;  // a run's checkpoints all have the same one
    for (const std::string& name : folder_entries(folder)) {
        if (!is_model_file(folder, name) || (leaves && leaves(name))) continue;
        const std::string model = join_path(folder, name), own = displaced_tokenizer(model, names);
        if (own.empty() || !compared.insert(own).second || (next && holds(own, *next))) continue;
        fail("the model %s would lose its tokenizer, %s; choose another %s", model.c_str(), own.c_str(), flag.c_str());
    }
    return !compared.empty();
}

}  // namespace llmc
