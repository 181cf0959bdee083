// What a tokenizer's files say besides how text becomes ids: Hugging Face's tokenizer_config.json and chat templates.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "llmc/io/json.h"

namespace llmc {

constexpr const char* kDefaultTemplate = "default";

struct TokenizerConfig {
    // Jinja source by name, such as kDefaultTemplate or "tool_use".
    std::map<std::string, std::string> chat_templates;
    // Ids by role, such as "bos_token" or "pad_token". A template sees their spellings under these names.
    std::map<std::string, int> named_tokens;
    std::vector<int> extra_special_tokens;

    // The class that transformers loads, even if only config.json implied it. Empty for the generic one, which takes
    // tokenizer.json as it is; the others split text in their own way, whatever that file says.
    std::string tokenizer_class;
    bool class_changes_ids = false;

    Json other = Json::object();  // the rest of tokenizer_config.json, as it came

    // -1 if no token has that role.
    int id_of(const std::string& role) const {
        const auto found = named_tokens.find(role);
        return found == named_tokens.end() ? -1 : found->second;
    }
    // As for a tokenizer that was trained here, or that came as one file.
    bool empty() const {
        return chat_templates.empty() && named_tokens.empty() && extra_special_tokens.empty() &&
               tokenizer_class.empty() && other.members().empty();
    }
};

}  // namespace llmc
