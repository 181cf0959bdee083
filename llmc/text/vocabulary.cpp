#include "llmc/text/vocabulary.h"

#include <algorithm>
#include <array>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

// Visible Latin-1 characters stand for themselves. The other 68 bytes take U+0100 onward, in order.
struct Alphabet {
    std::array<int, 256> code_of_byte{};
    std::array<int, 256 + 68> byte_of_code{};

    constexpr Alphabet() {
        for (int& byte : byte_of_code) byte = -1;
        for (int byte = 0, spare = 256; byte < 256; byte++) {
            code_of_byte[byte] = is_visible_byte(byte) ? byte : spare++;
            byte_of_code[code_of_byte[byte]] = byte;
        }
    }
    static constexpr bool is_visible_byte(int byte) {
        return (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    }
};
constexpr Alphabet kAlphabet;

}  // namespace

std::vector<std::string> byte_tokens() {
    std::vector<std::string> tokens;
    for (const int byte : kAlphabet.byte_of_code) {
        if (byte >= 0) tokens.emplace_back(1, static_cast<char>(byte));
    }
    return tokens;
}

std::string to_printable(std::string_view bytes) {
    std::string spelling;
    for (const unsigned char byte : bytes) {
        const int code = kAlphabet.code_of_byte[byte];
        if (code >= 0x80) spelling += static_cast<char>(0xC0 | code >> 6);
        spelling += static_cast<char>(code < 0x80 ? code : 0x80 | (code & 0x3F));
    }
    return spelling;
}

std::optional<std::string> from_printable(std::string_view spelling) {
    std::string bytes;
    for (const char *at = spelling.data(), *end = at + spelling.size(); at < end;) {
        const Utf8Char next = decode_utf8(at, end);
        if (next.code >= kAlphabet.byte_of_code.size() || kAlphabet.byte_of_code[next.code] < 0) return std::nullopt;
        bytes += static_cast<char>(kAlphabet.byte_of_code[next.code]);
        at += next.bytes;
    }
    return bytes;
}

std::vector<std::string> spellings_of(const Vocabulary& vocabulary) {
    std::vector<std::string> spellings;
    for (const std::string& token : vocabulary.tokens) {
        if (vocabulary.is_byte_fallback(static_cast<int>(spellings.size()))) {
            spellings.push_back(format("<0x%02X>", static_cast<unsigned char>(token[0])));
        } else {
            spellings.push_back(vocabulary.sentencepiece ? replace_all(token, " ", kSpaceMark) : to_printable(token));
        }
    }
    for (const AddedToken& added : vocabulary.added) spellings[added.id] = vocabulary.tokens[added.id];
    return spellings;
}

int fallback_byte(std::string_view spelling) {
    constexpr std::string_view kDigits = "0123456789ABCDEF";
    if (spelling.size() != 6 || !starts_with(spelling, "<0x") || spelling[5] != '>') return -1;
    const size_t high = kDigits.find(spelling[3]), low = kDigits.find(spelling[4]);
    return high < 16 && low < 16 ? static_cast<int>(16 * high + low) : -1;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
    std::string result;
    for (size_t at; (at = text.find(from)) != std::string::npos; text.remove_prefix(at + from.size())) {
        result.append(text.substr(0, at)).append(to);
    }
    result.append(text);
    return result;
}

}  // namespace llmc
