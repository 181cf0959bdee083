// Conversations to the marked ids of a shard: rendered by a chat template, with the loss on the assistant's turns.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "llmc/data/dialogue.h"

namespace llmc {

// The same tokenizer with this as its only chat template. One whose default it already is keeps its others.
Tokenizer with_chat_template(const Tokenizer& tokenizer, const std::string& source);

// Safe to use from several threads.
class DialogueEncoder {
  public:
    DialogueEncoder(Tokenizer tokenizer, ReadingOptions options)
        : tokenizer_(std::move(tokenizer)), options_(std::move(options)) {}

    struct Examples {
        // Each as formats/shard.h has it, without the separator before it. A conversation gives several if its template
        // rewrites earlier turns, as those that drop old reasoning do.
        std::vector<std::vector<int>> ids;
        int64_t text_bytes = 0;
        bool is_preference = false;
        int end_of_turn = -1;  // the special token that its last reply ends with
    };
    // Of a row that is_dialogue. A bad row is an Error. A missing template is no row's fault, and another exception.
    Examples encode(const Json& row) const;

  private:
    struct Rendered;
    const ChatTemplate& chat_template() const;
    std::vector<Rendered> render(const Dialogue& dialogue) const;
    Rendered render_turn(const Conversation& whole, size_t turn) const;
    std::vector<int> mark(const Rendered& rendered) const;
    std::vector<std::vector<int>> encode_plain_preference(const Json& row) const;

    Tokenizer tokenizer_;
    ReadingOptions options_;
    // Parsed at the first conversation, so that plain text needs none.
    mutable std::mutex parsing_;
    mutable std::optional<ChatTemplate> template_;
};

}  // namespace llmc
