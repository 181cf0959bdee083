#include "llmc/data/reading.h"

#include "llmc/io/command_line.h"

namespace llmc {

void declare_reading_flags(CommandLine& flags, ReadingOptions& options) {
    flags.choice("--split", "where plain text's documents end; auto is blank-line for one file, and file for several",
                 options.split,
                 {{"auto", DocumentSplit::kAuto},
                  {"blank-line", DocumentSplit::kBlankLine},
                  {"line", DocumentSplit::kLine},
                  {"file", DocumentSplit::kFile}});
    flags.choice("--format", "auto takes .jsonl, .ndjson and .json for JSON Lines", options.format,
                 {{"auto", InputFormat::kByName}, {"text", InputFormat::kText}, {"jsonl", InputFormat::kJsonLines}});
    flags.text("--field", "NAME", "the field of JSON Lines that holds the text", options.field);
    flags.text("--encoding", "NAME", "such as windows-1252, for text that is not UTF-8 and has no byte-order mark",
               options.text.encoding);
    flags.toggle("--raw", "keep every byte: no decoding, and no change to line ends", options.text.raw);
    flags.toggle("--special", "read <|endoftext|> and its like as those tokens, not as plain text", options.special);
}

const char* given_reading_flag(const CommandLine& flags) {
    for (const char* flag : {"--split", "--format", "--field", "--encoding", "--raw", "--special"}) {
        if (flags.given(flag)) return flag;
    }
    return nullptr;
}

}  // namespace llmc
