#include "llmc/data/row_order.h"

#include <numeric>
#include <utility>

#include "llmc/base/noise.h"
#include "llmc/base/rand.h"

namespace llmc {
namespace {

// Checkpoints hold only a position, so these orders must never change.
std::vector<int> shuffled(size_t count, uint32_t seed) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    Mt19937(seed).shuffle(order);
    return order;
}

}  // namespace

RowOrder::RowOrder(std::vector<int64_t> shard_rows, uint32_t seed)
    : shard_rows_(std::move(shard_rows)),
      epoch_rows_(std::accumulate(shard_rows_.begin(), shard_rows_.end(), int64_t{0})),
      seed_(seed) {}

RowOrder::Row RowOrder::at(uint64_t position) {
    if (position < shard_start_ || position - shard_start_ >= rows_.size()) enter_shard_at(position);
    return {shard_, rows_[position - shard_start_]};
}

void RowOrder::enter_shard_at(uint64_t position) {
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

}  // namespace llmc
