// Byte-level BPE: text to ids and back, and its files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/text/vocabulary.h"

namespace llmc {

// What to make of a special token's spelling, such as "<|endoftext|>", in the text. transformers recognises them.
// Added tokens that are not special are recognised either way.
enum class SpecialTokens { kAsText, kRecognise };

// Immutable, cheap to copy, and safe to use from several threads.
class Tokenizer {
  public:
    // `source` is what errors call it.
    Tokenizer(Vocabulary vocabulary, std::string source);

    // llm.c's .bin, a tokenizer.json, or a folder with one of: tokenizer.json, encoder.json + vocab.bpe,
    // vocab.json + merges.txt, tokenizer.bin, gpt2_tokenizer.bin.
    static Tokenizer load(const std::string& path);
    static bool folder_has_one(const std::string& folder);

    // Any bytes will do. Adds no begin-of-text token.
    std::vector<int> encode(std::string_view text, SpecialTokens special = SpecialTokens::kAsText) const;
    // Often not whole UTF-8: see Utf8Stream. An id outside the vocabulary is an Error.
    const std::string& token_bytes(int id) const;
    std::string decode(const std::vector<int>& ids) const;

    int vocab_size() const { return static_cast<int>(vocabulary().tokens.size()); }
    int end_of_text() const { return vocabulary().end_of_text; }      // -1 if the files name none
    int begin_of_text() const { return vocabulary().begin_of_text; }  // -1 unless transformers would add one
    bool is_special(int id) const;
    // With merges, which are derived if the file had none.
    const Vocabulary& vocabulary() const;
    const std::string& source() const;

    // Of the bytes that each id stands for: the same for one tokenizer in any of its file formats.
    uint64_t fingerprint() const;
    bool operator==(const Tokenizer& other) const { return vocabulary().tokens == other.vocabulary().tokens; }
    bool operator!=(const Tokenizer& other) const { return !(*this == other); }

    // Writes tokenizer.json and tokenizer_config.json, which `load` and transformers both read with the same ids.
    void save(const std::string& folder) const;
    void save_json(const std::string& path) const;
    // Whether llm.c's .bin, which holds only the tokens, would encode as this does. If not, `save_bin` is an Error.
    bool fits_bin() const;
    void save_bin(const std::string& path) const;

  private:
    friend class Encoder;
    struct Tables;
    std::shared_ptr<const Tables> tables_;
};

}  // namespace llmc
