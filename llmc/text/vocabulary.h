// Everything that defines a byte-level BPE tokenizer, as plain data.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace llmc {

constexpr int kMaxTokens = 1 << 21;
constexpr size_t kMaxTokenBytes = 4096;
constexpr std::string_view kEndOfText = "<|endoftext|>";

// The patterns that cut text into words, spelled as in the publishers' tokenizer.json files.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kDigitPattern = R"(\p{N})";  // SmolLM2 applies this, then GPT-2's
constexpr std::string_view kNumberPattern = R"(\p{N}+)";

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

struct Vocabulary {
    std::vector<std::string> tokens;  // raw bytes by id, added tokens included; empty for an unused id
    std::vector<Merge> merges;        // the earliest wins
    std::vector<AddedToken> added;
    // Each in turn cuts the pieces so far into its matches and the gaps between them. Only those above.
    std::vector<std::string> split_patterns{std::string(kGpt2Pattern)};
    bool nfc = false;                  // normalise to Unicode's composed form first
    bool ignore_merges = false;        // a word that is a token is that token
    bool drops_unknown_bytes = false;  // as transformers does with a byte that has no token; otherwise an Error
    int end_of_text = -1;
    int begin_of_text = -1;  // what transformers puts before a prompt; -1 for nothing
};

// The 256 one-byte tokens, in GPT-2's order.
std::vector<std::string> byte_tokens();

// GPT-2's spelling of raw bytes as printable characters ("Ġthe" for " the"), used by JSON and GGUF vocabularies.
std::string to_printable(std::string_view bytes);
std::optional<std::string> from_printable(std::string_view spelling);

}  // namespace llmc
