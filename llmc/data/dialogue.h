// The rows of a data set that hold conversations or preferences, in the forms that docs/fine-tuning.md lists.
#pragma once

#include <string>
#include <vector>

#include "llmc/data/reading.h"
#include "llmc/text/chat_template.h"

namespace llmc {

// A conversation, and which of its messages are to be learned.
struct Dialogue {
    Conversation conversation;
    std::vector<bool> trained;  // of each message; only the assistant's can be
};

// The columns of a table that such rows are made of.
const std::vector<std::string>& dialogue_columns();

// Whether this row is one of them. Its text, or a prompt and a completion that are strings, come first, unless the
// options ask for conversations.
bool is_dialogue(const Json& row, const ReadingOptions& options);
// Whether it is a preference between two strings that no template is to be applied to.
bool is_plain_preference(const Json& row, const ReadingOptions& options);

// One dialogue, or the chosen and then the rejected. A bad row is an Error that names the field.
std::vector<Dialogue> read_dialogues(const Json& row, const ReadingOptions& options);

}  // namespace llmc
