// The file formats behind Tokenizer's `load` and `save`.
#pragma once

#include <string>

#include "llmc/io/json.h"
#include "llmc/text/vocabulary.h"

namespace llmc {

Vocabulary read_tokenizer_bin(const std::string& path);
const char* what_bin_cannot_hold(const Vocabulary& vocabulary);  // nullptr if it can hold all
void write_tokenizer_bin(const std::string& path, const Vocabulary& vocabulary);

// Both also read the tokenizer_config.json beside them, if there is one.
Vocabulary read_tokenizer_json(const std::string& path);
Vocabulary read_vocab_and_merges(const std::string& vocab_path, const std::string& merges_path);

Json tokenizer_json(const Vocabulary& vocabulary, const std::string& source);
Json tokenizer_config_json(const Vocabulary& vocabulary);

}  // namespace llmc
