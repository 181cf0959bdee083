// Finds added tokens in text as Hugging Face tokenizers does: the leftmost, and of those the longest.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "llmc/text/tokenizer.h"

namespace llmc {

class AddedTokenFinder {
  public:
    struct Match {
        size_t start, end;  // with any white space that the token swallows
        int id;
    };

    // Of the tokens whose `normalized` is as given. Keeps views of the vocabulary.
    AddedTokenFinder(const Vocabulary& vocabulary, bool normalized);

    std::optional<Match> find(std::string_view text, SpecialTokens special) const;
    // Whether a token that matters under `special` lies across or next to `offset`.
    bool touches(std::string_view text, size_t offset, SpecialTokens special) const;

  private:
    using Entry = std::pair<const std::string_view, AddedToken>;
    const Entry* longest_at(std::string_view text, size_t offset) const;
    bool finds_nothing(SpecialTokens special) const {
        return tokens_.empty() || (all_special_ && special == SpecialTokens::kAsText);
    }

    std::unordered_map<std::string_view, AddedToken> tokens_;
    std::array<std::vector<size_t>, 256> lengths_;  // by first byte, longest first
    std::string first_bytes_;                       // each once
    size_t longest_ = 0;
    bool all_special_ = true;
    bool after_space_ = false;  // the normalizer puts a space before the tokens too, so a match needs one and takes it
};

}  // namespace llmc
