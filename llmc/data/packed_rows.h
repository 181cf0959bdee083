// Packing: a shard's examples, several to a row of T tokens, with positions that tell the model where each begins.
#pragma once

#include <functional>
#include <vector>

#include "llmc/formats/shard.h"

namespace llmc {

// From its first input to its last target.
struct Example {
    int64_t first = 0;     // in the shard
    std::vector<int> ids;  // marked
    bool is_preference = false;
};

// Until `visit` returns false. `separator` is needed only for a shard of plain text, which does not record its own.
void for_each_example(const ShardReader& shard, const std::function<bool(const Example&)>& visit, int separator = -1);

// Examples are placed longest first, each in the fullest row that has room (best-fit decreasing). One longer than a row
// is cut into overlapping pieces, as in ExampleRows. A preference pair cannot be cut, and is then left out.
class PackedRows {
  public:
    PackedRows(const ShardReader& shard, int T);  // reads the whole shard

    int64_t size() const { return static_cast<int64_t>(row_starts_.size()) - 1; }

    struct Counts {
        int64_t examples = 0, preferences = 0;  // in the shard; a preference pair is one example
        int64_t too_long = 0, longest = 0;
        int64_t terms = 0;  // of the loss: one for each target, or for each preference pair that fits
    };
    const Counts& counts() const { return counts_; }

    // Writes T inputs, targets and positions, and returns the row's terms. A target is -1 where there is nothing to
    // learn, and each example's positions start at 0. Rows from size() on are all padding.
    int64_t read(const ShardReader& shard, int64_t row, int vocab_size, int* inputs, int* targets,
                 int* positions) const;

  private:
    struct Piece {
        int64_t first;  // in the shard
        int length;     // in inputs
        int context;    // the first inputs, whose targets an earlier piece had
        bool is_preference;
    };
    void add(const Example& example);
    void pack();

    int T_;
    std::vector<Piece> pieces_;  // row by row
    std::vector<size_t> row_starts_;
    Counts counts_;
};

}  // namespace llmc
