#include "llmc/text/train_bpe.h"

#include <array>
#include <queue>
#include <unordered_map>
#include <utility>

#include "llmc/io/progress.h"

namespace llmc {
namespace {

// Keeps the count of every pair and the words that hold it, so that a merge visits only the words it changes.
class PairCounts {
  public:
    PairCounts(const WordCounts& counts, const std::vector<std::string>& bytes) {
        std::array<int, 256> id_of{};
        for (int id = 0; id < 256; id++) id_of[static_cast<unsigned char>(bytes[id][0])] = id;
        counts.for_each([&](std::string_view text, int64_t count) {
            const auto index = static_cast<uint32_t>(words_.size());
            words_.push_back({static_cast<uint32_t>(ids_.size()), static_cast<uint32_t>(text.size()), count});
            for (size_t i = 0; i < text.size(); i++) {
                ids_.push_back(id_of[static_cast<unsigned char>(text[i])]);
                if (i > 0) count_pair(ids_[ids_.size() - 2], ids_.back(), index);
            }
        });
        queue_new_pairs();
    }

    // Counts only fall once queued, so a stale entry is put back with its true count.
    std::optional<Merge> commonest() {
        while (!queue_.empty()) {
            const auto [queued, flipped_key] = queue_.top();
            queue_.pop();
            const Key key = ~flipped_key;
            const int64_t count = pairs_.at(key).count;
            if (count == queued) return Merge{static_cast<int>(key >> 32), static_cast<int>(key & UINT32_MAX)};
            enqueue(key);
        }
        return std::nullopt;
    }

    void merge(Merge pair, int joined) {
        const Key key = key_of(pair.left, pair.right);
        const std::vector<uint32_t> holders = std::move(pairs_.at(key).words);
        for (const uint32_t index : holders) merge_in_word(index, pair, joined);
        pairs_.erase(key);
        queue_new_pairs();
    }

  private:
    using Key = uint64_t;
    struct Word {
        uint32_t start, length;  // in `ids_`
        int64_t count;
    };
    struct Pair {
        int64_t count = 0;
        std::vector<uint32_t> words;  // some may no longer hold it
    };

    static Key key_of(int left, int right) { return static_cast<Key>(left) << 32 | static_cast<uint32_t>(right); }

    void count_pair(int left, int right, uint32_t index) {
        Pair& pair = pairs_[key_of(left, right)];
        if (pair.words.empty()) new_pairs_.push_back(key_of(left, right));
        if (pair.words.empty() || pair.words.back() != index) pair.words.push_back(index);
        pair.count += words_[index].count;
    }

    void merge_in_word(uint32_t index, Merge pair, int joined) {
        Word& word = words_[index];
        int* ids = &ids_[word.start];
        const auto replace_pair = [&](Merge old, Merge now) {
            pairs_.at(key_of(old.left, old.right)).count -= word.count;
            count_pair(now.left, now.right, index);
        };
        uint32_t kept = 0;
        for (uint32_t at = 0; at < word.length; at++) {
            if (ids[at] != pair.left || at + 1 == word.length || ids[at + 1] != pair.right) {
                ids[kept++] = ids[at];
                continue;
            }
            at++;
            if (kept > 0) replace_pair({ids[kept - 1], pair.left}, {ids[kept - 1], joined});
            if (at + 1 < word.length) replace_pair({pair.right, ids[at + 1]}, {joined, ids[at + 1]});
            ids[kept++] = joined;
        }
        word.length = kept;
    }

    // The key is flipped so that the lowest ids win a tie.
    void enqueue(Key key) {
        const auto pair = pairs_.find(key);
        if (pair->second.count > 0) {
            queue_.emplace(pair->second.count, ~key);
        } else {
            pairs_.erase(pair);
        }
    }

    void queue_new_pairs() {
        for (const Key key : new_pairs_) enqueue(key);
        new_pairs_.clear();
    }

    std::vector<int> ids_;
    std::vector<Word> words_;
    std::unordered_map<Key, Pair> pairs_;
    std::vector<Key> new_pairs_;
    std::priority_queue<std::pair<int64_t, Key>> queue_;
};

}  // namespace

Vocabulary train_bpe(const WordCounts& words, int vocab_size) {
    Vocabulary vocabulary;
    std::vector<std::string>& tokens = vocabulary.tokens = byte_tokens();
    Progress progress("learning tokens", vocab_size);
    PairCounts pairs(words, tokens);
    for (int id = static_cast<int>(tokens.size()); id + 1 < vocab_size; id++) {
        const std::optional<Merge> merge = pairs.commonest();
        if (!merge) break;
        pairs.merge(*merge, id);
        vocabulary.merges.push_back(*merge);
        tokens.push_back(tokens[merge->left] + tokens[merge->right]);
        progress.update(id);
    }
    vocabulary.end_of_text = static_cast<int>(tokens.size());
    vocabulary.added = {{vocabulary.end_of_text}};
    tokens.emplace_back(kEndOfText);
    return vocabulary;
}

}  // namespace llmc
