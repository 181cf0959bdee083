#include "llmc/data/row_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "llmc/base/noise.h"
#include "llmc/base/rand.h"

namespace llmc {
namespace {

// a * b / c, rounded down, where the product may pass 64 bits.
uint64_t multiply_divide(uint64_t a, uint64_t b, uint64_t c) {
    return static_cast<uint64_t>(static_cast<__uint128_t>(a) * b / c);
}

// All rows numbered from 0, shard after shard and source after source.
class RowNumbers {
  public:
    explicit RowNumbers(const RowCounts& rows) {
        for (const std::vector<int64_t>& source : rows) {
            for (const int64_t count : source) shard_starts_.push_back(shard_starts_.back() + count);
            source_starts_.push_back(shard_starts_.back());
        }
    }

    uint64_t size() const { return shard_starts_.back(); }
    uint64_t start_of(size_t source) const { return source_starts_[source]; }
    uint64_t size_of(size_t source) const { return source_starts_[source + 1] - source_starts_[source]; }
    RowOrder::Row find(uint64_t number) const {
        const auto shard = std::upper_bound(shard_starts_.begin(), shard_starts_.end(), number) - 1;
        return {static_cast<int>(shard - shard_starts_.begin()), static_cast<int64_t>(number - *shard)};
    }

  private:
    std::vector<uint64_t> shard_starts_{0}, source_starts_{0};
};

// The number at `index` in the SplitMix64 sequence that starts from `key`.
uint64_t split_mix(uint64_t key, uint64_t index) {
    uint64_t x = key + (index + 1) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

// Where a random permutation of [0, size) sends `index`, with no table: one for 10^9 rows would take 4 GB.
//
// A Feistel network splits a number into two halves, and in each round adds a hash of one half to the other. Every
// round can be undone, so whatever the hash, the whole is a permutation of the numbers of that many bits. To get one of
// fewer numbers, apply it again until the result is among them (cycle walking), which takes under four tries on
// average.
uint64_t permute(uint64_t index, uint64_t size, uint64_t key) {
    constexpr int kRounds = 8, kLeastHalfBits = 4;  // fewer of either favour some orders of a handful of rows
    int half_bits = kLeastHalfBits;
    while ((size - 1) >> half_bits >> half_bits != 0) half_bits++;
    const uint64_t half_mask = (uint64_t{1} << half_bits) - 1;
    do {
        uint64_t left = index >> half_bits, right = index & half_mask;
        for (int round = 0; round < kRounds; round++) {
            left = std::exchange(right, (left + split_mix(key, right * kRounds + round)) & half_mask);
        }
        index = left << half_bits | right;
    } while (index >= size);
    return index;
}

class MixedOrder : public RowOrder {
  public:
    MixedOrder(const RowCounts& rows, const std::vector<double>& weights, uint32_t seed) : rows_(rows), seed_(seed) {
        for (auto weight = weights.begin(); weight != weights.end(); ++weight) {
            shares_.push_back(std::llround(*weight / std::accumulate(weight, weights.end(), 0.0) * kWhole));
        }
    }

    // The first source takes the positions at which position x its share passes a whole number, as in Bresenham's line
    // algorithm. The second takes its share of those that are left in the same way, and so on.
    Row at(uint64_t position) override {
        if (shares_.empty()) return draw(0, rows_.size(), position);
        for (size_t source = 0;; source++) {
            const uint64_t taken = multiply_divide(position, shares_[source], kWhole);
            if (multiply_divide(position + 1, shares_[source], kWhole) > taken) {
                return draw(rows_.start_of(source), rows_.size_of(source), taken);
            }
            position -= taken;
        }
    }

  private:
    static constexpr uint64_t kWhole = uint64_t{1} << 48;

    // From the rows numbered [first, first + size), of which `taken` have been drawn before.
    Row draw(uint64_t first, uint64_t size, uint64_t taken) const {
        const uint64_t epoch_key = split_mix(split_mix(seed_, first), taken / size);
        return rows_.find(first + permute(taken % size, size, epoch_key));
    }

    RowNumbers rows_;
    uint32_t seed_;
    std::vector<uint64_t> shares_;  // of what the sources before leave, out of kWhole; so the last is kWhole
};

class GlobalOrder : public RowOrder {
  public:
    GlobalOrder(const RowCounts& rows, uint32_t seed) : epoch_rows_(RowNumbers(rows).size()), seed_(seed) {
        for (const std::vector<int64_t>& source : rows)
            shard_rows_.insert(shard_rows_.end(), source.begin(), source.end());
    }

    Row at(uint64_t position) override {
        if (position < shard_start_ || position - shard_start_ >= rows_.size()) enter_shard_at(position);
        return {shard_, rows_[position - shard_start_]};
    }

  private:
    static std::vector<int> shuffled(size_t count, uint32_t seed) {
        std::vector<int> order(count);
        std::iota(order.begin(), order.end(), 0);
        Mt19937(seed).shuffle(order);
        return order;
    }

    void enter_shard_at(uint64_t position) {
        const uint64_t epoch = position / epoch_rows_;
        const uint32_t epoch_seed = hash_noise(seed_, static_cast<int64_t>(epoch));
        shard_start_ = epoch * epoch_rows_;
        for (const int shard : shuffled(shard_rows_.size(), epoch_seed)) {
            shard_ = shard;
            if (position - shard_start_ < static_cast<uint64_t>(shard_rows_[shard])) break;
            shard_start_ += shard_rows_[shard];
        }
        rows_ = shuffled(shard_rows_[shard_], hash_noise(epoch_seed, shard_ + 1));
    }

    std::vector<int64_t> shard_rows_;
    uint64_t epoch_rows_;
    uint32_t seed_;

    int shard_ = 0;
    uint64_t shard_start_ = 0;  // the position of rows_[0]
    std::vector<int> rows_;
};

class SpreadOrder : public RowOrder {
  public:
    // Adams's method of apportionment: each row in turn goes to the source that has the fewest for its weight.
    SpreadOrder(const RowCounts& rows, const std::vector<double>& weights, uint64_t count)
        : rows_(rows), quotas_(rows.size()) {
        const auto load = [&](size_t source) {
            if (quotas_[source] == rows_.size_of(source)) return HUGE_VAL;
            const double weight = weights.empty() ? static_cast<double>(rows_.size_of(source)) : weights[source];
            return static_cast<double>(quotas_[source]) / weight;
        };
        for (uint64_t row = 0; row < std::min(count, rows_.size()); row++) {
            size_t neediest = 0;
            for (size_t source = 1; source < quotas_.size(); source++) {
                if (load(source) < load(neediest)) neediest = source;
            }
            quotas_[neediest]++;
        }
    }

    // A source is cut into as many equal parts as its quota, and gives the middle row of each.
    Row at(uint64_t position) override {
        for (size_t source = 0; source < quotas_.size(); position -= quotas_[source++]) {
            if (position >= quotas_[source]) continue;
            const uint64_t middle = multiply_divide(2 * position + 1, rows_.size_of(source), 2 * quotas_[source]);
            return rows_.find(rows_.start_of(source) + middle);
        }
        return {-1, 0};
    }

  private:
    RowNumbers rows_;
    std::vector<uint64_t> quotas_;
};

}  // namespace

std::unique_ptr<RowOrder> mixed_order(const RowCounts& rows, const std::vector<double>& weights, uint32_t seed) {
    return std::make_unique<MixedOrder>(rows, weights, seed);
}

std::unique_ptr<RowOrder> global_order(const RowCounts& rows, uint32_t seed) {
    return std::make_unique<GlobalOrder>(rows, seed);
}

std::unique_ptr<RowOrder> spread_order(const RowCounts& rows, const std::vector<double>& weights, int64_t count) {
    return std::make_unique<SpreadOrder>(rows, weights, count);
}

}  // namespace llmc
