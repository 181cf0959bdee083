#include "llmc/data/packed_rows.h"

#include <algorithm>
#include <map>

namespace llmc {

void for_each_example(const ShardReader& shard, const std::function<bool(const Example&)>& visit, int separator) {
    constexpr int64_t kBlockTokens = 1 << 18;
    if (shard.has_prompts()) separator = shard.separator();
    std::vector<int> block(std::min(kBlockTokens, shard.size()));
    Example example;
    std::vector<int>& ids = example.ids;
    for (int64_t at = 0; at <= shard.size(); at++) {
        if (at % kBlockTokens == 0) shard.read_marked(at, std::min(kBlockTokens, shard.size() - at), block.data());
        const int id = at < shard.size() ? block[at % kBlockTokens] : separator;
        ids.push_back(id);
        if (at == 0 || id != separator) continue;
        // A conversation is whole as it is. Any other example ends with the separator, and may begin with it.
        const bool is_conversation = is_in_conversation(ids[1]);
        if (is_conversation) ids.pop_back();
        if (ids[0] == separator && (is_conversation || (is_prompt(ids[1]) && !shard.separator_begins_text()))) {
            ids.erase(ids.begin());
            example.first++;
        }
        example.is_preference = is_conversation && std::count(ids.begin(), ids.end(), as_prompt(separator)) > 0;
        if (!visit(example)) return;
        example.first = at;
        ids = {separator};
    }
}

PackedRows::PackedRows(const ShardReader& shard, int T) : T_(T) {
    for_each_example(shard, [&](const Example& example) { return add(example), true; });
    pack();
}

void PackedRows::add(const Example& example) {
    const auto length = static_cast<int64_t>(example.ids.size()) - 1;
    counts_.examples++;
    counts_.preferences += example.is_preference;
    counts_.too_long += length > T_;
    counts_.longest = std::max(counts_.longest, length);
    if (example.is_preference && length > T_) return;
    const auto targets = example.ids.begin() + 1;  // of each input
    for (int64_t next = 0;;) {
        next = std::find_if_not(targets + next, example.ids.end(), is_prompt) - targets;
        if (next >= length) return;
        const int64_t end = std::min(length, std::max<int64_t>(T_, next + (T_ + 1) / 2));
        const int64_t first = std::max<int64_t>(end - T_, 0);
        pieces_.push_back({example.first + first, static_cast<int>(end - first), static_cast<int>(next - first),
                           example.is_preference});
        counts_.terms +=
            example.is_preference ? 1 : end - next - std::count_if(targets + next, targets + end, is_prompt);
        next = end;
    }
}

void PackedRows::pack() {
    std::stable_sort(pieces_.begin(), pieces_.end(),
                     [](const Piece& a, const Piece& b) { return a.length > b.length; });
    std::vector<std::vector<Piece>> rows;
    std::multimap<int, size_t> by_room;
    for (const Piece& piece : pieces_) {
        auto fullest = by_room.lower_bound(piece.length);
        if (fullest == by_room.end()) {
            fullest = by_room.emplace(T_, rows.size());
            rows.emplace_back();
        }
        const auto [room, row] = *fullest;
        by_room.erase(fullest);
        rows[row].push_back(piece);
        if (room > piece.length) by_room.emplace(room - piece.length, row);
    }
    // Back in the shard's order, or a validation of the first rows would see only the longest examples.
    std::stable_sort(rows.begin(), rows.end(), [](const auto& a, const auto& b) { return a[0].first < b[0].first; });
    pieces_.clear();
    row_starts_ = {0};
    for (const std::vector<Piece>& row : rows) {
        pieces_.insert(pieces_.end(), row.begin(), row.end());
        row_starts_.push_back(pieces_.size());
    }
}

int64_t PackedRows::read(const ShardReader& shard, int64_t row, int vocab_size, int* inputs, int* targets,
                         int* positions) const {
    std::fill_n(inputs, T_, 0);
    std::fill_n(targets, T_, -1);
    std::fill_n(positions, T_, 0);  // so each token of the padding attends to itself alone
    if (row >= size()) return 0;
    int64_t terms = 0;
    for (size_t index = row_starts_[row]; index < row_starts_[row + 1]; index++) {
        const Piece& piece = pieces_[index];
        std::vector<int> ids(piece.length + 1, shard.separator());  // one more stands after the shard's end
        shard.read_marked(piece.first, std::min<int64_t>(piece.length + 1, shard.size() - piece.first), ids.data(),
                          vocab_size);
        for (int t = 0, position = 0; t < piece.length; t++) {
            const bool counts = t >= piece.context && !is_prompt(ids[t + 1]);
            *inputs++ = without_mark(ids[t]);
            *targets++ = counts ? without_mark(ids[t + 1]) : -1;
            *positions++ = position++;
            const bool ends_chosen = piece.is_preference && ids[t] == as_prompt(shard.separator());
            if (ends_chosen) position = 0;
            terms += piece.is_preference ? ends_chosen : counts;
        }
    }
    return terms;
}

}  // namespace llmc
