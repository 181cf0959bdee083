#include "llmc/text/split_regex.h"

#ifdef LLMC_HAS_PCRE2
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#endif

#include <algorithm>
#include <atomic>
#include <cctype>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

[[noreturn]] void refuse(const std::string& source, const std::string& pattern, const std::string& reason) {
    fail("%s: the Split pattern %s %s", source.c_str(), quote(pattern).c_str(), reason.c_str());
}

}  // namespace

#ifdef LLMC_HAS_PCRE2

namespace {

// Rewrites a pattern for PCRE2. The two syntaxes look alike but differ in many places, as in what \w and [a[b]] match,
// so only what is known to agree gets through.
class Translation {
  public:
    Translation(const std::string& pattern, const std::string& source)
        : pattern_(pattern), source_(source), rest_(pattern) {
        while (!rest_.empty()) {
            if (rest_[0] == '\\') {
                escape();
            } else if (rest_[0] == '[') {
                character_class();
            } else if (rest_[0] == '(') {
                group();
            } else if (rest_[0] == '{') {
                interval();
            } else {
                copy(1);
            }
        }
    }

    std::string result;

  private:
    void copy(size_t bytes) { write(bytes, std::string(rest_.substr(0, bytes))); }
    void write(size_t bytes, const std::string& instead) {
        result += instead;
        rest_.remove_prefix(std::min(bytes, rest_.size()));
    }
    [[noreturn]] void differs(size_t bytes) const {
        refuse(source_, pattern_,
               "has " + quote(rest_.substr(0, bytes)) + ", which PCRE2 may read otherwise than tokenizers does");
    }
    bool is_one_of(size_t at, std::string_view characters) const {
        return at < rest_.size() && characters.find(rest_[at]) != std::string::npos;
    }
    size_t through_brace() const { return std::min(rest_.find('}'), rest_.size() - 1) + 1; }

    void escape() {
        if (is_one_of(1, "sS")) {  // PCRE2's \s also takes U+180E
            return write(2, rest_[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
        }
        if (is_one_of(1, "pP") && is_one_of(2, "{")) {
            // Any name but a general category's must be a script. PCRE2 would add the characters that scripts share.
            if (through_brace() <= 6 && is_one_of(3, "CLMNPSZ")) return copy(through_brace());
            return write(3, std::string(rest_.substr(0, 3)) + "sc:");
        }
        if (is_one_of(1, "u") && rest_.size() >= 6) return write(6, "\\x{" + std::string(rest_.substr(2, 4)) + "}");
        if (is_one_of(1, "x") && is_one_of(2, "{")) return copy(through_brace());
        const bool is_ascii_code = is_one_of(1, "x") && is_one_of(2, "01234567");
        const bool is_letter = rest_.size() > 1 && std::isalnum(static_cast<unsigned char>(rest_[1])) != 0;
        if (is_letter && !is_ascii_code && !is_one_of(1, "dDfnrtAz")) differs(2);
        copy(2);
    }

    void character_class() {
        copy(starts_with(rest_, "[^") ? 2 : 1);
        if (is_one_of(0, "]")) copy(1);
        while (!rest_.empty() && rest_[0] != ']') {
            if (rest_[0] == '[' || starts_with(rest_, "&&")) differs(2);
            if (rest_[0] == '\\') {
                escape();
            } else {
                copy(1);
            }
        }
    }

    void group() {
        for (const std::string_view opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
            if (starts_with(rest_, opening)) return copy(opening.size());
        }
        if (is_one_of(1, "?*")) differs(4);
        copy(1);
    }

    // To Oniguruma, {,n} is {0,n}, and a + or ? after the braces may be a second repeat.
    void interval() {
        if (is_one_of(1, ",") || is_one_of(through_brace(), "+?")) differs(through_brace() + 1);
        copy(1);
    }

    const std::string &pattern_, &source_;
    std::string_view rest_;
};

std::string error_text(int code) {
    PCRE2_UCHAR text[256] = {};
    pcre2_get_error_message(code, text, sizeof text);
    return reinterpret_cast<const char*>(text);
}

}  // namespace

class SplitRegex::Matcher {
  public:
    Matcher(const std::string& pattern, bool drops_gaps, const std::string& source)
        : pattern_(pattern),
          source_(source),
          drops_gaps_(drops_gaps),
          code_(compile(Translation(pattern, source).result)),
          unassigned_(compile("\\p{Cn}")) {
        uint32_t may_be_empty = 0;
        pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &may_be_empty);
        if (may_be_empty != 0) refuse(source, pattern, "can match no text at all, which is not implemented");
    }

