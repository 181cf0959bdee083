// llm.c's tokenizer file: a header with the count and end-of-text, then a length byte and the bytes of each token.
#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/text/bpe.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

constexpr int kGpt2Tokens = 50257;  // the only size of version 1, whose last token is end-of-text
constexpr size_t kLongestToken = 255;

}  // namespace

Vocabulary read_tokenizer_bin(const std::string& path) {
    const InputFile file(path);
    const Header header = read_header(file, FileKind::kTokenizer, {1, 2});
    const int count = header[2], end_of_text = header[1] == 1 ? kGpt2Tokens - 1 : header[3];
    if (count < 1 || count > kMaxTokens) fail("%s has %d tokens; expected 1 to %d", path.c_str(), count, kMaxTokens);
    if (header[1] == 1 && count != kGpt2Tokens) {
        fail("%s has %d tokens, and version 1 always has %d", path.c_str(), count, kGpt2Tokens);
    }
    if (end_of_text < 0 || end_of_text >= count) {
        fail("%s: end-of-text is id %d, which is not among its %d tokens", path.c_str(), end_of_text, count);
    }
    std::string body(std::min(file.size() - kHeaderBytes, count * (1 + kLongestToken)), '\0');
    file.read_at(kHeaderBytes, body.data(), body.size());

    Vocabulary vocabulary;
    size_t at = 0;
    for (int id = 0; id < count; id++) {
        const size_t length = at < body.size() ? static_cast<unsigned char>(body[at]) : 1;
        if (at + 1 + length > body.size()) fail("%s is cut short: it ends at token %d of %d", path.c_str(), id, count);
        if (length == 0) fail("%s is damaged: token %d is empty", path.c_str(), id);
        vocabulary.tokens.push_back(body.substr(at + 1, length));
        at += 1 + length;
    }
    expect_size(file, kHeaderBytes + at);
    vocabulary.end_of_text = end_of_text;
    vocabulary.added = {{end_of_text}};
    vocabulary.merges = derive_merges(vocabulary);
    return vocabulary;
}

const char* what_bin_cannot_hold(const Vocabulary& vocabulary) {
    const std::vector<std::string>& tokens = vocabulary.tokens;
    const std::vector<AddedToken>& added = vocabulary.added;
    if (vocabulary.sentencepiece) return "byte fallback";
    if (vocabulary.split_patterns != Vocabulary().split_patterns) return "a split pattern other than GPT-2's";
    if (vocabulary.nfc) return "a normaliser";
    if (vocabulary.ignore_merges) return "ignore_merges";
    if (vocabulary.begin_of_text >= 0) return "a begin-of-text token";
    if (vocabulary.end_of_text < 0) return "no end-of-text token";
    if (added.size() != 1 || added[0].id != vocabulary.end_of_text || !added[0].special) {
        return "added tokens other than end-of-text";
    }
    if (std::any_of(tokens.begin(), tokens.end(),
                    [](const auto& t) { return t.empty() || t.size() > kLongestToken; })) {
        return "an unused id or a token of over 255 bytes";
    }
    return derive_merges(vocabulary) == vocabulary.merges ? nullptr : "merges in another order than its ids";
}

void write_tokenizer_bin(const std::string& path, const Vocabulary& vocabulary) {
    std::string body;
    for (const std::string& token : vocabulary.tokens) body.append(1, static_cast<char>(token.size())).append(token);
    OutputFile file(path);
    const auto count = static_cast<int32_t>(vocabulary.tokens.size());
    write_header(file, make_header(FileKind::kTokenizer, 2, {count, vocabulary.end_of_text}));
    file.write(body);
    file.commit();
}

}  // namespace llmc
