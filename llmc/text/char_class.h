// The four kinds of character that split patterns tell apart. The table is our own, of the Unicode version that
// tiktoken and Hugging Face tokenizers use, so that ids do not depend on the libraries a machine happens to have.
#pragma once

#include <array>
#include <cstdint>

#include "llmc/io/utf8.h"

namespace llmc {

enum class CharClass : uint8_t { kOther, kLetter, kNumber, kSpace };

struct ClassifiedChar {
    CharClass kind;
    int bytes;
};

CharClass class_of(char32_t code);

inline constexpr auto kAsciiClasses = [] {
    std::array<CharClass, 128> classes{};
    for (int c = 'a'; c <= 'z'; c++) classes[c] = classes[c - 'a' + 'A'] = CharClass::kLetter;
    for (int c = '0'; c <= '9'; c++) classes[c] = CharClass::kNumber;
    for (int c = '\t'; c <= '\r'; c++) classes[c] = CharClass::kSpace;
    classes[' '] = CharClass::kSpace;
    return classes;
}();

ClassifiedChar classify_beyond_ascii(const char* at, const char* end);

// Needs at < end. Bytes that are not UTF-8 are kOther, as U+FFFD would be.
inline ClassifiedChar classify(const char* at, const char* end) {
    const auto byte = static_cast<unsigned char>(*at);
    return byte < 0x80 ? ClassifiedChar{kAsciiClasses[byte], 1} : classify_beyond_ascii(at, end);
}

// The end of the run of `kind` that starts at `at`.
inline const char* skip_class(CharClass kind, const char* at, const char* end) {
    while (at < end) {
        const ClassifiedChar next = classify(at, end);
        if (next.kind != kind) break;
        at += next.bytes;
    }
    return at;
}

}  // namespace llmc
