// Token shards: a header, then 16-bit ids (llm.c's GPT-2 format) or 32-bit ids (its Llama 3 format).
#pragma once

#include <cstdint>
#include <string>

#include "llmc/io/file.h"

namespace llmc {

constexpr int64_t kMostShardTokens = INT32_MAX;

// Opening checks the header against the file's size. Reading is safe from several threads.
class ShardReader {
  public:
    explicit ShardReader(const std::string& path);

    const std::string& path() const { return file_.path(); }
    int64_t size() const { return size_; }  // in tokens; may be 0
    int bytes_per_token() const { return bytes_per_token_; }
    // Tokens [first, first + count). An id of `vocab_size` or more is an Error that gives its position.
    void read(int64_t first, int64_t count, int* to, int vocab_size = INT32_MAX) const;

  private:
    InputFile file_;
    int64_t size_ = 0;
    int bytes_per_token_ = 2;
};

// Writes 16-bit ids if the vocabulary allows. The file appears only at `commit`.
class ShardWriter {
  public:
    ShardWriter(const std::string& path, int vocab_size);

    int64_t size() const { return size_; }
    void write(const int* ids, int64_t count);
    void commit();

  private:
    OutputFile file_;
    int vocab_size_;
    int64_t size_ = 0;
};

}  // namespace llmc
