// Text files to token shards: `llmx prepare` as a call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llmc/data/reading.h"

namespace llmc {

struct PrepareOptions : ReadingOptions {
    std::vector<std::string> inputs;      // files and folders; "-" is stdin
    std::vector<std::string> val_inputs;  // if there are any, they are all of the validation
    std::string out;                      // a folder
    std::string tokenizer;                // a path, or empty to train one of at most `vocab_size` tokens
    int vocab_size = 0;
    int64_t val_tokens = -1;  // held out of the inputs; -1 chooses by the size of the text
    int64_t shard_tokens = 100'000'000;
    int threads = 0;  // 0 for every core; the output does not depend on it
};

constexpr int kMinVocabSize = 257;  // every byte, and end-of-text

struct Prepared {
    std::vector<std::string> train_shards, val_shards;  // paths, in order
    std::string tokenizer;                              // the path of its tokenizer.json
    int vocab_size = 0;
    int64_t train_tokens = 0, val_tokens = 0, documents = 0, text_bytes = 0, skipped_rows = 0;
    int64_t val_parts = 0;     // the places in the text that validation comes from
    int64_t pairs = 0;         // documents that are a prompt and a completion
    int64_t longest_pair = 0;  // in tokens, of those and of the next two
    int64_t conversations = 0, preferences = 0;
    int end_of_turn = -1;  // the special token that the first conversation to have one ends with
};

// Writes OUT/train_000000.bin onward, OUT/val_000000.bin, the tokenizer and OUT/prepared.json. What an earlier call
// wrote there is replaced only once the new files are whole. Progress and notices go to stderr.
Prepared prepare(const PrepareOptions& options);

}  // namespace llmc
