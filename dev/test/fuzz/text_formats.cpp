// Tokenizers, chat templates, JSON, text in its encodings and archives, and a run's logs.
#include <zlib.h>
#include <zstd.h>

#include "dev/test/fuzz/formats.h"
#include "llmc/data/hellaswag.h"
#include "llmc/io/text_input.h"
#include "llmc/io/utf8.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/text/conversation.h"
#include "llmc/text/reply_parser.h"
#include "llmc/text/tokenizer.h"
#include "llmc/watch/history.h"

namespace llmc::test {
namespace {

using namespace std::string_literals;

constexpr size_t kMaxUnpackedBytes = 2 << 20;  // text is streamed, so an archive that holds more shows nothing new
constexpr const char* kRow = R"({"ctx": "a b", "endings": ["b", "ab", "é", "a\ud83d\ude00"], "label": 1})";

// With no bytes but these, so that its files are short. Others are dropped when met.
Tokenizer tiny_tokenizer(std::string_view pattern, bool with_options) {
    Vocabulary vocabulary;
    vocabulary.tokens = {"a", "b", " ", "\n", "1", "\xC3", "\xA9", "ab", " ab", "\xC3\xA9", std::string(kEndOfText)};
    vocabulary.merges = {{0, 1}, {2, 7}, {5, 6}};
    vocabulary.end_of_text = 10;
    vocabulary.added = {{10}};
    vocabulary.split_patterns = {std::string(pattern)};
    vocabulary.drops_unknown_bytes = true;
    if (with_options) {
        vocabulary.tokens.emplace_back("<b>");
        vocabulary.added.push_back({11, false, true, true, true});
        vocabulary.split_patterns.emplace(vocabulary.split_patterns.begin(), kDigitPattern);
        vocabulary.begin_of_text = 10;
        vocabulary.ignore_merges = true;
    }
    return {vocabulary, "tiny"};
}

Tokenizer tiny_sentencepiece(bool by_normalizer) {
    Vocabulary vocabulary;
    vocabulary.tokens = {"a", "b", " ", "ab", " ab", "<b>"};
    vocabulary.merges = {{0, 1}, {2, 3}};
    vocabulary.added = {{5, false, true}};
    vocabulary.sentencepiece = {SentencePiece::Prefix::kAlways, by_normalizer};
    for (int byte = 0; byte < 256; byte++) {
        vocabulary.sentencepiece->byte_ids[byte] = static_cast<int>(vocabulary.tokens.size());
        vocabulary.tokens.emplace_back(1, static_cast<char>(byte));
    }
    return {vocabulary, "tiny"};
}

void write_sample(const TempDir& dir) { write_bytes(dir / "sample.txt", "ab ab  é1111\n\n <b> b"); }

void use_tokenizer(const TempDir& dir, const std::string& path) {
    const Tokenizer tokenizer = Tokenizer::load(path);
    const std::string sample = read_bytes(dir / "sample.txt");
    for (const SpecialTokens special : {SpecialTokens::kRecognise, SpecialTokens::kAsText}) {
        for (const int id : tokenizer.encode(sample, special)) {
            require(id >= 0 && id < tokenizer.vocab_size() && !tokenizer.token_bytes(id).empty(), "an id is a token");
        }
    }
}

void write_tokenizer_bins(const TempDir& dir, const KeepExample& keep) {
    tiny_tokenizer(kGpt2Pattern, false).save_bin(dir / "tokens.bin");
    write_bytes(dir / "sample.txt", "ab ab  é1111\n\n b");
    keep();
}

void write_tokenizer_jsons(const TempDir& dir, const KeepExample& keep) {
    write_sample(dir);
    for (const Tokenizer& tokenizer :
         {tiny_tokenizer(kGpt2Pattern, false), tiny_tokenizer(kLlama3Pattern, true),
          tiny_tokenizer(kQwen2Pattern, true), tiny_sentencepiece(false), tiny_sentencepiece(true)}) {
        tokenizer.save(dir / "whole");
        const std::string path = dir / "whole/tokenizer.json";
        write_bytes(path, Json::load(path).dump());
        keep();
    }
}

void write_merges(const TempDir& dir, const KeepExample& keep) {
    write_sample(dir);
    write_bytes(dir / "vocab.json", R"({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "Ġab": 4, "<|endoftext|>": 5})");
    write_bytes(dir / "merges.txt", "#version: 0.2\na b\nĠ ab\n");
    write_bytes(dir / "tokenizer_config.json", R"({"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true,
        "bos_token": {"content": "<b>"}, "added_tokens_decoder": {"6": {"content": "<b>", "special": true}}})");
    keep();
}

void write_jsons(const TempDir& dir, const KeepExample& keep) {
    for (const char* text : {kRow, R"([null, true, -1.5e-7, 18446744073709551615, {"": {"\u0000\n": []}}])"}) {
        write_bytes(dir / "value.json", text);
        keep();
    }
}

void read_json(const TempDir& dir) {
    const std::string written = Json::load(dir / "value.json").dump();
    require(Json::parse(written, "what was written").dump() == written, "JSON reads back as written: " + written);
}

void write_logs(const TempDir& dir, const KeepExample& keep) {
    for (const char* text : {"s:0 tel:10.9\ns:0 trl:11.0 lr:0.0001 norm:15.2\ns:1 trl:9.5\ns:2 eval:0.25\n",
                             R"({"kind": "start", "step": 0, "settings": {"a": "b"}}
                                {"kind": "train", "step": 1, "tokens": 8, "seconds": 0.5, "loss": null, "lr": 1e-3}
                                {"kind": "sample", "step": 1, "text": "a"}
                                {"kind": "val", "step": 1, "val_loss": 3})"}) {
        write_bytes(dir / "run.log", text);
        keep();
    }
}

void write_texts(const TempDir& dir, const KeepExample& keep) {
    const std::string path = dir / "text", row = kRow + "\r\n\n"s;
    std::string packed(ZSTD_compressBound(row.size()), '\0'), wide = "\xFF\xFE";
    packed.resize(ZSTD_compress(packed.data(), packed.size(), row.data(), row.size(), 1));
    for (const char byte : row) wide += {byte, '\0'};
    for (const std::string& bytes : {row, "\xEF\xBB\xBF" + row, wide, packed + packed, "[" + row + "," + row + "]"}) {
        write_bytes(path, bytes);
        keep();
    }
    gzFile file = gzopen(path.c_str(), "wb");
    gzputs(file, row.c_str());
    gzclose(file);
    keep();
}

// False if it stopped before the end.
bool read_start(const TempDir& dir, const TextOptions& options) {
    TextInput input(dir / "text", options);
    std::string text;
    while (text.size() < kMaxUnpackedBytes && input.read(text)) continue;
    require(valid_utf8_length(text) == text.size() && text.find('\r') == std::string::npos, "text comes out clean");
    return text.size() < kMaxUnpackedBytes;
}

void read_rows(const TempDir& dir) {
    static const Tokenizer tokenizer = tiny_tokenizer(kGpt2Pattern, false);
    if (read_start(dir, {})) read_hellaswag(dir / "text", tokenizer);
}

void write_templates(const TempDir& dir, const KeepExample& keep) {
    for (const char* source : {
             R"({% for m in messages if m.role != 'x' %}
    {{- '<' + m['role'] ~ loop.index0 }}{% generation %}{{ m.content | trim }}{% endgeneration %}{# c -#}
    {% if loop.last and not loop.first %}{% break %}{% elif m is mapping %}{{ loop.nextitem }}{% endif +%}
{% else %}{{ raise_exception("none") }}{% endfor %}<|endoftext|>)",
             R"({% macro f(n, s='é\n\x41') %}{{ f(n - 1) if n > 0 else s[::-1] * 2 }}{% endmacro %}{{ f(2) }}
{% set n = namespace(a=[1, 2.5e3, none]) %}{% set n.a = n.a + [(7 // -2 % 3 ** 2, {'k': true})] %}
{% set t | upper %}{{ n.a | tojson(indent=1, sort_keys=true) }}{% endset %}{{ t | indent(2) | e }})",
             R"({% set s = messages[0].content %}{{ s.split() + s.rsplit('b', 1) + s.splitlines() }}
{{ '{}{a}'.format(s.strip('a').title(), a=s.replace('', '-').find('é')) }}{{ s.startswith(('a', 'b')) }}
{% for k, v in dict(b='2', a=1) | dictsort %}{{ v | int + v | float | abs }}{% endfor %})",
             R"({{ messages | selectattr('role', 'in', ['user']) | map(attribute='content') | map('length') | sum }}
{{ range(9, 0, -2) | reject('odd') | unique | sort(true) | reverse | join(',') | default('a', true) }}
{{ [3, 1] | min }}{{ tools is none or 1 < 2 <= 3 }}{{ strftime_now('%%') | safe + '<' }}{{ {}.get(1) }})",
         }) {
        write_bytes(dir / "chat.jinja", source);
        keep();
    }
}

void render_template(const TempDir& dir) {
    static const Tokenizer tokenizer = tiny_tokenizer(kGpt2Pattern, true);
    static const Conversation conversation{Json::parse(
        R"([{"role": "user", "content": "ab é\n<|endoftext|> <b>"}, {"role": "assistant", "content": " b"}])", "chat")};
    const ChatTemplate chat(tokenizer, dir / "chat.jinja");
    // A five-hundredth of the real limits, so that the fuzzer meets them often, and its own catch what they miss.
    const jinja::Text prompt = chat.render(conversation, {20'000, 32 << 10});
    require(prompt.marks.size() == prompt.size(), "each byte of a prompt has its marks");
    require(valid_utf8_length(prompt.bytes) == prompt.size(), "a prompt is UTF-8");
    chat.encode(prompt);
}

void write_conversation(const TempDir& dir, const KeepExample& keep) {
    write_bytes(dir / "chat.json", R"({"messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}]},
{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}], "chat_template_kwargs": {"a": 1},
"tools": [{"function": {"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}}]})");
    for (const char* reply :
         {"<think> a </think><tool_call><function=f><parameter=s>1</parameter></function></tool_call>",
          R"(a <tool_call>{"name": "f", "arguments": {}}</tool_call>)", R"(<|python_tag|>{"name": "f"})"}) {
        write_bytes(dir / "reply.txt", reply);
        keep();
    }
}

void read_conversation_and_reply(const TempDir& dir) {
    const Conversation conversation = read_conversation_file(dir / "chat.json");
    const ReplyPart reply =
        ReplyParser(conversation.tools, false).push(to_valid_utf8(read_bytes(dir / "reply.txt")), true);
    require(valid_utf8_length(reply.content) == reply.content.size(), "a reply is cut between characters");
}

}  // namespace

std::vector<Format> text_formats() {
    using Dir = const TempDir&;
    return {
        {"tokenizer",
         {"tokens.bin", "sample.txt"},
         write_tokenizer_bins,
         [](Dir dir) { use_tokenizer(dir, dir / "tokens.bin"); }},
        {"tokenizer",
         {"whole/tokenizer.json", "whole/tokenizer_config.json", "sample.txt"},
         write_tokenizer_jsons,
         [](Dir dir) { use_tokenizer(dir, dir / "whole"); }},
        {"tokenizer",
         {"vocab.json", "merges.txt", "tokenizer_config.json", "sample.txt"},
         write_merges,
         [](Dir dir) { use_tokenizer(dir, dir.path()); }},
        {"chat", {"chat.jinja"}, write_templates, render_template},
        {"chat", {"chat.json", "reply.txt"}, write_conversation, read_conversation_and_reply},
        {"json", {"value.json"}, write_jsons, read_json},
        {"text", {"text"}, write_texts, read_rows},
        {"text", {"text"}, write_texts, [](Dir dir) { read_start(dir, {"windows-1252"}); }},
        {"text", {"run.log"}, write_logs, [](Dir dir) { read_history(dir / "run.log", 8); }},
    };
}

}  // namespace llmc::test
