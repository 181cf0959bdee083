#include "llmc/text/splitter.h"

#include <algorithm>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/text/char_class.h"
#include "llmc/text/vocabulary.h"

namespace llmc {
namespace {

constexpr size_t kMaxStages = 8;

bool is_line_end(char byte) { return byte == '\n' || byte == '\r'; }

// `at` is just after an apostrophe. Gives the end of s, t, m, d, re, ve or ll there, or nullptr.
const char* contraction_end(const char* at, const char* end, bool any_case) {
    const auto letter = [&](int i) { return at + i < end ? at[i] | (any_case ? 0x20 : 0) : 0; };
    switch (letter(0)) {
        case 's':
        case 't':
        case 'm':
        case 'd': return at + 1;
        case 'r':
        case 'v': return letter(1) == 'e' ? at + 2 : nullptr;
        case 'l': return letter(1) == 'l' ? at + 2 : nullptr;
        default: break;
    }
    constexpr char32_t kLongS = 0x17F;  // folds to s
    return any_case && at < end && decode_utf8(at, end).code == kLongS ? at + 2 : nullptr;
}

// \s+(?!\S)|\s+ on the white space [at, run_end): its last character is left for what follows.
const char* space_end(const char* at, const char* run_end, const char* end) {
    const char* last = run_end - 1;
    while (is_utf8_continuation(*last)) last--;
    return run_end == end || last == at ? run_end : last;
}

// Most words are ASCII letters. Finding their end eight bytes at a time saves a mispredicted branch on each.
inline const char* skip_letters(const char* at, const char* end) {
    constexpr uint64_t kEachByte = 0x0101010101010101, kTopBits = 0x80 * kEachByte;
    for (uint64_t bytes; end - at >= 8; at += 8) {
        std::memcpy(&bytes, at, 8);
        const uint64_t lower = (bytes | 0x20 * kEachByte) & ~kTopBits;
        const uint64_t from_a = lower + (0x80 - 'a') * kEachByte, past_z = lower + (0x7F - 'z') * kEachByte;
        const uint64_t others = (~from_a | past_z | bytes) & kTopBits;
        if (others == 0) continue;
        at += __builtin_ctzll(others) / 8;
        if ((*at & 0x80) == 0) return at;
        break;
    }
    return skip_class(CharClass::kLetter, at, end);
}

const char* scan_gpt2(const char* at, const char* end) {
    if (*at == '\'') {
        if (const char* stop = contraction_end(at + 1, end, false)) return stop;
    }
    const char* body = at + (*at == ' ' && at + 1 < end);
    const CharClass kind = classify(body, end).kind;
    if (kind == CharClass::kLetter) return skip_letters(body, end);
    const char* run_end = skip_class(kind, body, end);
    return kind == CharClass::kSpace ? space_end(at, run_end, end) : run_end;
}

// Llama 3's pattern and Qwen2's differ only in how many digits make a word.
template <int kMaxDigits>
const char* scan_llama(const char* at, const char* end) {
    if (*at == '\'') {
        if (const char* stop = contraction_end(at + 1, end, true)) return stop;
    }
    const ClassifiedChar first = classify(at, end);
    const char* next = at + first.bytes;
    if (first.kind == CharClass::kLetter) return skip_letters(next, end);
    if (first.kind == CharClass::kNumber) {
        for (int digits = 1; digits < kMaxDigits && next < end; digits++) {
            const ClassifiedChar digit = classify(next, end);
            if (digit.kind != CharClass::kNumber) break;
            next += digit.bytes;
        }
        return next;
    }
    const CharClass second = next < end ? classify(next, end).kind : CharClass::kSpace;
    if (second == CharClass::kLetter && !is_line_end(*at)) return skip_letters(next, end);
    if (first.kind == CharClass::kOther || (*at == ' ' && second == CharClass::kOther)) {
        return std::find_if_not(skip_class(CharClass::kOther, next, end), end, is_line_end);
    }
    const char* run_end = skip_class(CharClass::kSpace, next, end);
    for (const char* stop = run_end; stop > at; stop--) {
        if (is_line_end(stop[-1])) return stop;
    }
    return space_end(at, run_end, end);
}

template <bool kEachAlone>
const char* scan_digits(const char* at, const char* end) {
    const ClassifiedChar first = classify(at, end);
    if (first.kind == CharClass::kNumber) return kEachAlone ? at + first.bytes : skip_class(first.kind, at, end);
    while (at < end) {
        const ClassifiedChar next = classify(at, end);
        if (next.kind == CharClass::kNumber) break;
        at += next.bytes;
    }
    return at;
}

// What a regex has cut is one word, within the limit on a word's length.
const char* scan_whole(const char* at, const char* end) {
    const std::string_view rest(at, end - at);
    return rest.size() <= kLongestWord ? end : at + utf8_start(rest, kLongestWord);
}

Splitter::Scanner scanner_for(const std::string& pattern) {
    if (pattern == kGpt2Pattern) return scan_gpt2;
    if (pattern == kLlama3Pattern) return scan_llama<3>;
    if (pattern == kQwen2Pattern) return scan_llama<1>;
    if (pattern == kDigitPattern) return scan_digits<true>;
    if (pattern == kNumberPattern) return scan_digits<false>;
    return nullptr;
}

}  // namespace

bool has_scanner(const std::string& pattern) { return scanner_for(pattern) != nullptr; }

Splitter::Splitter(const std::vector<std::string>& patterns, const std::string& source,
                   const std::vector<std::string>& patterns_dropping_gaps) {
    if (patterns.size() > kMaxStages)
        fail("%s has more than the limit of %zu split patterns", source.c_str(), kMaxStages);
    for (const std::string& pattern : patterns) {
        const bool drops_gaps = std::count(patterns_dropping_gaps.begin(), patterns_dropping_gaps.end(), pattern) > 0;
        const Scanner scan = scanner_for(pattern);
        stages_.push_back({scan, scan ? nullptr : std::make_unique<const SplitRegex>(pattern, drops_gaps, source)});
        uses_regex_ |= scan == nullptr;
    }
    if (uses_regex_) {
        stages_.push_back({scan_whole, nullptr});
    } else if (patterns.empty() || patterns.back() == kDigitPattern || patterns.back() == kNumberPattern) {
        fail("%s: a pre_tokenizer that does not end by cutting the text into words is not implemented", source.c_str());
    }
}

}  // namespace llmc
