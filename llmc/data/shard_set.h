// The shards that a loader reads, as rows of T tokens. Memory grows with the number of shards, and not with their size.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "llmc/data/example_rows.h"
#include "llmc/formats/shard.h"

namespace llmc {

struct Shard {
    std::string path;
    size_t source = 0;  // the pattern that named it
    int64_t tokens = 0, rows = 0;
    uint32_t sample = 0;                    // a checksum of some of its tokens
    std::shared_ptr<ExampleRows> examples;  // if it has prompts and completions
};

// Checks the header of every file that the patterns match, and reads all of those that have prompts.
std::vector<Shard> open_shards(const std::vector<std::string>& patterns, int T);

std::string list_patterns(const std::vector<std::string>& patterns);  // for a message

class ShardSet {
  public:
    ShardSet() = default;
    // For `random_access` it keeps files open, as far as the process may. Otherwise it holds one at a time.
    ShardSet(std::vector<Shard> shards, int T, int vocab_size, bool random_access);

    const std::vector<Shard>& shards() const { return shards_; }
    const ShardReader& reader(size_t shard);  // valid until the next call

    // Writes T inputs and T targets. `inputs` must have room for one more.
    void read_row(size_t shard, int64_t row, int* inputs, int* targets);
    // Has the system fetch the row from the disk in the background, if its file is one that stays open.
    void prefetch_row(size_t shard, int64_t row);

  private:
    std::vector<Shard> shards_;
    int T_ = 0, vocab_size_ = 0;
    // The first shards have a slot each, and the rest share the last. Rows are drawn uniformly, so no rule of eviction
    // would do better.
    std::vector<std::unique_ptr<ShardReader>> readers_;
};

}  // namespace llmc
