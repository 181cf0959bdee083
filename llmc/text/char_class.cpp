#include "llmc/text/char_class.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "llmc/text/unicode_ranges.h"

namespace llmc {
namespace {

// Unicode's White_Space property.
constexpr CodeRange kSpaceRanges[] = {{0x9, 0xD},       {0x20, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},
                                      {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
                                      {0x205F, 0x205F}, {0x3000, 0x3000}};

std::vector<CharClass> make_table() {
    std::vector<CharClass> table;
    const auto mark = [&](const auto& ranges, CharClass kind) {
        for (const CodeRange& range : ranges) {
            table.resize(std::max<size_t>(table.size(), range.last + 1), CharClass::kOther);
            std::fill(table.begin() + range.first, table.begin() + range.last + 1, kind);
        }
    };
    mark(kLetterRanges, CharClass::kLetter);
    mark(kNumberRanges, CharClass::kNumber);
    mark(kSpaceRanges, CharClass::kSpace);
    return table;
}

}  // namespace

CharClass class_of(char32_t code) {
    static const std::vector<CharClass> table = make_table();
    return code < table.size() ? table[code] : CharClass::kOther;
}

ClassifiedChar classify_beyond_ascii(const char* at, const char* end) {
    const Utf8Char next = decode_utf8(at, end);
    return {class_of(next.code), next.bytes};
}

}  // namespace llmc
