// The shards that a loader reads, as rows of T tokens. Memory grows with the number of shards, and not with their size.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "llmc/data/example_rows.h"
#include "llmc/data/packed_rows.h"
#include "llmc/formats/shard.h"

namespace llmc {

struct Shard {
    std::string path;
    size_t source = 0;  // the pattern that named it
    int64_t tokens = 0, rows = 0;
    uint32_t sample = 0;                    // a checksum of some of its tokens
    std::shared_ptr<ExampleRows> examples;  // if it has prompts and completions that are not packed
    std::shared_ptr<PackedRows> packed{};

    bool has_examples() const { return examples || packed; }
    // Of the loss: one for each target that counts, or for each preference pair.
    int64_t terms() const { return packed ? packed->counts().terms : examples ? examples->targets() : tokens; }
};

// Checks the header of every file that the patterns match, and reads all of those that have prompts. Conversations
// are always packed, and with `pack` so are prompts and completions.
std::vector<Shard> open_shards(const std::vector<std::string>& patterns, int T, bool pack = false);

std::string list_patterns(const std::vector<std::string>& patterns);  // for a message

class ShardSet {
  public:
    ShardSet() = default;
    // For `random_access` it keeps files open, as far as the process may. Otherwise it holds one at a time.
    ShardSet(std::vector<Shard> shards, int T, int vocab_size, bool random_access);

    const std::vector<Shard>& shards() const { return shards_; }
    const ShardReader& reader(size_t shard);  // valid until the next call

    // Writes T inputs and T targets. `inputs` must have room for one more. Writes `positions` too if the shard is
    // packed. Returns the row's terms of the loss.
    int64_t read_row(size_t shard, int64_t row, int* inputs, int* targets, int* positions);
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
