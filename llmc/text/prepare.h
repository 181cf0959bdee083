// Text files to token shards: `llmx prepare` as a call.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llmc/io/text_input.h"

namespace llmc {

// Where a document ends in plain text. An end-of-text token goes before each. A JSON Lines row is always one document.
// kAuto cuts a lone file at its blank lines, as llm.c does, and takes each of several files whole.
enum class DocumentSplit { kAuto, kBlankLine, kLine, kFile };

struct PrepareOptions {
    std::vector<std::string> inputs;  // files and folders; "-" is stdin
    std::string out;                  // a folder
    std::string tokenizer;            // a path, or empty to train one of at most `vocab_size` tokens
    int vocab_size = 0;
    DocumentSplit split = DocumentSplit::kAuto;
    InputFormat format = InputFormat::kByName;
    std::string field = "text";  // of each JSON Lines row
    TextOptions text;
    int64_t val_tokens = -1;  // taken from the front; -1 chooses by the size of the text
    int64_t shard_tokens = 100'000'000;
    int threads = 0;  // 0 for every core; the output does not depend on it
};

constexpr int kLeastVocabSize = 257;  // every byte, and end-of-text

struct Prepared {
    std::vector<std::string> train_shards, val_shards;  // paths, in order
    std::string tokenizer;                              // the path of its tokenizer.json
    int vocab_size = 0;
    int64_t train_tokens = 0, val_tokens = 0, documents = 0, text_bytes = 0;
    int64_t pairs = 0, longest_pair = 0;  // documents that are a prompt and a completion; in tokens
};

// Writes OUT/train_000000.bin onward, OUT/val_000000.bin, the tokenizer and OUT/prepared.json. What an earlier call
// wrote there is replaced only once the new files are whole. Progress and notices go to stderr.
Prepared prepare(const PrepareOptions& options);

}  // namespace llmc
