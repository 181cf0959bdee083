// Encodes much text on one thread, remembering the ids of words that it has met.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/text/tokenizer.h"

namespace llmc {

class Encoder {
  public:
    // `expected_bytes` sizes the cache.
    explicit Encoder(Tokenizer tokenizer, SpecialTokens special = SpecialTokens::kAsText,
                     size_t expected_bytes = SIZE_MAX);

    // Appends the ids.
    void encode(std::string_view text, std::vector<int>& ids, Follows follows = Follows::kNothing);

    // The first place from `least` (1 or more) on where the two sides, encoded apart, give the ids of the whole,
    // whatever follows `text`. The second side follows kText. Nothing if that takes more text to tell, and
    // always with a pattern that goes to PCRE2, since that may look any distance ahead or behind.
    std::optional<size_t> find_cut(std::string_view text, size_t least) const;

  private:
    // A word of up to 15 bytes, padded with zeros, then its length.
    struct Key {
        uint64_t low = 0, high = 0;
    };
    struct alignas(32) CacheLine {
        Key key;
        int count = 0;
        int ids[3] = {};  // if there are more, ids[0] is where they start in `overflow_`
    };

    void encode_part(std::string_view text, std::vector<int>& ids, Follows follows);
    template <class WordSplitter>
    void encode_words(const WordSplitter& splitter, std::string_view text, std::vector<int>& ids);
    void encode_word(std::string_view word, std::vector<int>& ids) const;
    void remember(CacheLine& line, Key key, const int* ids, size_t count);
    bool is_word_break(std::string_view text, size_t offset) const;

    Tokenizer tokenizer_;
    const Tokenizer::Tables& tables_;
    SpecialTokens special_;
    int cache_bits_ = 4;
    std::vector<CacheLine> cache_;  // a new word takes the place of the one with its hash
    std::vector<int> overflow_;
    std::string normalised_;
};

}  // namespace llmc
