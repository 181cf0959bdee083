// A shard of prompts and completions, as rows of T tokens that each hold whole examples.
#pragma once

#include <memory>
#include <vector>

#include "llmc/formats/shard.h"

namespace llmc {

// Every token outside the prompts is a target exactly once, and so is the separator that ends each example. An example
// longer than a row is spread over several, in which each target follows at least half a row of its own example.
class ExampleRows {
  public:
    ExampleRows(const ShardReader& shard, int T);  // reads the whole shard

    int64_t size() const { return size_; }
    int64_t targets() const { return targets_; }
    int64_t spread_examples() const { return spread_examples_; }
    int64_t longest_example() const { return longest_example_; }  // the T that would hold it

    // Writes T inputs and T targets, with -1 where there is nothing to learn. Rows from size() on are all padding.
    void read(const ShardReader& shard, int64_t row, int vocab_size, int* inputs, int* targets) const;
    int64_t start_of(int64_t row) const { return at(row).first_input; }  // in the shard

    // Moves the table of rows from memory to the end of a temporary file, which it makes if `file` is null.
    class SpillFile;
    void spill_to(std::shared_ptr<SpillFile>& file);

  private:
    // Places in the shard. The one at its end stands for a last separator.
    struct Row {
        int64_t first_input, first_target, last_target;
    };
    void add(const Row& example);
    Row at(int64_t row) const;

    int T_;
    std::vector<Row> rows_;
    std::shared_ptr<SpillFile> spill_;
    uint64_t spill_offset_ = 0;
    int64_t size_ = 0, targets_ = 0, spread_examples_ = 0, longest_example_ = 0;
};

}  // namespace llmc