    // `text` is valid UTF-8.
    void split(std::string_view text, const Visit& visit) const {
        const MatchData data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
        if (!data) throw std::bad_alloc();
        note_unassigned(text, data);
        for (size_t at = 0; at < text.size();) {
            const std::string_view match = find(code_, text, at, data).value_or(text.substr(text.size()));
            const size_t start = match.data() - text.data();
            if (start > at && !drops_gaps_) visit(text.substr(at, start - at));
            if (!match.empty()) visit(match);
            at = start + match.size();
        }
    }

  private:
    using Code = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;
    using MatchData = std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)>;

    // To Oniguruma, ^ and $ are always the ends of a line.
    Code compile(const std::string& pattern) const {
        int error = 0;
        PCRE2_SIZE offset = 0;
        Code code(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
                  pcre2_code_free);
        if (!code) refuse(source_, pattern_, "does not compile in PCRE2: " + error_text(error));
        pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // where that fails, the interpreter matches
        return code;
    }

    std::optional<std::string_view> find(const Code& code, std::string_view text, size_t from,
                                         const MatchData& data) const {
        const int status = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                       PCRE2_NO_UTF_CHECK, data.get(), nullptr);
        if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
        if (status < 0) refuse(source_, pattern_, "fails at " + quote(text.substr(from)) + ": " + error_text(status));
        const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(data.get());
        return text.substr(ends[0], ends[1] - ends[0]);
    }

    // A distribution's PCRE2 is often some versions of Unicode behind tokenizers, and takes a new letter for a sign.
    void note_unassigned(std::string_view text, const MatchData& data) const {
        if (noted_) return;
        const std::optional<std::string_view> found = find(unassigned_, text, 0, data);
        if (!found || noted_.exchange(true)) return;
        char version[32] = {};
        pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, version);
        notice("the text has U+%04X, which PCRE2's Unicode %s lacks; tokenizers may split otherwise at such characters",
               static_cast<unsigned>(decode_utf8(found->data(), found->data() + found->size()).code), version);
    }

    const std::string pattern_, source_;
    const bool drops_gaps_;
    const Code code_, unassigned_;
    mutable std::atomic<bool> noted_{false};
};

bool can_match_regex() { return true; }

#else

class SplitRegex::Matcher {
  public:
    Matcher(const std::string& pattern, bool, const std::string& source) {
        refuse(source, pattern, "needs PCRE2: install libpcre2-dev and build again");
    }
    void split(std::string_view, const Visit&) const {}
};

bool can_match_regex() { return false; }

#endif

SplitRegex::SplitRegex(const std::string& pattern, bool drops_gaps, const std::string& source)
    : matcher_(std::make_unique<const Matcher>(pattern, drops_gaps, source)) {}

SplitRegex::~SplitRegex() = default;

void SplitRegex::for_each_piece(std::string_view text, const Visit& visit) const {
    while (!text.empty()) {
        const size_t valid = valid_utf8_length(text);
        if (valid > 0) {
            matcher_->split(text.substr(0, valid), visit);
        } else {
            visit(text.substr(0, 1));
        }
        text.remove_prefix(std::max<size_t>(valid, 1));
    }
}

}  // namespace llmc
