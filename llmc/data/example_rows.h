// A shard of prompts and completions, as rows of T tokens that each hold whole examples.
#pragma once

#include <vector>

#include "llmc/formats/shard.h"

namespace llmc {

// Every token outside the prompts is a target exactly once, and so is the separator that ends each example. An example
// longer than a row is spread over several, in which each target follows at least half a row of its own example.
class ExampleRows {
  public:
    ExampleRows(const ShardReader& shard, int T);  // reads the whole shard

    int64_t size() const { return static_cast<int64_t>(rows_.size()); }
    int64_t targets() const { return targets_; }
    int64_t spread_examples() const { return spread_examples_; }
    int64_t longest_example() const { return longest_example_; }  // the T that would hold it

    // Writes T inputs and T targets, with -1 where there is nothing to learn. Rows from size() on are all padding.
    void read(const ShardReader& shard, int64_t row, int vocab_size, int* inputs, int* targets) const;

  private:
    // Places in the shard. The one at its end stands for a last separator.
    struct Row {
        int64_t first_input, first_target, last_target;
    };
    void add(const Row& example);

    int T_;
    std::vector<Row> rows_;
    int64_t targets_ = 0, spread_examples_ = 0, longest_example_ = 0;
};

}  // namespace llmc
