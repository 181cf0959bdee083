// The global data order: one endless line of rows, which depends on the seed and the shards alone. An epoch takes the
// shards in a new order, and the rows of each in a new order.
#pragma once

#include <cstdint>
#include <vector>

namespace llmc {

class RowOrder {
  public:
    struct Row {
        int shard;
        int64_t row;
    };

    RowOrder(std::vector<int64_t> shard_rows, uint32_t seed);  // every shard has a row

    // Any position may be asked for. It is quick within the shard of the last one.
    Row at(uint64_t position);

  private:
    void enter_shard_at(uint64_t position);

    std::vector<int64_t> shard_rows_;
    uint64_t epoch_rows_;
    uint32_t seed_;

    int shard_ = 0;
    uint64_t shard_start_ = 0;  // the position of rows_[0]
    std::vector<int> rows_;
};

}  // namespace llmc
