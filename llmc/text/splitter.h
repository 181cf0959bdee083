// Cuts text into the words that BPE works on. Each pattern of vocabulary.h is a scanner, linear in the text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace llmc {

class Splitter {
  public:
    // An Error, which names `source`, if a pattern is not one of ours.
    Splitter(const std::vector<std::string>& patterns, const std::string& source);

    // The words are never empty, and joined together are the text.
    template <class Visit>
    void for_each_word(std::string_view text, Visit&& visit) const {
        split(0, text.data(), text.data() + text.size(), visit);
    }

    // Gives the end of the piece that starts at `at`, which is before `end`.
    using Scanner = const char* (*)(const char* at, const char* end);

  private:
    template <class Visit>
    void split(size_t stage, const char* at, const char* end, Visit& visit) const {
        const Scanner scan = stages_[stage];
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

    std::vector<Scanner> stages_;
};

}  // namespace llmc
