#include "llmc/text/encoder.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/text/char_class.h"
#include "llmc/text/nfc.h"
#include "llmc/text/tokenizer_tables.h"

namespace llmc {
namespace {

constexpr int kMaxCacheBits = 17;  // 4 MiB
constexpr size_t kLongestCachedWord = 15;
constexpr size_t kMaxOverflowIds = 1 << 20;
constexpr size_t kPartBytes = 1 << 20;

// Calls `visit` with the text between added tokens and what that follows, and appends their ids.
template <class Visit>
void around_added_tokens(const AddedTokenFinder& finder, SpecialTokens special, std::string_view text, Follows follows,
                         std::vector<int>& ids, Visit visit) {
    while (const auto match = finder.find(text, special)) {
        visit(text.substr(0, match->start), std::exchange(follows, Follows::kAddedToken));
        ids.push_back(match->id);
        text.remove_prefix(match->end);
    }
    visit(text, follows);
}

// ASCII, and the commonest characters of text without spaces. NFC leaves these in their class.
bool is_plainly_normal(char32_t code) {
    return code < 0x80 || (code >= 0x4E00 && code <= 0x9FFF) || code == U'、' || code == U'。' || code == U'，';
}

}  // namespace

Encoder::Encoder(Tokenizer tokenizer, SpecialTokens special, size_t expected_bytes)
    : tokenizer_(std::move(tokenizer)), tables_(*tokenizer_.tables_), special_(special) {
    while (cache_bits_ < kMaxCacheBits && (size_t{8} << cache_bits_) < expected_bytes) cache_bits_++;
    cache_.resize(size_t{1} << cache_bits_);
}

void Encoder::encode(std::string_view text, std::vector<int>& ids, Follows follows) {
    while (!text.empty()) {
        const size_t cut = find_cut(text, kPartBytes).value_or(text.size());
        encode_part(text.substr(0, cut), ids, std::exchange(follows, Follows::kText));
        text.remove_prefix(cut);
    }
}

// In the order of tokenizers: added tokens, the normalizer, the added tokens that are normalized, the pre_tokenizer.
void Encoder::encode_part(std::string_view text, std::vector<int>& ids, Follows follows) {
    const std::optional<SentencePieceModel>& sentencepiece = tables_.sentencepiece;
    const bool by_normalizer = sentencepiece && tables_.vocabulary.sentencepiece->by_normalizer;
    const auto pre_tokenize = [&](std::string_view piece, Follows before) {
        if (!sentencepiece) return encode_words(*tables_.splitter, piece, ids);
        encode_words(*sentencepiece, by_normalizer ? piece : sentencepiece->respell(piece, before, normalised_), ids);
    };
    const auto normalise = [&](std::string_view piece, Follows before) {
        if (tables_.vocabulary.nfc) piece = to_nfc(piece, normalised_);
        if (by_normalizer) piece = sentencepiece->respell(piece, before, normalised_);
        around_added_tokens(tables_.added_after_nfc, special_, piece, before, ids, pre_tokenize);
    };
    around_added_tokens(tables_.added_before_nfc, special_, text, follows, ids, normalise);
}

template <class WordSplitter>
void Encoder::encode_words(const WordSplitter& splitter, std::string_view text, std::vector<int>& ids) {
    const char* end = text.data() + text.size();
    splitter.for_each_word(text, [&](std::string_view word) {
        const uint64_t length = word.size();
        if (length > kLongestCachedWord) return encode_word(word, ids);

        // Loading 16 bytes and masking them takes no branch on the length.
        static constexpr unsigned char kMasks[32] = {255, 255, 255, 255, 255, 255, 255, 255,
                                                     255, 255, 255, 255, 255, 255, 255, 255};
        uint64_t bytes[2] = {}, mask[2];
        if (end - word.data() >= 16) {
            std::memcpy(bytes, word.data(), 16);
        } else {
            std::memcpy(bytes, word.data(), length);
        }
        std::memcpy(mask, kMasks + 16 - length, 16);
        const Key key{bytes[0] & mask[0], (bytes[1] & mask[1]) | length << 56};
        CacheLine& line = cache_[(key.low + key.high * 0xD6E8FEB86659FD93 + (key.low >> 29)) * 0x9E3779B97F4A7C15 >>
                                 (64 - cache_bits_)];

        if (line.key.low != key.low || line.key.high != key.high) {
            const size_t start = ids.size();
            encode_word(word, ids);
            remember(line, key, ids.data() + start, ids.size() - start);
        } else if (line.count == 1) {
            ids.push_back(line.ids[0]);
        } else {
            const int* first = line.count <= 3 ? line.ids : &overflow_[line.ids[0]];
            for (int i = 0; i < line.count; i++) ids.push_back(first[i]);
        }
    });
}

void Encoder::encode_word(std::string_view word, std::vector<int>& ids) const {
    if (tables_.sentencepiece) {
        const size_t start = ids.size();
        tables_.sentencepiece->append_characters(word, ids);
        return tables_.bpe.merge(ids, start);
    }
    if (tables_.vocabulary.ignore_merges) {
        const int whole = tables_.ids.find(word);
        if (whole >= 0 && !tables_.special[whole]) return ids.push_back(whole);
    }
    if (!tables_.vocabulary.drops_unknown_bytes) {
        for (const char byte : word) {
            if (tables_.bpe.has_token_for(byte)) continue;
            fail("%s has no token for the byte 0x%02X in the text", tables_.source.c_str(),
                 static_cast<unsigned char>(byte));
        }
    }
    tables_.bpe.encode(word, ids);
}

void Encoder::remember(CacheLine& line, Key key, const int* ids, size_t count) {
    if (overflow_.size() > kMaxOverflowIds) {
        overflow_.clear();
        std::fill(cache_.begin(), cache_.end(), CacheLine{});
    }
    line = {key, static_cast<int>(count), {static_cast<int>(overflow_.size())}};
    if (count <= std::size(line.ids)) {
        std::copy_n(ids, count, line.ids);
    } else {
        overflow_.insert(overflow_.end(), ids, ids + count);
    }
}

// Every scanner ends a word before a space that follows anything visible, and where letters or digits stop. None
// looks behind, and only white space looks ahead.
bool Encoder::is_word_break(std::string_view text, size_t offset) const {
    const char* end = text.data() + text.size();
    const size_t previous = utf8_start(text, offset - 1);
    const Utf8Char before = decode_utf8(&text[previous], end), after = decode_utf8(&text[offset], end);
    if (previous + before.bytes != offset || after.code == kUnfinishedUtf8) return false;
    const CharClass kind = class_of(before.code);
    if (tables_.sentencepiece) {  // an added token may swallow white space, and U+2581 is yet to become a space
        return kind != CharClass::kSpace && before.code != U'\u2581' && after.code != U'\u2581' &&
               tables_.sentencepiece->separates(text[offset - 1], text[offset]);
    }
    if (after.code == ' ') return kind != CharClass::kSpace;
    if (tables_.vocabulary.nfc && !(is_plainly_normal(before.code) && is_plainly_normal(after.code))) return false;
    return (kind == CharClass::kLetter || kind == CharClass::kNumber) && class_of(after.code) != kind;
}

std::optional<size_t> Encoder::find_cut(std::string_view text, size_t least) const {
    if (tables_.splitter && tables_.splitter->uses_regex()) return std::nullopt;
    const size_t most = least + kLongestWord;
    for (size_t at = least; at < std::min(text.size(), most); at++) {
        if (is_word_break(text, at) && !tables_.added_before_nfc.touches(text, at, special_) &&
            !tables_.added_after_nfc.touches(text, at, special_)) {
            return at;
        }
    }
    if (text.size() > most + kMaxTokenBytes) return utf8_start(text, most);
    return std::nullopt;
}

}  // namespace llmc
