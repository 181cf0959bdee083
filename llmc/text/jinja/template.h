// The part of Jinja that chat templates use, as transformers sets it up: sandboxed, with trim_blocks and lstrip_blocks.
// docs/chat.md lists that part. A template is downloaded code, so its time and memory are bounded.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/io/json.h"

namespace llmc::jinja {

// Bits that say where a byte came from. They follow it through every filter, method and macro.
constexpr char kFromInput = 1;  // a string that the caller does not trust, and not the template itself
constexpr char kGenerated = 2;  // within {% generation %}

// A string, with the marks of each byte.
struct Text {
    std::string bytes, marks;

    Text() = default;
    explicit Text(std::string_view text, char mark = 0) { append(text, mark); }

    size_t size() const { return bytes.size(); }
    void append(std::string_view text, char mark = 0);
    void append(const Text& other, size_t start = 0, size_t end = std::string::npos);
    Text slice(size_t start, size_t end = std::string::npos) const;
};

struct Limits {
    int64_t steps = 10'000'000;    // a step is an expression, an item visited, or 64 bytes of a string
    size_t text_bytes = 16 << 20;  // of the output and of any string; all values together may take 16 times that
};

struct Variable {
    std::string name;
    const Json& value;
    // Which of its strings do not get kFromInput, by the string or its key(). Null: none.
    bool (*trusts)(const Json& string) = nullptr;
};

struct Syntax;

// Immutable, cheap to copy, and safe to use from several threads.
class Template {
  public:
    // Errors, here and in `render`, start with `name` and the line.
    Template(std::string_view source, std::string name);

    // Of two variables with one name, the later counts.
    Text render(const std::vector<Variable>& variables, const Limits& limits = {}) const;

  private:
    std::string name_;
    std::shared_ptr<const Syntax> syntax_;
};

}  // namespace llmc::jinja
