// The file formats behind Tokenizer's `load` and `save`.
#pragma once

#include <string>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/text/config_files.h"
#include "llmc/text/vocabulary.h"

namespace llmc {

// The classes of transformers whose ways we know, and the roles that every class has, in its order.
constexpr const char *kGpt2Class = "GPT2Tokenizer", *kQwen2Class = "Qwen2Tokenizer";
constexpr const char *kLlamaClass = "LlamaTokenizer", *kGenericClass = "PreTrainedTokenizerFast";
constexpr const char* kTokenRoles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};
constexpr int kPadRole = 4;

Vocabulary read_tokenizer_bin(const std::string& path);
const char* what_bin_cannot_hold(const Vocabulary& vocabulary);  // nullptr if it can hold all
void write_tokenizer_bin(const std::string& path, const Vocabulary& vocabulary);

// Both give files.config its ids.
Vocabulary read_tokenizer_json(const Json& root, const std::string& path, ConfigFiles& files);
Vocabulary read_vocab_and_merges(const std::string& vocab_path, const std::string& merges_path, ConfigFiles& files);
// Refuses an option that is there and is neither false, 0 nor empty.
void require_off(const Json& parent, const char* key);
void require_word(const Json& value, const std::string& word);
// The steps of a normalizer, pre_tokenizer, post_processor or decoder, with Sequences flattened.
std::vector<const Json*> steps_of(const Json* step, const char* list_key);
// The token that is taken for end-of-text where no file names one; -1 if there is none.
int usual_end_of_text(const Vocabulary& vocabulary);

bool is_sentencepiece(const Json& root);
// How transformers would treat spaces, given that tokenizer.json and the files beside it. Without the byte_ids.
SentencePiece read_sentencepiece(const Json& root, const ConfigFiles& files);
// Sets the normalizer, pre_tokenizer and decoder.
void describe_sentencepiece(Json& root, const SentencePiece& rules);

Json tokenizer_json(const Vocabulary& vocabulary, const std::string& source);
Json tokenizer_config_json(const Vocabulary& vocabulary, const TokenizerConfig& config);

}  // namespace llmc
