// Token shards: a header, then 16-bit ids (llm.c's GPT-2 format) or 32-bit ids (its Llama 3 format). One that holds
// prompts and completions ends with a bit for each token, which marks the prompts. One that holds conversations has
// a second such bit, for their tokens.
//
// A separator stands before each example. A conversation has all of its own tokens, and may hold the separator's id as
// the end of a turn. A preference pair is two conversations, the chosen first, with a separator between them that is
// marked as a prompt.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "llmc/io/file.h"

namespace llmc {

constexpr int64_t kMaxShardTokens = INT32_MAX;

// In memory, a prompt's ids are marked by being negative, and a conversation's by a bit that no id has.
constexpr int kConversationBit = 1 << 30;
inline int in_conversation(int id) { return id | kConversationBit; }
inline int as_prompt(int id) { return ~id; }
inline bool is_prompt(int marked) { return marked < 0; }
inline bool is_in_conversation(int marked) { return ((marked < 0 ? ~marked : marked) & kConversationBit) != 0; }
inline int without_mark(int marked) { return (marked < 0 ? ~marked : marked) & ~kConversationBit; }

// Opening checks the header against the file's size. Reading is safe from several threads.
class ShardReader {
  public:
    explicit ShardReader(const std::string& path);

    const std::string& path() const { return file_.path(); }
    int64_t size() const { return size_; }  // in tokens; may be 0
    int bytes_per_token() const { return bytes_per_token_; }
    // Tokens [first, first + count). An id of `vocab_size` or more is an Error that gives its position.
    void read(int64_t first, int64_t count, int* to, int vocab_size = INT32_MAX) const;
    // Starts to fetch what reading them will need, and does not wait.
    void prefetch(int64_t first, int64_t count) const;

    bool has_prompts() const { return separator_ >= 0; }
    bool has_conversations() const { return has_conversations_; }
    int separator() const { return separator_; }  // the id before each example
    // Whether that id is also the tokenizer's begin-of-text, so that a prompt has none of its own.
    bool separator_begins_text() const { return separator_begins_text_; }
    // As `read`, with the prompts marked.
    void read_marked(int64_t first, int64_t count, int* to, int vocab_size = INT32_MAX) const;

  private:
    InputFile file_;
    int64_t size_ = 0;
    int bytes_per_token_ = 2, separator_ = -1;
    bool separator_begins_text_ = false, has_conversations_ = false;
};

// Writes 16-bit ids if the vocabulary allows. The file appears only at `commit`.
class ShardWriter {
  public:
    // Given a `separator`, it takes marked ids too.
    ShardWriter(const std::string& path, int vocab_size, int separator = -1, bool separator_begins_text = false);

    int64_t size() const { return size_; }
    void write(const int* ids, int64_t count);
    void commit();

  private:
    void write_unmarked(const int* ids, int64_t count);

    OutputFile file_;
    int vocab_size_, separator_;
    bool separator_begins_text_;
    int64_t size_ = 0;
    std::vector<uint8_t> marks_, conversation_marks_;  // each as far as its last set bit, at least
};

}  // namespace llmc
