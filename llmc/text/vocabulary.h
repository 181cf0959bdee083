// Everything that defines a BPE tokenizer, byte-level or in SentencePiece's style, as plain data.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace llmc {

constexpr int kMaxTokens = 1 << 21;
constexpr size_t kMaxTokenBytes = 4096;
// A longer run with no word break in it is encoded in parts, which bounds memory.
constexpr size_t kLongestWord = size_t{4} << 20;
constexpr std::string_view kEndOfText = "<|endoftext|>";
constexpr std::string_view kSpaceMark = "\xE2\x96\x81";  // U+2581, SentencePiece's spelling of a space

// The patterns that cut text into words, spelled as in the publishers' tokenizer.json files.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kDigitPattern = R"(\p{N})";  // SmolLM2 applies this, then GPT-2's
constexpr std::string_view kNumberPattern = R"(\p{N}+)";
// Mistral NeMo's. It needs the case of letters, so it has no scanner.
constexpr std::string_view kTekkenPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct Merge {
    int left, right;
    bool operator==(const Merge& other) const { return left == other.left && right == other.right; }
};

// Found in the text before it is cut into words.
struct AddedToken {
    int id = 0;
    bool special = true;
    bool normalized = false;              // looked for after normalising, not before
    bool lstrip = false, rstrip = false;  // swallows the white space on that side
};

// Llama 2's kind of BPE. It starts from characters, not bytes, and has no split patterns.
struct SentencePiece {
    // Which texts get a space in front: none, the whole text, or also each part that follows an added token.
    enum class Prefix { kNever, kFirst, kAlways };
    Prefix prefix = Prefix::kFirst;
    // The older form. A text gets the space even if it starts with one, and so does a normalized added token.
    bool by_normalizer = false;
    bool split = false;               // each space starts a word
    std::array<int, 256> byte_ids{};  // of <0x00> to <0xFF>, which spell a character that has no token
};

struct Vocabulary {
    std::vector<std::string> tokens;  // raw bytes by id, added tokens included; empty for an unused id
    std::vector<Merge> merges;        // the earliest wins
    std::vector<AddedToken> added;
    // Each in turn cuts the pieces so far into its matches and the gaps between them.
    std::vector<std::string> split_patterns{std::string(kGpt2Pattern)};
    bool nfc = false;                  // normalise to Unicode's composed form first
    bool ignore_merges = false;        // a word that is a token is that token
    bool drops_unknown_bytes = false;  // as transformers does with a byte that has no token; otherwise an Error
    int end_of_text = -1;
    int begin_of_text = -1;  // what transformers puts before a prompt; -1 for nothing
    std::optional<SentencePiece> sentencepiece;
    std::vector<std::string> patterns_dropping_gaps;  // those of split_patterns that keep only their matches

    // Such a token has the same bytes as the ASCII character's own token, if there is one.
    bool is_byte_fallback(int id) const {
        return sentencepiece && tokens[id].size() == 1 &&
               sentencepiece->byte_ids[static_cast<unsigned char>(tokens[id][0])] == id;
    }
};

// The 256 one-byte tokens, in GPT-2's order.
std::vector<std::string> byte_tokens();

// GPT-2's spelling of raw bytes as printable characters ("Ġthe" for " the"), used by JSON and GGUF vocabularies.
std::string to_printable(std::string_view bytes);
std::optional<std::string> from_printable(std::string_view spelling);

// Each id's token as JSON and GGUF files have it: in that spelling or in SentencePiece's, and added tokens as they are.
std::vector<std::string> spellings_of(const Vocabulary& vocabulary);
// The byte of a spelling such as <0x0A>, or -1.
int fallback_byte(std::string_view spelling);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace llmc
