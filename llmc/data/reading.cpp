#include "llmc/data/reading.h"

#include "llmc/base/notice.h"
#include "llmc/io/command_line.h"

namespace llmc {
namespace {

bool has_rows(const std::set<InputFormat>& formats) { return formats.size() > formats.count(InputFormat::kText); }

void note_unused(const char* flag, const char* needed) {
    notice("note: %s does nothing, as no input is %s; --format says what a file holds if its name does not", flag,
           needed);
}

}  // namespace

void declare_input_flags(CommandLine& flags, InputOptions& options) {
    flags.choice("--format", "what the files hold; auto goes by their extensions", options.format,
                 {{"auto", InputFormat::kByName},
                  {"text", InputFormat::kText},
                  {"jsonl", InputFormat::kJson},
                  {"json", InputFormat::kJson},
                  {"csv", InputFormat::kCsv},
                  {"tsv", InputFormat::kCsv},
                  {"parquet", InputFormat::kParquet},
                  {"arrow", InputFormat::kArrow}});
    flags.text("--encoding", "NAME", "such as windows-1252, for text that is not UTF-8 and has no byte-order mark",
               options.text.encoding);
    flags.toggle("--no-quoting", "in CSV and TSV, quotation marks are ordinary characters", options.no_quoting);
    flags.toggle("--skip-bad-rows", "leave out the rows that cannot be used, and count them", options.skip_bad_rows);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--format", "--encoding"});
}

void declare_reading_flags(CommandLine& flags, ReadingOptions& options) {
    declare_input_flags(flags, options);
    flags.choice("--split", "where plain text's documents end; auto is blank-line when training on one file, else file",
                 options.split,
                 {{"auto", DocumentSplit::kAuto},
                  {"blank-line", DocumentSplit::kBlankLine},
                  {"line", DocumentSplit::kLine},
                  {"file", DocumentSplit::kFile}});
    flags.text("--field", "NAME", "the field or column of a row that holds the text", options.field);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--field"});
    flags.toggle("--raw", "keep every byte: no decoding, and no change to line ends", options.text.raw);
    flags.toggle("--special", "read <|endoftext|> and its like as those tokens, not as plain text", options.special);
}

void declare_conversation_flags(CommandLine& flags, ReadingOptions& options) {
    flags.text("--chat-template", "FILE", "the Jinja that renders conversations; the trained model keeps it",
               options.chat_template);
    flags.toggle("--conversations", "take a row's conversation before its text, and pairs of strings as turns",
                 options.conversations);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--chat-template"});
}

const char* given_reading_flag(const CommandLine& flags) {
    for (const char* flag :
         {"--split", "--format", "--field", "--encoding", "--raw", "--special", "--no-quoting", "--skip-bad-rows"}) {
        if (flags.given(flag)) return flag;
    }
    return nullptr;
}

void note_unused_flags(const InputOptions& options, const std::set<InputFormat>& formats) {
    const bool decoded = formats.size() > formats.count(InputFormat::kParquet) + formats.count(InputFormat::kArrow);
    if (!options.text.encoding.empty() && !decoded) note_unused("--encoding", "text, JSON or CSV");
    if (options.no_quoting && formats.count(InputFormat::kCsv) == 0) note_unused("--no-quoting", "CSV or TSV");
    if (options.skip_bad_rows && !has_rows(formats)) note_unused("--skip-bad-rows", "a file of rows");
}

void note_unused_flags(const ReadingOptions& options, const std::set<InputFormat>& formats) {
    note_unused_flags(static_cast<const InputOptions&>(options), formats);
    if (options.field != ReadingOptions().field && !has_rows(formats)) note_unused("--field", "a file of rows");
    if (options.split != DocumentSplit::kAuto && formats.count(InputFormat::kText) == 0) {
        note_unused("--split", "plain text");
    }
}

}  // namespace llmc
