// A Split pattern that none of our scanners knows, matched by PCRE2.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace llmc {

// False in a build without PCRE2, where a SplitRegex is an Error.
bool can_match_regex();

// Safe to use from several threads.
class SplitRegex {
  public:
    // The pattern is in the syntax of Oniguruma, which tokenizers uses. One that might mean something else to PCRE2 is
    // an Error, which names `source`.
    SplitRegex(const std::string& pattern, bool drops_gaps, const std::string& source);
    ~SplitRegex();

    // The matches, and the gaps between them, in order. A byte that is not UTF-8 is a piece of its own.
    using Visit = std::function<void(std::string_view piece)>;
    void for_each_piece(std::string_view text, const Visit& visit) const;

  private:
    class Matcher;
    std::unique_ptr<const Matcher> matcher_;
};

}  // namespace llmc
