// Who holds which page of a paged KV cache, and the prefix cache. It keeps the books alone: the Decoder has the memory.
//
// A full page's keys and values follow from its tokens and from all those before them. So it is listed under its tokens
// and its parent, the page before it, and any sequence that starts alike may hold it too. A listed page that nobody
// holds stays until its memory is needed, and the least recently used goes first.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "llmc/ops/types.h"

namespace llmc {

// The pages of one sequence, in order. Only a PagePool changes them.
struct HeldPages {
    std::vector<int> pages;
    int listed = 0;  // how many of them, from the first, have been found in the prefix cache or offered to it
    // Names the prefix that those hold. Before the first it is 0 or 1, and these two never share a page.
    int64_t prefix = 0;
};

class PagePool {
  public:
    explicit PagePool(int pages);

    int size() const { return static_cast<int>(pages_.size()); }
    int cached() const { return static_cast<int>(unheld_.size()); }  // listed, and held by nobody
    int in_use() const { return size() - cached() - static_cast<int>(free_.size()); }

    // Adds pages until there are enough for so many positions. False, with nothing added, if too few are left.
    bool grow(HeldPages& held, int positions);
    // Takes the listed pages that go on from held.prefix within the first `count` tokens, in place of any of its own.
    // Returns the positions that its listed pages now cover.
    int match(HeldPages& held, const std::vector<int>& tokens, int count);
    // Lists the full pages within the first `count` tokens. They must not be written again.
    void publish(HeldPages& held, const std::vector<int>& tokens, int count);
    void release(HeldPages& held);
    // Empties the prefix cache. Whoever holds a page keeps it.
    void forget();

  private:
    using Key = std::pair<int64_t, std::array<int, kPagePositions>>;  // the parent's prefix, and the page's tokens
    using Index = std::map<Key, int>;
    struct Page {
        int holders = 0;
        // A prefix's number is never used again, so a page cannot be reached through whatever replaces its parent.
        int64_t prefix = 0;
        std::optional<Index::iterator> listing;
        std::list<int>::iterator in_unheld;
    };

    static Key next_key(const HeldPages& held, const std::vector<int>& tokens);
    void drop(int page);
    void evict_oldest();

    std::vector<Page> pages_;
    std::vector<int> free_;  // the last is taken first, so that a CPU touches no more memory than it needs
    std::list<int> unheld_;  // the least recently used first
    Index index_;
    int64_t next_prefix_ = 2;
};

}  // namespace llmc
