// How files become documents, and the flags that say so in `llmx prepare`, `train --text`, `eval` and `generate`.
#pragma once

#include <set>
#include <string>

#include "llmc/io/row_input.h"

namespace llmc {

class CommandLine;

// Where a document ends in plain text. An end-of-text token goes before each. A row is always one document.
// kAuto cuts a lone file at its blank lines, as llm.c does, and takes each of several files whole.
enum class DocumentSplit { kAuto, kBlankLine, kLine, kFile };

struct ReadingOptions : InputOptions {
    DocumentSplit split = DocumentSplit::kAuto;
    std::string field = "text";   // of each row
    bool special = false;         // whether special tokens that are spelled in a document become their ids
    std::string chat_template{};  // a file that takes the place of the tokenizer's own
    bool conversations = false;   // rows are read as conversations where they can be, even if they have a text too

    bool wants_conversations() const { return conversations || !chat_template.empty(); }
};

// --format, --encoding, --no-quoting and --skip-bad-rows, for a command that takes only rows.
void declare_input_flags(CommandLine& flags, InputOptions& options);
// Those, and --split, --field, --raw and --special.
void declare_reading_flags(CommandLine& flags, ReadingOptions& options);
// --chat-template and --conversations, for the commands that make training data.
void declare_conversation_flags(CommandLine& flags, ReadingOptions& options);
// The first of declare_reading_flags' that was on the command line, or null.
const char* given_reading_flag(const CommandLine& flags);
// Says which of them did nothing, given the formats of the files that were read.
void note_unused_flags(const InputOptions& options, const std::set<InputFormat>& formats);
void note_unused_flags(const ReadingOptions& options, const std::set<InputFormat>& formats);

}  // namespace llmc
