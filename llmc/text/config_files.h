// Reads the files that lie beside a vocabulary, with the precedence that transformers 5 gives them:
// tokenizer_config.json, special_tokens_map.json, added_tokens.json, the chat templates and the model's config.json.
#pragma once

#include <string>
#include <vector>

#include "llmc/text/tokenizer_config.h"
#include "llmc/text/vocabulary.h"

namespace llmc {

constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kChatTemplatesFolder = "additional_chat_templates";

// An added token as a file gives it, before the vocabulary says which id it gets.
struct ListedToken {
    Json content;           // a string, which knows its place in the file
    AddedToken token;       // its id is -1 if the file gives none
    std::string role = "";  // such as "pad_token"
    bool implied = false;   // by the class, and by no file
    bool is_bare = false;   // the file gives its spelling without flags
};
// `entry` is a special token's spelling, or an object with "content" and flags.
ListedToken listed_token(const Json& entry, int id, bool special_by_default);

struct ConfigFiles {
    TokenizerConfig config;          // without its ids
    Json settings = Json::object();  // tokenizer_config.json
    std::vector<ListedToken> numbered;
    bool numbered_is_whole = false;  // it is added_tokens_decoder, which a class trusts over tokenizer.json
    std::vector<ListedToken> named;  // those with a role, then the extra special tokens
    bool has_pad_key = false;        // even if it is null
    int model_end_of_text = -1;      // the model's first eos_token_id
};

// `prefix` starts each file's path: "folder/", or "folder/NAME_" for the files of a lone model. The class that
// transformers chooses also depends on whether the vocabulary is in SentencePiece's style.
ConfigFiles read_config_files(const std::string& prefix, bool sentencepiece = false);

}  // namespace llmc
