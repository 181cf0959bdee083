// Batches of tokens from shards, in llm.c's order or in the global one.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "llmc/data/example_rows.h"
#include "llmc/data/row_order.h"
#include "llmc/formats/shard.h"
#include "llmc/formats/state_file.h"

namespace llmc {

struct LoaderOptions {
    std::string pattern;  // a path or a glob
    int B = 4, T = 1024;
    int vocab_size = 0;  // an id at or above it is an error
    bool shuffle = false;
    uint32_t seed = 42;  // llm.c's order adds the rank
    int rank = 0, processes = 1;
    bool global_order = false;  // shuffles so that a step's rows do not depend on B or on the processes
};

class Loader {
  public:
    struct Shard {
        std::string path;
        int64_t tokens;
        uint32_t sample;                              // a checksum of some of its tokens
        std::shared_ptr<const ExampleRows> examples;  // if it has prompts and completions
    };

    // Checks every shard's header. One too short for a batch is left out with a notice; none left is an error.
    explicit Loader(LoaderOptions options);

    // Reads the next batch, going on into a new epoch at the end of the data.
    void next();
    // Passes over that many batches without reading them, in llm.c's order.
    void skip(int64_t batches);
    const int* inputs() const { return tokens_.data(); }  // (B,T)
    // (B,T); -1 for the tokens of prompts, and for padding.
    const int* targets() const { return targets_.empty() ? tokens_.data() + 1 : targets_.data(); }
    // The share of targets that are not -1: in this batch, and in all of the data.
    double batch_share() const;
    float target_share() const;
    // To the start of an epoch: the same first batch again, unless it shuffles.
    void rewind();

    const std::vector<Shard>& shards() const { return shards_; }
    int64_t total_tokens() const;  // padding included

    const LoaderState& state() const { return state_; }
    // Refuses, naming `source`, a state that these shards and this batch size cannot have produced.
    void restore(const LoaderState& state, const std::string& source);

  private:
    int64_t rows_in(const Shard& shard) const;
    int64_t blocks_in(const Shard& shard) const;
    int64_t padded_tokens(const Shard& shard) const;
    const ShardReader& reader_of(const Shard& shard);
    void read_examples(const Shard& shard, int64_t block);
    void read_global_rows();
    const Shard& shard_of(const LoaderState& state) const;
    void enter_shard();
    void leave_used_up_shard();

    LoaderOptions options_;
    std::vector<Shard> shards_;
    LoaderState state_;
    std::optional<RowOrder> global_order_;
    std::unique_ptr<ShardReader> reader_;
    std::vector<int> tokens_;   // B * T + 1
    std::vector<int> targets_;  // empty where they are the tokens, moved by one
};

}  // namespace llmc
