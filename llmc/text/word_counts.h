// How often each word occurs, in bounded memory.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace llmc {

class WordCounts {
  public:
    // Past `most_bytes` of different words, the rarest are forgotten until half of that is free.
    explicit WordCounts(size_t most_bytes = size_t{32} << 20) : most_bytes_(most_bytes), slots_(1024) {}

    // A long word counts as several, so that every token learnt fits llm.c's file.
    void add(std::string_view word, int64_t count = 1);
    void add(const WordCounts& other);

    // In the order that they were first met.
    template <class Visit>
    void for_each(Visit visit) const {
        for (const Entry& entry : entries_) visit(word_of(entry), entry.count);
    }

  private:
    struct Entry {
        uint32_t start, length;  // in `letters_`
        int64_t count;
    };

    std::string_view word_of(const Entry& entry) const { return {letters_.data() + entry.start, entry.length}; }
    uint32_t& slot_for(std::string_view word);
    void rebuild_slots(size_t size);
    void forget_rarest();

    size_t most_bytes_;
    std::string letters_;
    std::vector<Entry> entries_;
    std::vector<uint32_t> slots_;  // open addressing: 1 + an index of `entries_`, or 0
};

}  // namespace llmc
