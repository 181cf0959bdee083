// Python's strings are sequences of characters, and ours are UTF-8. These step through the one as the other.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <string>
#include <string_view>

#include "llmc/text/char_class.h"

namespace llmc::jinja {

// Each needs a character on that side of `at`.
inline char32_t code_at(std::string_view text, size_t at) {
    return decode_utf8(text.data() + at, text.data() + text.size()).code;
}
inline size_t after(std::string_view text, size_t at) {
    return at + decode_utf8(text.data() + at, text.data() + text.size()).bytes;
}
inline size_t before(std::string_view text, size_t at) { return utf8_start(text, at - 1); }

inline std::string encode_utf8(char32_t code) {
    if (code < 0x80) return std::string(1, static_cast<char>(code));
    const int following = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    std::string bytes(1, static_cast<char>(0xFF80 >> following | code >> 6 * following));
    for (int i = following - 1; i >= 0; i--) bytes += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
    return bytes;
}

// Python counts the four ASCII separators too.
inline bool is_space(char32_t code) { return (code >= 0x1C && code <= 0x1F) || class_of(code) == CharClass::kSpace; }

inline size_t skip_spaces(std::string_view text, size_t at) {
    while (at < text.size() && is_space(code_at(text, at))) at = after(text, at);
    return at;
}

// The length without the white space at its end.
inline size_t trimmed_size(std::string_view text) {
    size_t end = text.size();
    while (end > 0 && is_space(code_at(text, before(text, end)))) end = before(text, end);
    return end;
}

// Unlike std::string::find, memmem takes linear time whatever the strings.
inline size_t find_in(std::string_view text, std::string_view wanted, size_t from = 0) {
    if (wanted.empty()) return from;
    const void* found = ::memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
    return found ? static_cast<const char*>(found) - text.data() : std::string::npos;
}

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
    return std::find(words.begin(), words.end(), word) != words.end();
}

}  // namespace llmc::jinja
