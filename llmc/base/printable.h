// Showing a file's name, or a message that holds one, on a terminal. A name may be any bytes.
#pragma once

#include <string>
#include <string_view>

namespace llmc {

constexpr char32_t kInvalidUtf8 = 0x110000;     // these bytes start no character
constexpr char32_t kUnfinishedUtf8 = 0x110001;  // the text ends inside one

struct Utf8Char {
    char32_t code;
    int bytes;  // at least 1; if broken, the longest start of a character that is there
    bool valid() const { return code < kInvalidUtf8; }
};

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

// A terminal acts on control characters, and the bidirectional ones reorder the rest of the line.
inline bool is_printable(char32_t code) {
    const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
    const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    return !control && !reorders && code < kInvalidUtf8;
}

// On one line, with each byte of any other character written as \x1b and the like. Errors and notices pass through it.
inline std::string printable(std::string_view text) {
    constexpr const char* kDigits = "0123456789abcdef";
    std::string shown;
    for (const char *at = text.data(), *end = at + text.size(); at < end;) {
        const Utf8Char next = decode_utf8(at, end);
        for (const char* stop = at + next.bytes; at < stop; at++) {
            if (is_printable(next.code)) {
                shown += *at;
            } else {
                const auto byte = static_cast<unsigned char>(*at);
                shown += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
            }
        }
    }
    return shown;
}

// As one word of a command that a message suggests: printable, and a shell reads the same bytes back from it.
inline std::string shell_word(std::string_view text) {
    constexpr std::string_view kPlain = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+.,/:@";
    if (!text.empty() && text.find_first_not_of(kPlain) == std::string_view::npos) return std::string(text);
    // Only $'...' understands \x1b, and the oldest shells lack it.
    const bool has_escapes = printable(text) != text;
    std::string word = has_escapes ? "$'" : "'";
    for (const char byte : text) {
        if (has_escapes && (byte == '\'' || byte == '\\')) word += '\\';
        word += byte == '\'' && !has_escapes ? std::string_view("'\\''") : std::string_view(&byte, 1);
    }
    return printable(word) + "'";
}

}  // namespace llmc
