#include "llmc/text/sentencepiece.h"

#include "llmc/base/error.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

bool is_one_character(std::string_view text) {
    return !text.empty() &&
           static_cast<size_t>(decode_utf8(text.data(), text.data() + text.size()).bytes) == text.size();
}

// What tokenizers does with these depends on U+2581 not being a space, or on which list of the file holds the token.
void check_added_token(const AddedToken& added, const Vocabulary& vocabulary, const std::string& source) {
    const std::string& text = vocabulary.tokens[added.id];
    const auto refuse = [&](const char* reason) {
        fail("%s: the added token %s %s, which is not implemented", source.c_str(), quote(text).c_str(), reason);
    };
    if (text.find(kSpaceMark) != std::string::npos) refuse("holds U+2581");
    if (!added.normalized || !vocabulary.sentencepiece->by_normalizer) return;
    if (added.lstrip || added.rstrip) refuse("is normalized and strips white space");
    if (text.find(' ') != std::string::npos) refuse("is normalized and holds a space");
    if (is_one_character(text)) refuse("is normalized and has only one character");
}

}  // namespace

SentencePieceModel::SentencePieceModel(const Vocabulary& vocabulary, const std::string& source)
    : rules_(*vocabulary.sentencepiece), characters_(vocabulary.tokens.size()) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    for (int byte = 0; byte < 256; byte++) {
        const int id = rules_.byte_ids[byte];
        if (id >= 0 && id < static_cast<int>(tokens.size())) continue;
        fail("%s has byte_fallback, but no token <0x%02X>", source.c_str(), byte);
    }
    std::vector<bool> is_special(tokens.size());
    for (const AddedToken& added : vocabulary.added) {
        check_added_token(added, vocabulary, source);
        is_special[added.id] = added.special;
    }
    for (int id = 0; id < static_cast<int>(tokens.size()); id++) {
        if (!is_special[id] && !vocabulary.is_byte_fallback(id) && is_one_character(tokens[id]))
            characters_.add(tokens[id], id);
    }
    if (characters_.find(" ") < 0) fail("%s has no token for a space, U+2581", source.c_str());
    for (const Merge& merge : vocabulary.merges) {
        if (vocabulary.is_byte_fallback(merge.left) || vocabulary.is_byte_fallback(merge.right)) {
            fail("%s has a merge of a byte token such as <0x0A>, which is not implemented", source.c_str());
        }
        const char first = tokens[merge.right].front();
        if (!(rules_.split && first == ' ')) joints_.set(joint(tokens[merge.left].back(), first));
    }
}

std::string_view SentencePieceModel::respell(std::string_view text, Follows follows, std::string& storage) const {
    using Prefix = SentencePiece::Prefix;
    const bool is_due = follows == Follows::kNothing
                            ? rules_.prefix != Prefix::kNever
                            : follows == Follows::kAddedToken && rules_.prefix == Prefix::kAlways;
    const bool has_one = !rules_.by_normalizer && (starts_with(text, " ") || starts_with(text, kSpaceMark));
    storage = is_due && !has_one && !text.empty() ? " " : "";
    return storage += replace_all(text, kSpaceMark, " ");
}

void SentencePieceModel::append_characters(std::string_view word, std::vector<int>& ids) const {
    while (!word.empty()) {
        const std::string_view character = word.substr(0, decode_utf8(word.data(), word.data() + word.size()).bytes);
        word.remove_prefix(character.size());
        if (const int id = characters_.find(character); id >= 0) {
            ids.push_back(id);
        } else {
            for (const unsigned char byte : character) ids.push_back(rules_.byte_ids[byte]);
        }
    }
}

}  // namespace llmc
