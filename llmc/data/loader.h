// Batches of tokens from shards, in llm.c's order or in one of row_order.h.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "llmc/data/row_order.h"
#include "llmc/data/shard_set.h"
#include "llmc/formats/state_file.h"

namespace llmc {

struct LoaderOptions {
    std::vector<std::string> patterns;  // a path or a glob for each source
    int B = 4, T = 1024;
    int vocab_size = 0;  // an id at or above it is an error
    bool shuffle = false;
    uint32_t seed = 42;  // llm.c's order adds the rank
    int rank = 0, processes = 1;
    DataOrder order = DataOrder::Llmc;  // how it shuffles
    std::vector<double> weights{};      // of the sources, in the mixed order and in a spread; none: their sizes
    // Without shuffling: takes this many rows from all over the shards, and then padding. 0 takes all in their order.
    int64_t spread_rows = 0;
    bool pack = false;  // prompts and completions too, as conversations always are
};

class Loader {
  public:
    using Shard = llmc::Shard;

    // Checks every shard's header. One too short for a batch is left out with a notice; none left is an error.
    explicit Loader(LoaderOptions options);

    // Reads the next batch, going on into a new epoch at the end of the data.
    void next();
    // Passes over that many batches without reading them, in llm.c's order.
    void skip(int64_t batches);
    const int* inputs() const { return tokens_.data(); }  // (B,T)
    // (B,T); -1 for the tokens of prompts, and for padding.
    const int* targets() const { return targets_.empty() ? tokens_.data() + 1 : targets_.data(); }
    // (B,T), from 0 at the start of each packed example. Null unless some shard is packed.
    const int* positions() const { return positions_.empty() ? nullptr : positions_.data(); }
    // The terms of the loss for each of B * T tokens: in this batch, and on average. A term is a target that is not -1,
    // or a preference pair.
    double batch_share() const;
    float target_share() const;
    // To the start of an epoch: the same first batch again, unless it shuffles.
    void rewind();

    const std::vector<Shard>& shards() const { return set_.shards(); }
    int64_t total_tokens() const;                // padding included
    std::vector<int64_t> source_tokens() const;  // the same, for each pattern
    std::vector<double> source_shares() const;   // of the rows that it gives
    bool spreads() const { return options_.spread_rows > 0; }

    const LoaderState& state() const { return state_; }
    // Refuses, naming `source`, a state that these shards and this batch size cannot have produced.
    void restore(const LoaderState& state, const std::string& source);

  private:
    bool takes_rows() const { return state_.order != DataOrder::Llmc || spreads(); }  // or else llm.c's blocks
    std::vector<Shard> usable_shards() const;
    std::unique_ptr<RowOrder> make_row_order() const;
    void read_rows();
    void read_row(int shard, int64_t row, int64_t b);

    // llm.c's order. A block is one batch for each process.
    int64_t blocks_in(const Shard& shard) const;
    int64_t padded_tokens(const Shard& shard) const;
    size_t shard_index(const LoaderState& state) const;
    void read_block();
    void enter_shard();
    void leave_used_up_shard();

    LoaderOptions options_;
    ShardSet set_;
    LoaderState state_;
    std::unique_ptr<RowOrder> row_order_;
    std::vector<int> tokens_;   // B * T + 1
    std::vector<int> targets_;  // empty where they are the tokens, moved by one
    std::vector<int> positions_;
    int64_t terms_ = 0;  // in the batch, unless targets_ is empty
};

}  // namespace llmc
