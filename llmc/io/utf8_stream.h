// Turns token bytes, which may end in the middle of a character, into whole UTF-8 characters.
#pragma once

#include <string>
#include <string_view>

namespace llmc {

// kEscape writes control characters other than newline and tab as \x1b and the like, so that a terminal cannot act
// on them.
enum class Controls { kKeep, kEscape };

// Bytes that are not UTF-8 become U+FFFD, as with Python's errors="replace".
class Utf8Stream {
  public:
    explicit Utf8Stream(Controls controls = Controls::kKeep) : controls_(controls) {}

    std::string push(std::string_view bytes);  // holds back an unfinished character
    std::string finish();                      // gives up on it

  private:
    Controls controls_;
    std::string pending_;
};

// The same for a whole string.
std::string to_valid_utf8(std::string_view bytes, Controls controls = Controls::kKeep);
// For messages: in quotes, on one line, escaped, and shortened if long.
std::string quote(std::string_view bytes);

}  // namespace llmc
