#include "llmc/text/word_counts.h"

#include <algorithm>
#include <functional>
#include <map>

#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr size_t kLongestCountedWord = 255;

}  // namespace

uint32_t& WordCounts::slot_for(std::string_view word) {
    for (size_t at = std::hash<std::string_view>()(word);; at++) {
        uint32_t& slot = slots_[at & (slots_.size() - 1)];
        if (slot == 0 || word_of(entries_[slot - 1]) == word) return slot;
    }
}

void WordCounts::rebuild_slots(size_t size) {
    slots_.assign(size, 0);
    for (size_t index = 0; index < entries_.size(); index++) slot_for(word_of(entries_[index])) = index + 1;
}

void WordCounts::add(std::string_view word, int64_t count) {
    while (word.size() > kLongestCountedWord) {
        const size_t cut = utf8_start(word, kLongestCountedWord);
        add(word.substr(0, cut), count);
        word.remove_prefix(cut);
    }
    uint32_t& slot = slot_for(word);
    if (slot != 0) {
        entries_[slot - 1].count += count;
        return;
    }
    entries_.push_back({static_cast<uint32_t>(letters_.size()), static_cast<uint32_t>(word.size()), count});
    letters_ += word;
    slot = entries_.size();
    if (2 * entries_.size() > slots_.size()) rebuild_slots(2 * slots_.size());
    if (letters_.size() > most_bytes_) forget_rarest();
}

void WordCounts::add(const WordCounts& other) {
    other.for_each([&](std::string_view word, int64_t count) { add(word, count); });
}

void WordCounts::forget_rarest() {
    std::map<int64_t, size_t, std::greater<>> bytes_by_count;
    for (const Entry& entry : entries_) bytes_by_count[entry.count] += entry.length;
    // All words above `least` are kept, and those at it until `room` is used up.
    size_t room = most_bytes_ / 2;
    auto least = bytes_by_count.begin();
    for (; least->second <= room; ++least) room -= least->second;

    std::string letters;
    std::vector<Entry> entries;
    for (const Entry& entry : entries_) {
        if (entry.count < least->first || (entry.count == least->first && entry.length > room)) continue;
        if (entry.count == least->first) room -= entry.length;
        entries.push_back({static_cast<uint32_t>(letters.size()), entry.length, entry.count});
        letters += word_of(entry);
    }
    letters_ = std::move(letters);
    entries_ = std::move(entries);
    rebuild_slots(slots_.size());
}

}  // namespace llmc
