#include "llmc/text/added_tokens.h"

#include <algorithm>
#include <functional>

#include "llmc/text/char_class.h"

namespace llmc {
namespace {

size_t start_of_space_before(std::string_view text, size_t offset) {
    while (offset > 0) {
        const size_t previous = utf8_start(text, offset - 1);
        const ClassifiedChar last = classify(&text[previous], text.data() + offset);
        if (last.kind != CharClass::kSpace || previous + last.bytes != offset) break;
        offset = previous;
    }
    return offset;
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(const Vocabulary& vocabulary, bool normalized) {
    const std::optional<SentencePiece>& rules = vocabulary.sentencepiece;
    after_space_ = normalized && rules && rules->by_normalizer && rules->prefix != SentencePiece::Prefix::kNever;
    for (const AddedToken& added : vocabulary.added) {
        if (added.normalized != normalized) continue;
        const std::string& text = vocabulary.tokens[added.id];
        tokens_.emplace(text, added);
        lengths_[static_cast<unsigned char>(text[0])].push_back(text.size());
        if (first_bytes_.find(text[0]) == std::string::npos) first_bytes_ += text[0];
        longest_ = std::max(longest_, text.size());
        all_special_ = all_special_ && added.special;
    }
    for (std::vector<size_t>& lengths : lengths_) {
        std::sort(lengths.begin(), lengths.end(), std::greater<>());
        lengths.erase(std::unique(lengths.begin(), lengths.end()), lengths.end());
    }
}

const AddedTokenFinder::Entry* AddedTokenFinder::longest_at(std::string_view text, size_t offset) const {
    for (const size_t length : lengths_[static_cast<unsigned char>(text[offset])]) {
        const auto found = tokens_.find(text.substr(offset, length));
        if (found != tokens_.end()) return &*found;
    }
    return nullptr;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::find(std::string_view text, SpecialTokens special) const {
    if (finds_nothing(special)) return std::nullopt;
    for (size_t at = 0; at < text.size(); at++) {
        if (first_bytes_.size() == 1) at = text.find(first_bytes_[0], at);  // usually '<', which memchr finds quickly
        if (at == std::string::npos) break;
        const Entry* entry = longest_at(text, at);
        if (!entry || (after_space_ && (at == 0 || text[at - 1] != ' '))) continue;
        const AddedToken& token = entry->second;
        size_t end = at + entry->first.size();
        if (token.special && special == SpecialTokens::kAsText) {
            at = end - 1;
            continue;
        }
        if (token.rstrip)
            end = skip_class(CharClass::kSpace, text.data() + end, text.data() + text.size()) - text.data();
        return Match{token.lstrip ? start_of_space_before(text, at) : at - after_space_, end, token.id};
    }
    return std::nullopt;
}

bool AddedTokenFinder::touches(std::string_view text, size_t offset, SpecialTokens special) const {
    if (finds_nothing(special)) return false;
    if (text.size() - offset < longest_) return true;  // one might, once more text has come
    for (size_t at = offset - std::min(offset, longest_); at <= offset; at++) {
        const Entry* entry = longest_at(text, at);
        if (entry && at + entry->first.size() >= offset) return true;
    }
    return false;
}

}  // namespace llmc
