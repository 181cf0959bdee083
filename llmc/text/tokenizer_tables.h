// What a Tokenizer builds from its vocabulary, for its Encoders to share.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "llmc/text/added_tokens.h"
#include "llmc/text/bpe.h"
#include "llmc/text/splitter.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

struct Tokenizer::Tables {
    Tables(Vocabulary checked, std::string name);

    const Vocabulary vocabulary;
    const std::string source;
    const Splitter splitter;
    const AddedTokenFinder added_before_nfc, added_after_nfc;
    Bpe bpe;
    std::vector<bool> special;                              // by id
    std::unordered_map<std::string_view, int> whole_words;  // empty unless `ignore_merges`
};

}  // namespace llmc
