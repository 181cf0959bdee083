#include "llmc/store/hub_names.h"

#include "llmc/formats/generation_config.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"
#include "llmc/text/config_files.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

std::string hub_name_for(const std::string& name) {
    if (is_short_hub_name(name)) return name;
    for (const char* extension : {".bin", ".safetensors", ".gguf", ".json"}) {
        if (ends_with(name, extension)) return "";
    }
    const bool in_local_folder = is_directory(parent_directory(name)) && name.find('@') == std::string::npos;
    return is_hub_name(name) && !in_local_folder ? name : "";
}

void fetch_tokenizer(HubSnapshot& snapshot) {
    for (const char* optional : {kTokenizerConfigFile, "special_tokens_map.json", "added_tokens.json",
                                 kChatTemplateFile, kGenerationConfigFile}) {
        snapshot.fetch(optional);
    }
    if (!snapshot.fetch("tokenizer.json") && snapshot.fetch("vocab.json")) snapshot.fetch("merges.txt");
}

std::string locate_tokenizer(const std::string& name) {
    const std::string hub_name = name.empty() || path_exists(name) ? "" : hub_name_for(name);
    if (hub_name.empty()) return name;
    HubSnapshot snapshot(hub_name, Tokenizer::folder_has_one);
    snapshot.fetch("config.json");
    fetch_tokenizer(snapshot);
    snapshot.remember();
    return snapshot.folder();
}

}  // namespace llmc
