// Finds a token's id by its bytes or spelling. Flat, because std::unordered_map took half of a tokenizer's load time.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace llmc {

// Keeps views of the keys.
class TokenIndex {
  public:
    explicit TokenIndex(size_t most_keys = 0) {
        size_t size = 1;
        while (size <= 2 * most_keys) size *= 2;
        slots_.resize(size);
        entries_.reserve(most_keys);
    }

    // Gives the id that the key already has, or -1 having added it.
    int add(std::string_view key, int id) {
        const uint64_t hash = std::hash<std::string_view>()(key);
        Slot& slot = slots_[slot_of(key, hash)];
        if (slot.entry >= 0) return entries_[slot.entry].id;
        slot = {static_cast<uint32_t>(hash >> 32), static_cast<int>(entries_.size())};
        entries_.push_back({key, id});
        return -1;
    }

    // -1 if it has none.
    int find(std::string_view key) const {
        const Slot& slot = slots_[slot_of(key, std::hash<std::string_view>()(key))];
        return slot.entry < 0 ? -1 : entries_[slot.entry].id;
    }

  private:
    struct Slot {
        uint32_t hash_top = 0;
        int entry = -1;
    };
    struct Entry {
        std::string_view key;
        int id;
    };

    size_t slot_of(std::string_view key, uint64_t hash) const {
        for (size_t at = hash & (slots_.size() - 1);; at = (at + 1) & (slots_.size() - 1)) {
            const Slot& slot = slots_[at];
            if (slot.entry < 0 || (slot.hash_top == hash >> 32 && entries_[slot.entry].key == key)) return at;
        }
    }

    std::vector<Slot> slots_;
    std::vector<Entry> entries_;
};

}  // namespace llmc
