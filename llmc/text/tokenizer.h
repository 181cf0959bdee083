// BPE, byte-level or in SentencePiece's style: text to ids and back, and its files.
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

// What comes before a text that is encoded apart. It decides whether a SentencePiece-style tokenizer puts a space in
// front. A completion follows kText, its prompt, so that the two decode to what was written.
enum class Follows { kNothing, kAddedToken, kText };

struct TokenizerConfig;  // tokenizer_config.h

// The ids with `token` before them, unless it is there already or is -1. So a text gets begin-of-text once, even if a
// chat template has spelled it.
std::vector<int> opened_with(int token, std::vector<int> ids);

// Immutable, cheap to copy, and safe to use from several threads.
class Tokenizer {
  public:
    // `source` is what errors call it.
    Tokenizer(Vocabulary vocabulary, std::string source);
    Tokenizer(Vocabulary vocabulary, const TokenizerConfig& config, std::string source);

    // llm.c's .bin, a tokenizer.json, or a folder with one of: tokenizer.json, encoder.json + vocab.bpe,
    // vocab.json + merges.txt, tokenizer.bin, gpt2_tokenizer.bin. The files that transformers would read beside it
    // count too, and NAME_tokenizer_config.json beside NAME_tokenizer.json or .bin.
    static Tokenizer load(const std::string& path);
    static bool folder_has_one(const std::string& folder);
    // What source() would be after `load`.
    static std::string file_of(const std::string& path);

    // Any bytes will do. Adds no begin-of-text token.
    std::vector<int> encode(std::string_view text, SpecialTokens special = SpecialTokens::kAsText) const;
    std::vector<int> encode(std::string_view text, SpecialTokens special, Follows follows) const;
    // What a model is given to continue: special tokens are recognised, and begin-of-text comes first, once.
    std::vector<int> encode_prompt(std::string_view text) const;
    // The first special token that is spelled in the text, or -1.
    int first_special_in(std::string_view text) const;
    // Tells the user that `input` held the token that that found, and names the flag. Nothing for -1.
    void note_read_as_text(int id, const std::string& input) const;
    // What the token adds to a text, with any space that it starts with. Often not whole UTF-8: see Utf8Stream. An id
    // outside the vocabulary is an Error.
    const std::string& token_bytes(int id) const;
    // Of a whole text, so without the space that `encode` put in front.
    std::string decode(const std::vector<int>& ids) const;
    // The start of a whole text's bytes, less that space.
    std::string_view without_prefix_space(std::string_view start) const;

    int vocab_size() const { return static_cast<int>(vocabulary().tokens.size()); }
    // The ids that a model must have. Tokens are often added at the end, such as one for padding, without
    // giving the model rows for them; it works until a text holds one.
    int needed_vocab_size() const;
    int end_of_text() const { return vocabulary().end_of_text; }      // -1 if the files name none
    int begin_of_text() const { return vocabulary().begin_of_text; }  // -1 unless transformers would add one
    bool is_special(int id) const;
    // With merges, which are derived if the file had none.
    const Vocabulary& vocabulary() const;
    const std::string& source() const;

    // The chat templates, the tokens' roles and the other settings that came with it.
    const TokenizerConfig& config() const;
    // Whether those say anything that the vocabulary's file alone would not.
    bool needs_config() const;
    // With the templates and roles that only `other` has, which must have the same tokens.
    Tokenizer completed_by(const Tokenizer& other) const;
    // Without a class that would make transformers give other ids than we do. That is right for new data and models.
    Tokenizer with_same_ids_in_transformers() const;

    // Of the bytes that each id stands for: the same for one tokenizer in any of its file formats.
    uint64_t fingerprint() const;
    std::string fingerprint_text() const;  // as prepared.json keeps it
    // Also of the rules that turn text into those ids, but not of templates and roles. A run's weights keep this.
    std::string encoding_fingerprint() const;
    bool operator==(const Tokenizer& other) const { return vocabulary().tokens == other.vocabulary().tokens; }
    bool operator!=(const Tokenizer& other) const { return !(*this == other); }

    // Writes tokenizer.json and tokenizer_config.json, which mean to `load` and to transformers what the files that
    // it came from did.
    void save(const std::string& folder) const;
    void save_json(const std::string& path) const;
    std::string config_text() const;  // of that tokenizer_config.json
    // Whether llm.c's .bin, which holds only the tokens, would encode as this does. If not, `save_bin` is an Error.
    bool fits_bin() const;
    void save_bin(const std::string& path) const;

  private:
    friend class Encoder;
    struct Tables;
    std::shared_ptr<const Tables> tables_;
};

}  // namespace llmc
