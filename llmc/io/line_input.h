// What a person types, one entry at a time.
#pragma once

#include <optional>
#include <string>

namespace llmc {

// A terminal gets a prompt, and libedit's editing and history. That library is loaded only here, so the programs start
// without it.
class LineInput {
  public:
    LineInput();

    bool is_terminal() const { return is_terminal_; }
    // A line of stdin, without its end. One that ends in a backslash goes on in the next. Nothing at the end of input.
    std::optional<std::string> read();

  private:
    std::optional<std::string> read_line(const char* prompt) const;

    const bool is_terminal_;
    char* (*readline_)(const char*) = nullptr;
    int (*add_history_)(const char*) = nullptr;
};

}  // namespace llmc
