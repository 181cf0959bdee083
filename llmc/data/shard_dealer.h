// Deals a stream of tokens to a folder's training and validation shards.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "llmc/formats/shard.h"

namespace llmc {

struct ShardLayout {
    std::string folder;
    int vocab_size;
    int separator;               // the id before each document
    bool separator_begins_text;  // as ShardReader has it
    int64_t shard_tokens;        // in each shard but the last
};

// The shards of one split, "train" or "val".
class SplitWriter {
  public:
    SplitWriter(ShardLayout layout, const char* split) : layout_(std::move(layout)), split_(split) {}

    // With `whole_examples`, a full shard runs on to the next separator, so that no prompt loses its completion.
    void write(const int* ids, int64_t count, bool whole_examples);
    void close();

    // Tokens [first, end), counted through all the shards.
    struct Span {
        int64_t first, end;
    };
    // After `close`. Reads a span, with the prompts marked.
    std::vector<int> read(Span span) const;
    // After `close`. Moves spans, which are in order and apart, to `other`. Only the shards they touch are rewritten.
    void move_to(SplitWriter& other, const std::vector<Span>& spans, bool whole_examples);

    int64_t tokens() const { return tokens_; }
    size_t shards() const { return sizes_.size(); }

  private:
    std::string path_of(size_t shard) const;

    ShardLayout layout_;
    const char* split_;
    std::optional<ShardWriter> open_;
    std::vector<int64_t> sizes_;
    int64_t tokens_ = 0;
};

// Where an input file's tokens begin.
struct FileStart {
    int64_t offset;
    bool starts_input;  // it is the first file of something that the user named
};

class ShardDealer {
  public:
    // kFront takes the first tokens, as llm.c does. kAcrossFiles takes a stratified sample: from the middle of each
    // file, in proportion to its size. kGiven takes none, and leaves validation to `add_validation`.
    enum class Validation { kFront, kAcrossFiles, kGiven };

    // `val_tokens` of -1 chooses by the total.
    ShardDealer(const ShardLayout& layout, Validation validation, int64_t val_tokens);

    // `ids` are marked, and are whole examples if any is a prompt's. The offsets of `files` count from their start.
    void add(std::vector<int> ids, const std::vector<FileStart>& files);
    void add_validation(const std::vector<int>& ids, const std::vector<FileStart>& files);
    // `longest_pair` is the most tokens of a prompt and its completion, or 0 if there are none.
    void finish(int64_t longest_pair);

    const SplitWriter& train() const { return train_; }
    const SplitWriter& val() const { return val_; }
    int64_t val_parts() const { return val_parts_; }  // the places in the text that validation comes from

  private:
    using Span = SplitWriter::Span;
    void write_held();
    std::vector<Span> strata() const;
    Span sample_of(Span stratum, int64_t tokens, int64_t longest_pair, bool exact) const;
    void hold_out_across_files(int64_t longest_pair);

    int separator_;
    Validation validation_;
    int64_t val_tokens_, total_ = 0, val_parts_ = 0;
    SplitWriter train_, val_;
    std::deque<std::vector<int>> held_;
    std::vector<FileStart> files_;
};

}  // namespace llmc
