// How files become documents, and the flags that say so in `llmx prepare` and `llmx train --text`.
#pragma once

#include <string>

#include "llmc/io/text_input.h"

namespace llmc {

class CommandLine;

// Where a document ends in plain text. An end-of-text token goes before each. A JSON Lines row is always one document.
// kAuto cuts a lone file at its blank lines, as llm.c does, and takes each of several files whole.
enum class DocumentSplit { kAuto, kBlankLine, kLine, kFile };

struct ReadingOptions {
    DocumentSplit split = DocumentSplit::kAuto;
    InputFormat format = InputFormat::kByName;
    std::string field = "text";  // of each JSON Lines row
    TextOptions text;
    bool special = false;  // whether special tokens that are spelled in a document become their ids
};

void declare_reading_flags(CommandLine& flags, ReadingOptions& options);
// The first of those flags that was on the command line, or null.
const char* given_reading_flag(const CommandLine& flags);

}  // namespace llmc
