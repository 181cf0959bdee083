#include "llmc/text/bpe.h"

#include <algorithm>
#include <map>

namespace llmc {
namespace {

// Up to this many bytes, all pairs are searched after each merge: quadratic, but with nothing to allocate.
constexpr int kShortWord = 128;

uint64_t hash_of(int left, int right) {
    return (static_cast<uint64_t>(left) * kMaxTokens + right) * 0x9E3779B97F4A7C15;
}
int filter_bit(uint64_t hash) { return 1 << (hash >> 32 & 7); }

}  // namespace

Bpe::Bpe(const std::vector<std::string>& tokens, size_t most_merges) {
    byte_ids_.fill(-1);
    for (int id = static_cast<int>(tokens.size()) - 1; id >= 0; id--) {
        if (tokens[id].size() == 1) byte_ids_[static_cast<unsigned char>(tokens[id][0])] = id;
    }
    int bits = 1;
    while ((size_t{1} << bits) <= 2 * most_merges) bits++;
    slots_.resize(size_t{1} << bits);
    filter_.resize(slots_.size());
    hash_shift_ = 64 - bits;
}

inline size_t Bpe::slot_of(int left, int right, uint64_t hash) const {
    size_t at = hash >> hash_shift_;
    while (slots_[at].left >= 0 && (slots_[at].left != left || slots_[at].right != right)) {
        at = (at + 1) & (slots_.size() - 1);
    }
    return at;
}

inline int Bpe::rank_of(int left, int right) const {
    const uint64_t hash = hash_of(left, right);
    return filter_[hash >> hash_shift_] & filter_bit(hash) ? slots_[slot_of(left, right, hash)].rank : kNoMerge;
}

void Bpe::add(Merge pair, int joined) {
    const uint64_t hash = hash_of(pair.left, pair.right);
    slots_[slot_of(pair.left, pair.right, hash)] = {pair.left, pair.right, static_cast<int>(joined_.size())};
    filter_[hash >> hash_shift_] |= filter_bit(hash);
    joined_.push_back(joined);
}

int Bpe::merge_short(int* ids, int count) const {
    int ranks[kShortWord];  // ranks[i] is for ids[i] and ids[i + 1]
    for (int i = 0; i + 1 < count; i++) ranks[i] = rank_of(ids[i], ids[i + 1]);
    while (count > 1) {
        uint64_t best = UINT64_MAX;  // rank above position, so that one comparison orders both
        for (int i = 0; i + 1 < count; i++) best = std::min(best, static_cast<uint64_t>(ranks[i]) << 32 | i);
        const int rank = static_cast<int>(best >> 32), at = static_cast<int>(best & UINT32_MAX);
        if (rank == kNoMerge) break;
        ids[at] = joined_[rank];
        count--;
        for (int i = at + 1; i < count; i++) {
            ids[i] = ids[i + 1];
            if (i + 1 < count) ranks[i] = ranks[i + 1];
        }
        if (at > 0) ranks[at - 1] = rank_of(ids[at - 1], ids[at]);
        if (at + 1 < count) ranks[at] = rank_of(ids[at], ids[at + 1]);
    }
    return count;
}

// Keeps a list of positions for each rank. A merge makes only pairs that contain its result, so it never adds to a
// list that has been begun, and each list is sorted once.
int Bpe::merge_long(int* ids, int count) const {
    struct Positions {
        std::vector<int> list;
        size_t taken = 0;
    };
    struct Link {
        int previous, next, rank;
    };
    std::map<int, Positions> waiting;
    std::vector<Link> links(count);
    const auto look_at_pair = [&](int at) {
        Link& link = links[at];
        link.rank = link.next < count ? rank_of(ids[at], ids[link.next]) : kNoMerge;
        if (link.rank != kNoMerge) waiting[link.rank].list.push_back(at);
    };
    for (int i = 0; i < count; i++) {
        links[i] = {i - 1, i + 1, kNoMerge};
        look_at_pair(i);
    }
    while (!waiting.empty()) {
        const int rank = waiting.begin()->first;
        auto& [list, taken] = waiting.begin()->second;
        if (taken == 0 && !std::is_sorted(list.begin(), list.end())) std::sort(list.begin(), list.end());
        const int at = list[taken++];
        if (taken == list.size()) waiting.erase(waiting.begin());
        Link& link = links[at];
        if (link.rank != rank) continue;  // a neighbour has merged since
        ids[at] = joined_[rank];
        links[link.next].rank = kNoMerge;
        link.next = links[link.next].next;
        if (link.next < count) links[link.next].previous = at;
        if (link.previous >= 0) look_at_pair(link.previous);
        look_at_pair(at);
    }
    int kept = 0;
    for (int at = 0; at < count; at = links[at].next) ids[kept++] = ids[at];
    return kept;
}

void Bpe::encode(std::string_view word, std::vector<int>& ids) const {
    const size_t start = ids.size();
    for (const unsigned char byte : word) {
        if (byte_ids_[byte] >= 0) ids.push_back(byte_ids_[byte]);
    }
    merge(ids, start);
}

void Bpe::merge(std::vector<int>& ids, size_t start) const {
    int* first = ids.data() + start;
    const int count = static_cast<int>(ids.size() - start);
    ids.resize(start + (count <= kShortWord ? merge_short(first, count) : merge_long(first, count)));
}

std::vector<Merge> derive_merges(const Vocabulary& vocabulary) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    std::vector<bool> is_added(tokens.size());
    for (const AddedToken& added : vocabulary.added) is_added[added.id] = true;
    Bpe bpe(tokens, tokens.size());
    std::vector<Merge> merges;
    std::vector<int> parts;
    for (size_t id = 0; id < tokens.size(); id++) {
        if (is_added[id]) continue;
        parts.clear();
        bpe.encode(tokens[id], parts);
        if (parts.size() != 2 || tokens[parts[0]].size() + tokens[parts[1]].size() != tokens[id].size()) continue;
        merges.push_back({parts[0], parts[1]});
        bpe.add(merges.back(), static_cast<int>(id));
    }
    return merges;
}

}  // namespace llmc
