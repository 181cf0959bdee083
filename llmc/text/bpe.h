// Byte-pair encoding of one word: join the neighbours whose merge is earliest, leftmost first, until none is left.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "llmc/text/vocabulary.h"

namespace llmc {

class Bpe {
  public:
    // Knows the one-byte tokens, and has room for `most_merges` calls of `add`.
    Bpe(const std::vector<std::string>& tokens, size_t most_merges);

    // Later than all before it. A pair that comes twice takes its later place, as in Hugging Face tokenizers.
    void add(Merge pair, int joined);
    bool has_token_for(char byte) const { return byte_ids_[static_cast<unsigned char>(byte)] >= 0; }
    // Appends the word's ids. Bytes with no token are left out.
    void encode(std::string_view word, std::vector<int>& ids) const;
    // Merges the ids from `start` on, which are one word's.
    void merge(std::vector<int>& ids, size_t start) const;

  private:
    static constexpr int kNoMerge = INT32_MAX;
    struct Slot {
        int left = -1, right = -1, rank = kNoMerge;
    };

    size_t slot_of(int left, int right, uint64_t hash) const;
    int rank_of(int left, int right) const;
    // Both merge in place, and return the new count.
    int merge_short(int* ids, int count) const;
    int merge_long(int* ids, int count) const;

    std::array<int, 256> byte_ids_;
    std::vector<Slot> slots_;  // open addressing
    // Eight bits a slot, set by hash. Most pairs have no merge, and this smaller table says so from a nearer cache.
    std::vector<uint8_t> filter_;
    int hash_shift_ = 0;
    std::vector<int> joined_;  // by rank
};

// The merges of a vocabulary whose ids are in merge order, as in llm.c's file. A token that no merge can make gets
// none.
std::vector<Merge> derive_merges(const Vocabulary& vocabulary);

}  // namespace llmc
