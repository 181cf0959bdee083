// What a Tokenizer builds from its vocabulary, for its Encoders to share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llmc/text/added_tokens.h"
#include "llmc/text/bpe.h"
#include "llmc/text/sentencepiece.h"
#include "llmc/text/splitter.h"
#include "llmc/text/token_index.h"
#include "llmc/text/tokenizer.h"
#include "llmc/text/tokenizer_config.h"

namespace llmc {

struct Tokenizer::Tables {
    Tables(Vocabulary checked, TokenizerConfig settings, std::string name);

    const Vocabulary vocabulary;
    const TokenizerConfig config;
    const std::string source;
    std::optional<Splitter> splitter;  // it has one of these two
    std::optional<SentencePieceModel> sentencepiece;
    const AddedTokenFinder added_before_nfc, added_after_nfc;
    Bpe bpe;
    std::vector<bool> special;  // by id
    TokenIndex ids;
};

}  // namespace llmc
