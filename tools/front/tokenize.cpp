// `llmx tokenize`: bytes to ids and back, streamed, with nothing normalised on the way.
#include <charconv>

#include "llmc/base/error.h"
#include "llmc/data/ordered_jobs.h"
#include "llmc/io/byte_input.h"
#include "llmc/io/command_line.h"
#include "llmc/io/output_check.h"
#include "llmc/io/standard_streams.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/store/hub_names.h"
#include "llmc/text/encoder.h"
#include "tools/front/commands.h"

namespace llmc {
namespace {

constexpr size_t kJobBytes = 1 << 20;
constexpr size_t kLongestId = 7;  // digits

// Each id after a space.
std::string spell(const std::vector<int>& ids) {
    std::string text(ids.size() * (1 + kLongestId), ' ');
    char* at = text.data();
    for (const int id : ids) at = std::to_chars(at + 1, at + 1 + kLongestId, id).ptr;
    text.resize(at - text.data());
    return text;
}

void encode_stream(ByteInput& input, const Tokenizer& tokenizer, SpecialTokens special, int threads) {
    std::vector<std::optional<Encoder>> encoders(job_slots(threads));
    struct Piece {
        std::string ids;
        int passed_over;  // a special token that was read as plain text, or -1
    };
    bool started = false;
    int passed_over = -1;
    OrderedJobs<Piece> jobs(static_cast<int>(encoders.size()), [&](const Piece& piece) {
        if (!piece.ids.empty()) print(std::string_view(piece.ids).substr(std::exchange(started, true) ? 0 : 1));
        if (passed_over < 0) passed_over = piece.passed_over;
    });
    std::string pending;
    Follows next = Follows::kNothing;
    const auto submit = [&](size_t bytes) {
        jobs.submit(
            bytes, [&, text = pending.substr(0, bytes), follows = std::exchange(next, Follows::kText)](int slot) {
                if (!encoders[slot]) encoders[slot].emplace(tokenizer, special, text.size());
                std::vector<int> ids;
                encoders[slot]->encode(text, ids, follows);
                return Piece{spell(ids), special == SpecialTokens::kAsText ? tokenizer.first_special_in(text) : -1};
            });
        pending.erase(0, bytes);
    };
    const Encoder cutter(tokenizer, SpecialTokens::kRecognise, 0);  // so that no cut hides one from the search
    while (input.read(pending)) {
        while (const auto cut = cutter.find_cut(pending, kJobBytes)) submit(*cut);
    }
    submit(pending.size());
    jobs.finish();
    print("\n");
    tokenizer.note_read_as_text(passed_over, input.name());
}

int parse_id(std::string_view word, const Tokenizer& tokenizer, const std::string& source) {
    int id = -1;
    const auto [stop, problem] = std::from_chars(word.data(), word.data() + word.size(), id);
    if (problem != std::errc() || stop != word.data() + word.size() || id < 0 || id >= tokenizer.vocab_size()) {
        fail("%s: %s is not a token id from 0 to %d%s", source.c_str(), quote(word).c_str(), tokenizer.vocab_size() - 1,
             word.find('\0') != std::string::npos ? "; if the file is UTF-16, save it as UTF-8" : "");
    }
    return id;
}

// Commas and brackets count as spaces, so that a list from Python or JSON can be pasted.
void decode_stream(ByteInput& input, const Tokenizer& tokenizer) {
    constexpr std::string_view kSeparators = " \n\t\r,[]", kByteOrderMark = "\xEF\xBB\xBF";
    constexpr size_t kLongestWordShown = 64;
    std::string block, word, text;
    bool started = false;
    const auto end_word = [&] {
        if (!word.empty() && word != kByteOrderMark) {
            const std::string_view bytes = tokenizer.token_bytes(parse_id(word, tokenizer, input.name()));
            text += std::exchange(started, true) ? bytes : tokenizer.without_prefix_space(bytes);
        }
        word.clear();
    };
    for (; input.read(block); block.clear()) {
        print(std::exchange(text, {}));
        for (const char byte : block) {
            const bool separates = kSeparators.find(byte) != std::string::npos;
            if (separates || word == kByteOrderMark || word.size() > kLongestWordShown) end_word();
            if (!separates) word += byte;
        }
    }
    end_word();
    print(text);
}

}  // namespace

int tokenize_command(const std::vector<std::string>& arguments) {
    std::vector<std::string> files;
    std::string tokenizer_path;
    bool decode = false, special = false;
    int threads = 0;
    CommandLine flags(
        "usage: llmx tokenize --tokenizer NAME [FILE]\n\n"
        "Prints the token ids of FILE, or of stdin, separated by spaces. Every byte is taken as it is.");
    flags.positionals(files, 1);
    flags.text("--tokenizer", "NAME", "llm.c's .bin, a tokenizer.json, a folder that holds one, or a hub name",
               tokenizer_path);
    flags.toggle("--decode", "read ids and print their text", decode);
    flags.toggle("--special", "read <|endoftext|> and its like as those tokens, not as plain text", special);
    flags.integer("--threads", "0 uses every core", threads, 0, 1024);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--tokenizer"});
    if (!flags.parse(arguments)) return 0;
    if (tokenizer_path.empty()) fail("--tokenizer is missing: name a file, a folder, or a model on the hub");

    const Tokenizer tokenizer = Tokenizer::load(locate_tokenizer(tokenizer_path));
    OutputCheck().add_input(files.empty() ? "-" : files[0]);  // or `>> FILE` would never end
    ByteInput input(files.empty() ? "-" : files[0], ByteInput::Unpack::kNo);
    if (decode) {
        decode_stream(input, tokenizer);
    } else {
        encode_stream(input, tokenizer, special ? SpecialTokens::kRecognise : SpecialTokens::kAsText, threads);
    }
    return 0;
}

}  // namespace llmc
