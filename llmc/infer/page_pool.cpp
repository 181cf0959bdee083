#include "llmc/infer/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace llmc {

PagePool::PagePool(int pages) : pages_(pages), free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

PagePool::Key PagePool::next_key(const HeldPages& held, const std::vector<int>& tokens) {
    Key key{held.prefix, {}};
    std::copy_n(tokens.begin() + int64_t{held.listed} * kPagePositions, kPagePositions, key.second.begin());
    return key;
}

void PagePool::drop(int page) {
    Page& state = pages_[page];
    if (--state.holders > 0) return;
    if (state.listing) {
        state.in_unheld = unheld_.insert(unheld_.end(), page);
    } else {
        free_.push_back(page);
    }
}

void PagePool::evict_oldest() {
    std::optional<Index::iterator>& listing = pages_[unheld_.front()].listing;
    if (listing) index_.erase(*listing);
    listing.reset();
    free_.push_back(unheld_.front());
    unheld_.pop_front();
}

bool PagePool::grow(HeldPages& held, int positions) {
    int64_t missing = ceil_div(positions, kPagePositions) - static_cast<int64_t>(held.pages.size());
    if (missing > size() - in_use()) return false;
    for (; missing > 0; missing--) {
        if (free_.empty()) evict_oldest();
        held.pages.push_back(free_.back());
        pages_[free_.back()].holders = 1;
        free_.pop_back();
    }
    return true;
}

int PagePool::match(HeldPages& held, const std::vector<int>& tokens, int count) {
    for (; held.listed < count / kPagePositions; held.listed++) {
        const auto found = index_.find(next_key(held, tokens));
        if (found == index_.end()) break;
        const int page = found->second;
        if (held.listed == static_cast<int>(held.pages.size())) {
            held.pages.push_back(page);
        } else {
            drop(std::exchange(held.pages[held.listed], page));
        }
        if (pages_[page].holders++ == 0) unheld_.erase(pages_[page].in_unheld);
        held.prefix = pages_[page].prefix;
    }
    return held.listed * kPagePositions;
}

// If another page has the same tokens already, this one stays its holder's own, and its children go under the other.
void PagePool::publish(HeldPages& held, const std::vector<int>& tokens, int count) {
    for (; held.listed < count / kPagePositions; held.listed++) {
        const auto [listing, is_new] = index_.emplace(next_key(held, tokens), held.pages[held.listed]);
        Page& page = pages_[listing->second];
        if (is_new) page.listing = listing, page.prefix = next_prefix_++;
        held.prefix = page.prefix;
    }
}

// From the end, so that a page is evicted before its parent, without which it could not be found.
void PagePool::release(HeldPages& held) {
    for (; !held.pages.empty(); held.pages.pop_back()) drop(held.pages.back());
    held = {};
}

void PagePool::forget() {
    while (!unheld_.empty()) evict_oldest();
    for (Page& page : pages_) page.listing.reset();
    index_.clear();
}

}  // namespace llmc
