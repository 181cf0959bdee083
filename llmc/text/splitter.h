// Cuts text into the words that BPE works on. The common patterns have scanners of our own, which are linear in the
// text, and any other goes to PCRE2.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/text/split_regex.h"

namespace llmc {

bool has_scanner(const std::string& pattern);

class Splitter {
  public:
    // As Vocabulary has the two lists. An Error, which names `source`, if a pattern cannot be matched.
    Splitter(const std::vector<std::string>& patterns, const std::string& source,
             const std::vector<std::string>& patterns_dropping_gaps = {});

    // The words are never empty, and joined together are the text, less any gaps that a pattern drops.
    template <class Visit>
    void for_each_word(std::string_view text, Visit&& visit) const {
        split(0, text.data(), text.data() + text.size(), visit);
    }
    bool uses_regex() const { return uses_regex_; }

    // Gives the end of the piece that starts at `at`, which is before `end`.
    using Scanner = const char* (*)(const char* at, const char* end);

  private:
    // One of the two. The last stage is always a scanner, so that `visit` has one call, which the compiler inlines.
    struct Stage {
        Scanner scan;
        std::unique_ptr<const SplitRegex> regex;
    };

    template <class Visit>
    void split(size_t stage, const char* at, const char* end, Visit& visit) const {
        const Scanner scan = stages_[stage].scan;
        if (scan == nullptr) {
            const auto split_further = [this, stage, &visit](std::string_view piece) {
                split(stage + 1, piece.data(), piece.data() + piece.size(), visit);
            };
            return stages_[stage].regex->for_each_piece(std::string_view(at, end - at), split_further);
        }
        const bool last = stage + 1 == stages_.size();
        for (const char* next; at < end; at = next) {
            next = scan(at, end);
            if (last) {
                visit(std::string_view(at, next - at));
            } else {
                split(stage + 1, at, next, visit);
            }
        }
    }

    std::vector<Stage> stages_;
    bool uses_regex_ = false;
};

}  // namespace llmc
