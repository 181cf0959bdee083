// Reading UTF-8 that may be broken.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "llmc/base/printable.h"

namespace llmc {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

inline bool is_utf8_continuation(char byte) { return (byte & 0xC0) == 0x80; }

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
