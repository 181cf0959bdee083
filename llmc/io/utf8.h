// Reading UTF-8 that may be broken.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace llmc {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";
constexpr char32_t kInvalidUtf8 = 0x110000;     // these bytes start no character
constexpr char32_t kUnfinishedUtf8 = 0x110001;  // the text ends inside one

struct Utf8Char {
    char32_t code;
    int bytes;  // at least 1; if broken, the longest start of a character that is there
    bool valid() const { return code < kInvalidUtf8; }
};

inline bool is_utf8_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// Needs at < end.
inline Utf8Char decode_utf8(const char* at, const char* end) {
    const unsigned lead = static_cast<unsigned char>(*at);
    if (lead < 0x80) return {lead, 1};
    if (lead < 0xC2 || lead > 0xF4) return {kInvalidUtf8, 1};
    const int length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and codes above U+10FFFF.
    unsigned least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    char32_t code = lead & (0x7F >> length);
    for (int i = 1; i < length; i++, least = 0x80, most = 0xBF) {
        if (at + i == end) return {kUnfinishedUtf8, i};
        const unsigned byte = static_cast<unsigned char>(at[i]);
        if (byte < least || byte > most) return {kInvalidUtf8, i};
        code = code << 6 | (byte & 0x3F);
    }
    return {code, length};
}

// The length of the longest start of `text` that is whole characters.
inline size_t valid_utf8_length(std::string_view text) {
    const char *at = text.data(), *end = at + text.size();
    while (at < end) {
        for (uint64_t eight; end - at > 8; at += 8) {
            std::memcpy(&eight, at, 8);
            if (eight & 0x8080808080808080) break;
        }
        const Utf8Char next = decode_utf8(at, end);
        if (!next.valid()) break;
        at += next.bytes;
    }
    return at - text.data();
}

// The start of the character that holds byte `offset`.
inline size_t utf8_start(std::string_view text, size_t offset) {
    for (int back = 0; back < 3 && offset > 0 && offset < text.size() && is_utf8_continuation(text[offset]); back++) {
        offset--;
    }
    return offset;
}

inline bool starts_with(std::string_view text, std::string_view start) { return text.substr(0, start.size()) == start; }

inline bool ends_with(std::string_view text, std::string_view end) {
    return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

}  // namespace llmc
