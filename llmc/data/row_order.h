// The orders in which the loader takes rows of T tokens. Each is a function from a position, the count of rows that all
// ranks have taken so far, to a row of a shard. So it depends neither on the ranks nor on the size of a batch, and a
// checkpoint needs only that count. For the same reason, no order may ever change: a better one gets a new name.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace llmc {

// The rows in each shard of each source, which is what one --data or -i names. Every shard has a row.
using RowCounts = std::vector<std::vector<int64_t>>;

class RowOrder {
  public:
    struct Row {
        int shard;  // counted through all sources; -1 past the end of an order that has one
        int64_t row;
    };

    virtual ~RowOrder() = default;
    virtual Row at(uint64_t position) = 0;
};

// Each epoch is a new permutation of all rows of all shards. Given a weight for each source, each has epochs of its
// own, and they are interleaved so that any stretch of positions has those shares, give or take a row for each source.
std::unique_ptr<RowOrder> mixed_order(const RowCounts& rows, const std::vector<double>& weights, uint32_t seed);

// Each epoch takes the shards one at a time in a new order, and the rows of each in a new order.
std::unique_ptr<RowOrder> global_order(const RowCounts& rows, uint32_t seed);

// For validation: `count` different rows, or all if there are fewer, evenly spaced through each source. Sources share
// them by weight, or by size if there are no weights, and each gets one before any gets two. A source may be empty.
std::unique_ptr<RowOrder> spread_order(const RowCounts& rows, const std::vector<double>& weights, int64_t count);

}  // namespace llmc
