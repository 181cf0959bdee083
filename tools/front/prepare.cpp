// `llmx prepare`: text to token shards, and HellaSwag to llm.c's eval file.
#include "llmc/data/prepare.h"

#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/data/hellaswag.h"
#include "llmc/data/packed_rows.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/formats/shard.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/io/output_check.h"
#include "llmc/io/progress.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/store/hub_names.h"
#include "tools/front/commands.h"

namespace llmc {
namespace {

constexpr const char* kUsage =
    "usage: llmx prepare INPUT... --out DIR (--tokenizer NAME | --vocab-size N)\n"
    "       llmx prepare --hellaswag FILE --out DIR --tokenizer NAME\n\n"
    "Turns text into DIR/train_*.bin and DIR/val_*.bin, and saves the tokenizer beside them.\n"
    "An INPUT is a file of text, JSON, CSV, TSV, Parquet or Arrow; a folder, zip or tar of those; or - for stdin.\n"
    "A file may be compressed with gzip, zstd, xz or bzip2.";

void declare_flags(CommandLine& flags, PrepareOptions& options, std::string& hellaswag, int& shown) {
    flags.positionals(options.inputs);
    flags.text("--out -o", "DIR", "where to write; what an earlier prepare left there is replaced", options.out);
    flags.text("--tokenizer", "NAME", "llm.c's .bin, a tokenizer.json, a folder that holds one, or a hub name",
               options.tokenizer);
    flags.custom("--vocab-size", "N", "train a tokenizer of N tokens on the text instead", "",
                 [&](const auto& flag, const auto& value) {
                     options.vocab_size = static_cast<int>(parse_integer(flag, value, kMinVocabSize, kMaxTokens));
                 });
    flags.custom("--val-text", "INPUT", "the text for validation, so that none is held out; may be repeated", "",
                 [&](const auto&, const auto& value) { options.val_inputs.push_back(value); });
    flags.text("--hellaswag", "FILE", "write DIR/hellaswag_val.bin from HellaSwag's rows", hellaswag);

    flags.section("Reading");
    declare_reading_flags(flags, options);
    declare_conversation_flags(flags, options);
    flags.integer("--show", "print this many examples, with the trained tokens in ⟦ ⟧", shown, 0);

    flags.section("Writing");
    flags.custom(
        "--val-tokens", "N", "tokens held out for validation, from every file", "by the size of the text",
        [&](const auto& flag, const auto& value) { options.val_tokens = parse_integer(flag, value, 0, INT64_MAX); });
    flags.integer("--shard-tokens", "tokens in each shard", options.shard_tokens, 1, kMaxShardTokens);
    flags.integer("--threads", "0 uses every core; the output is the same", options.threads, 0, 1024);
}

bool input_is_hellaswag(const PrepareOptions& options) {
    return options.inputs.size() == 1 && is_hellaswag(options.inputs[0], options, options.field);
}

void print_shards(const char* split, int64_t tokens, const std::vector<std::string>& paths, const std::string& out) {
    std::string files = paths.empty() ? "no file" : paths[0];
    if (paths.size() > 1) files = format("%zu files, %s_*.bin", paths.size(), join_path(out, split).c_str());
    std::printf("%-10s %s tokens in %s\n", split, format_count(tokens).c_str(), printable(files).c_str());
}

void print_summary(const Prepared& result, const std::string& out) {
    std::printf("%-10s %s in %s document%s\n", "text", format_bytes(result.text_bytes).c_str(),
                format_count(result.documents).c_str(), result.documents == 1 ? "" : "s");
    if (result.pairs > 0) {
        std::printf("%-10s %s prompts with completions; the longest has %s tokens\n", "pairs",
                    format_count(result.pairs).c_str(), format_count(result.longest_pair).c_str());
    }
    if (const int64_t count = result.conversations + result.preferences; count > 0) {
        std::printf("%-10s %s %s; the longest has %s tokens\n", "examples", format_count(count).c_str(),
                    result.preferences > 0 ? "preference pairs" : "conversations",
                    format_count(result.longest_pair).c_str());
    }
    std::printf("%-10s %s tokens in %s\n", "tokenizer", format_count(result.vocab_size).c_str(),
                printable(result.tokenizer).c_str());
    print_shards("train", result.train_tokens, result.train_shards, out);
    print_shards("val", result.val_tokens, result.val_shards, out);
}

// Read back from the shards, so this is what training will see.
void show_examples(const Prepared& result, int count) {
    const Tokenizer tokenizer = Tokenizer::load(result.tokenizer);
    int shown = 0;
    const auto show = [&](const Example& example) {
        std::string text;
        bool open = false;
        for (size_t i = 0; i < example.ids.size(); i++) {
            const int id = example.ids[i];
            const bool trained = i > 0 && !is_prompt(id);
            if (std::exchange(open, trained) != trained) text += trained ? "⟦" : "⟧";
            const bool ends_chosen = example.is_preference && !is_in_conversation(id);
            text += ends_chosen ? "\n--- is preferred to\n" : tokenizer.token_bytes(without_mark(id));
        }
        std::printf("--- example %d, %zu tokens\n%s\n", ++shown, example.ids.size(),
                    to_valid_utf8(text + (open ? "⟧" : ""), Controls::kEscape).c_str());
        return shown < count;
    };
    for (const std::string& path : result.train_shards) {
        if (shown < count) for_each_example(ShardReader(path), show, tokenizer.end_of_text());
    }
}

void write_hellaswag(const std::string& rows, const PrepareOptions& options, const std::string& path) {
    if (options.out.empty()) fail("--out is missing: name a folder for hellaswag_val.bin");
    if (options.tokenizer.empty())
        fail("--tokenizer is missing: HellaSwag needs the tokenizer of the model that it scores");
    const std::vector<EvalExample> examples = read_hellaswag(rows, Tokenizer::load(options.tokenizer), options);
    make_directories(options.out);
    write_eval_file(path, examples);
    std::printf("%-10s %s examples in %s\n", "hellaswag", format_count(static_cast<int64_t>(examples.size())).c_str(),
                printable(path).c_str());
}

// Returns where to write it.
std::string check_hellaswag_output(const std::string& rows, const PrepareOptions& options, const std::string& path) {
    OutputCheck check;
    check.add_input(rows);
    for (const std::string& input : options.inputs) check.add_input(input);
    for (const std::string& input : options.val_inputs) check.add_input(input);
    return check.file("--out", path, [](const std::string& held) { return is_file_of_kind(held, FileKind::kEval); });
}

}  // namespace

int prepare_command(const std::vector<std::string>& arguments) {
    PrepareOptions options;
    std::string hellaswag;
    int shown = 0;
    CommandLine flags(kUsage);
    declare_flags(flags, options, hellaswag, shown);
    flags.on_repeat(CommandLine::Repeat::kAdds, {"--val-text"});
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--tokenizer", "--hellaswag"});
    if (!flags.parse(arguments)) return 0;
    options.tokenizer = locate_tokenizer(options.tokenizer);
    if (hellaswag.empty() && input_is_hellaswag(options)) hellaswag = std::exchange(options.inputs, {})[0];

    std::string eval_path = join_path(options.out, "hellaswag_val.bin");
    if (!hellaswag.empty() && !options.out.empty()) eval_path = check_hellaswag_output(hellaswag, options, eval_path);
    const bool has_text = hellaswag.empty() || !options.inputs.empty() || !options.val_inputs.empty();
    for (const char* flag : {"--vocab-size", "--split", "--field", "--val-tokens", "--shard-tokens"}) {
        if (!has_text && flags.given(flag) && !options.tokenizer.empty())
            fail("%s is for text, and %s is read as HellaSwag", flag, hellaswag.c_str());
    }
    if (has_text) {
        const Prepared result = prepare(options);
        print_summary(result, options.out);
        if (shown > 0) show_examples(result, shown);
        options.tokenizer = result.tokenizer;
    }
    if (!hellaswag.empty()) {
        write_hellaswag(hellaswag, options, eval_path);
    } else if (path_exists(eval_path)) {
        notice("note: %s is from before; if the tokenizer has changed, make it again with --hellaswag",
               eval_path.c_str());
    }
    return 0;
}

}  // namespace llmc
