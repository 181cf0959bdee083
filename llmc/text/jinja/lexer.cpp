// Cuts a template into tokens, and applies Jinja's rules for the white space around tags.
#include <algorithm>
#include <cctype>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/syntax.h"

namespace llmc::jinja {
namespace {

// Each line ends in LF but the last, whose line end is dropped.
std::string with_plain_lines(std::string_view source) {
    std::string text;
    for (size_t at = 0; at < source.size(); at++) {
        if (source.compare(at, 2, "\r\n") != 0) text += source[at] == '\r' ? '\n' : source[at];
    }
    if (ends_with(text, "\n")) text.pop_back();
    return text;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

class Lexer {
  public:
    explicit Lexer(std::string_view source) : source_(with_plain_lines(source)) {}

    std::vector<Token> run() {
        while (at_ < source_.size()) {
            size_t tag = source_.find('{', at_);
            while (tag != std::string::npos && !is_one_of(rest(tag).substr(0, 2), {"{{", "{%", "{#"})) {
                tag = source_.find('{', tag + 1);
            }
            read_text(std::min(tag, source_.size()));
            if (tag != std::string::npos) read_tag();
        }
        add(TokenKind::End, "");
        return std::move(tokens_);
    }

  private:
    std::string_view rest(size_t from) const {
        return std::string_view(source_).substr(std::min(from, source_.size()));
    }
    char peek(size_t ahead = 0) const { return at_ + ahead < source_.size() ? source_[at_ + ahead] : '\0'; }
    void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
    [[noreturn]] void refuse(const std::string& why) const { fail("line %d: %s", line_, why.c_str()); }

    void move_to(size_t offset) {
        line_ += static_cast<int>(std::count(source_.begin() + at_, source_.begin() + offset, '\n'));
        at_ = offset;
    }

    // A minus in the tag that follows takes all white space before it. Otherwise a statement or a comment takes its
    // indentation, unless it has a plus.
    void read_text(size_t end) {
        std::string_view text = rest(at_).substr(0, end - at_);
        const std::string_view tag = rest(end).substr(0, 3);
        if (tag.size() == 3 && tag[2] == '-') {
            text = text.substr(0, trimmed_size(text));
        } else if (!tag.empty() && tag[1] != '{' && !ends_with(tag, "+")) {
            const size_t line_start = text.rfind('\n') + 1;
            const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
            if (starts_line && skip_spaces(text, line_start) == text.size()) text = text.substr(0, line_start);
        }
        if (!text.empty()) add(TokenKind::Text, text);
        move_to(end);
    }

    void read_tag() {
        const char opener = peek(1);
        at_ += peek(2) == '-' || peek(2) == '+' ? 3 : 2;
        if (opener == '#') {
            const size_t end = source_.find("#}", at_);
            if (end == std::string::npos) refuse("a comment is not closed");
            move_to(end - (end > at_ && (source_[end - 1] == '-' || source_[end - 1] == '+')));
            close_tag("#}");
            return;
        }
        add(opener == '{' ? TokenKind::Print : TokenKind::Statement, "");
        // Within braces, }} closes those.
        for (braces_ = 0;; read_token()) {
            move_to(skip_spaces(source_, at_));
            if (at_ == source_.size()) refuse("a tag is not closed");
            if (braces_ <= 0 && close_tag(opener == '{' ? "}}" : "%}")) return;
        }
    }

    // The same after a tag: a minus takes all white space, and a statement or a comment takes one line end.
    bool close_tag(std::string_view closer) {
        const char sign = peek() == '-' || (peek() == '+' && closer != "}}") ? peek() : '\0';
        if (!starts_with(rest(at_ + (sign != 0)), closer)) return false;
        if (closer != "#}") add(TokenKind::TagEnd, closer);
        at_ += sign ? 3 : 2;
        if (sign == '-') move_to(skip_spaces(source_, at_));
        if (!sign && closer != "}}" && peek() == '\n') move_to(at_ + 1);
        return true;
    }

    void read_token() {
        const size_t start = at_;
        if (peek() == '"' || peek() == '\'') return read_string();
        if (is_digit(peek())) return read_number();
        while (at_ < source_.size() &&
               (peek() == '_' || is_digit(peek()) || class_of(code_at(source_, at_)) == CharClass::kLetter)) {
            at_ = after(source_, at_);
        }
        if (at_ > start) return add(TokenKind::Name, rest(start).substr(0, at_ - start));
        const bool is_pair = is_one_of(rest(at_).substr(0, 2), {"//", "**", "==", "!=", "<=", ">="});
        if (!is_pair && std::string_view("+-*/%~[](){}<>=.:|,").find(peek()) == std::string::npos) {
            refuse("unexpected " + quote(rest(at_).substr(0, after(source_, at_) - at_)));
        }
        braces_ += (peek() == '{') - (peek() == '}');
        at_ += is_pair ? 2 : 1;
        add(TokenKind::Operator, rest(start).substr(0, at_ - start));
    }

    void read_number() {
        const bool is_index = source_[at_ - 1] == '.';  // as in pairs.0.1
        std::string text;
        const auto take_digits = [&](size_t before_them) {
            if (!is_digit(peek(before_them))) return;
            for (size_t i = 0; i < before_them; i++) text += source_[at_++];
            for (; is_digit(peek()) || (peek() == '_' && is_digit(peek(1))); at_++) text.append(peek() != '_', peek());
        };
        take_digits(0);
        const size_t whole_digits = text.size();
        if (!is_index && peek() == '.') take_digits(1);
        if (!is_index && (peek() == 'e' || peek() == 'E')) take_digits(peek(1) == '+' || peek(1) == '-' ? 2 : 1);
        add(text.size() == whole_digits ? TokenKind::Integer : TokenKind::Float, text);
    }

    void read_string() {
        const char mark = source_[at_++];
        std::string text;
        while (peek() != mark) {
            if (at_ + 1 >= source_.size()) refuse("a string is not closed");
            const char next = peek();
            move_to(at_ + 1);
            text += next == '\\' ? read_escape() : std::string(1, next);
        }
        at_++;
        add(TokenKind::String, text);
    }

    // Python's. One that it does not know keeps its backslash.
    std::string read_escape() {
        constexpr std::string_view kLetters = "abfnrtv\\'\"\n", kMeanings = "\a\b\f\n\r\t\v\\'\"";
        if (const size_t known = kLetters.find(peek()); known != std::string::npos) {
            move_to(at_ + 1);
            return std::string(kMeanings.substr(known, 1));
        }
        if (peek() == 'N') refuse("the escape \\N is not implemented");
        char32_t code = 0;
        if (const int digits = peek() == 'x' ? 2 : peek() == 'u' ? 4 : peek() == 'U' ? 8 : 0) {
            for (int i = 1; i <= digits; i++) {
                if (!std::isxdigit(static_cast<unsigned char>(peek(i)))) refuse("an escape lacks some of its digits");
                code = 16 * code + (is_digit(peek(i)) ? peek(i) - '0' : (peek(i) | 0x20) - 'a' + 10);
            }
            at_ += 1 + digits;
        } else {
            const size_t start = at_;
            while (at_ < start + 3 && peek() >= '0' && peek() <= '7') code = 8 * code + (source_[at_++] - '0');
            if (at_ == start) return "\\";
        }
        if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) refuse("an escape is not a character");
        return encode_utf8(code);
    }

    const std::string source_;
    size_t at_ = 0;
    int line_ = 1, braces_ = 0;
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) { return Lexer(source).run(); }

}  // namespace llmc::jinja
