#include "llmc/text/nfc.h"

#ifdef LLMC_HAS_UTF8PROC
#include <utf8proc.h>
#endif

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

// Nothing below U+0300 changes, unless a mark follows it.
bool may_change(char byte) { return static_cast<unsigned char>(byte) >= 0xCC; }

#ifdef LLMC_HAS_UTF8PROC
constexpr bool kHasUtf8proc = true;

void append_composed(std::string_view text, std::string& out) {
    utf8proc_uint8_t* bytes = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), text.size(), &bytes,
                                     static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
    const std::unique_ptr<void, void (*)(void*)> owner(bytes, std::free);
    if (length < 0) fail("cannot normalise text: %s", utf8proc_errmsg(length));
    out.append(reinterpret_cast<const char*>(bytes), length);
}

bool is_mark(char32_t code) { return utf8proc_get_property(static_cast<utf8proc_int32_t>(code))->combining_class != 0; }
#else
constexpr bool kHasUtf8proc = false;

void append_composed(std::string_view, std::string&) {
    fail("this tokenizer normalises text to NFC, which needs utf8proc: install libutf8proc-dev and build again");
}

bool is_mark(char32_t) { return false; }
#endif

// The end of the characters from `at` that may change. Sorting marks takes quadratic time, so a pile of them far
// beyond any script's needs is normalised in parts.
const char* changing_run_end(const char* at, const char* end) {
    constexpr int kMaxMarks = 256;
    for (int marks = 0; at < end && may_change(*at) && marks < kMaxMarks;) {
        const Utf8Char next = decode_utf8(at, end);
        if (!next.valid()) break;
        marks = is_mark(next.code) ? marks + 1 : 0;
        at += next.bytes;
    }
    return at;
}

}  // namespace

bool can_normalise() { return kHasUtf8proc; }

std::string_view to_nfc(std::string_view text, std::string& storage) {
    const char *done = text.data(), *end = done + text.size();
    const char* run = std::find_if(done, end, may_change);
    if (run == end) return text;
    storage.clear();
    while (run < end) {
        const char* run_end = changing_run_end(run, end);
        if (run_end == run) {
            run = std::find_if(run + 1, end, may_change);
            continue;
        }
        // The character before the run may be the base of its first mark.
        const std::string_view before(done, run - done);
        const char* base = before.empty() ? run : done + utf8_start(before, before.size() - 1);
        if (valid_utf8_length({base, static_cast<size_t>(run - base)}) != static_cast<size_t>(run - base)) base = run;
        storage.append(done, base);
        append_composed({base, static_cast<size_t>(run_end - base)}, storage);
        done = run_end;
        run = std::find_if(done, end, may_change);
    }
    return storage.append(done, end);
}

}  // namespace llmc
