// What a SentencePiece-style tokenizer does to text before the merges: the space that it puts in front, and byte
// fallback. Its files spell a space as U+2581. Here it stays a space, and a U+2581 in the text becomes one.
#pragma once

#include <bitset>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/io/utf8.h"
#include "llmc/text/token_index.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

class SentencePieceModel {
  public:
    // Keeps views of the vocabulary. One whose ids we could not reproduce is an Error, which names `source`.
    SentencePieceModel(const Vocabulary& vocabulary, const std::string& source);

    // The text between two added tokens as the merges see it. Gives a view of `storage`.
    std::string_view respell(std::string_view text, Follows follows, std::string& storage) const;

    // These tokenizers have no words: the merges run over the whole text. But no token can come to lie across two bytes
    // that no merge has at its joint, so the parts between such places can be encoded, and cached, one at a time.
    bool separates(char before, char after) const {
        return !is_utf8_continuation(after) && !joints_[joint(before, after)];
    }
    template <class Visit>
    void for_each_word(std::string_view text, Visit&& visit) const {
        for (size_t start = 0, end = 1; start < text.size(); start = end++) {
            while (end < text.size() && !separates(text[end - 1], text[end])) end++;
            visit(text.substr(start, end - start));
        }
    }

    // Appends each character's token, or those of its bytes if it has none.
    void append_characters(std::string_view word, std::vector<int>& ids) const;

  private:
    static size_t joint(char before, char after) {
        return size_t{static_cast<unsigned char>(before)} << 8 | static_cast<unsigned char>(after);
    }

    const SentencePiece& rules_;
    std::bitset<256 * 256> joints_;
    TokenIndex characters_;
};

}  // namespace llmc
