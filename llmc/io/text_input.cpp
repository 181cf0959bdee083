#include "llmc/io/text_input.h"

#include <iconv.h>
#include <strings.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <utility>

#include "llmc/io/byte_input.h"
#include "llmc/io/notice.h"
#include "llmc/io/signature.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

using namespace std::string_view_literals;

constexpr size_t kSniffedBytes = 4096;

struct ByteOrderMark {
    std::string_view bytes;
    const char* encoding;
};
constexpr ByteOrderMark kByteOrderMarks[] = {
    {"\xEF\xBB\xBF", "UTF-8"}, {"\xFF\xFE\0\0"sv, "UTF-32LE"}, {"\0\0\xFE\xFF"sv, "UTF-32BE"},
    {"\xFF\xFE", "UTF-16LE"},  {"\xFE\xFF", "UTF-16BE"},
};

int64_t count_lines(std::string_view text) {
    int64_t lines = 0;
    for (size_t at = text.find('\n'); at != std::string::npos; at = text.find('\n', at + 1)) lines++;
    return lines;
}

// A stray zero byte is kept as text. UTF-16 has many, and an image has them among bytes that are not UTF-8.
bool looks_binary(std::string_view start) {
    const size_t zeros = std::count(start.begin(), start.end(), '\0');
    return zeros * 8 > start.size() || (zeros > 0 && valid_utf8_length(start) + 3 < start.size());
}

// Text in another encoding is seldom valid UTF-8 by chance, unless it is all ASCII.
bool is_utf8_beyond_ascii(std::string_view start) {
    const std::string_view whole = start.substr(0, valid_utf8_length(start));
    const bool at_most_cut = whole.size() == start.size() ||
                             decode_utf8(&start[whole.size()], start.data() + start.size()).code == kUnfinishedUtf8;
    return at_most_cut && std::any_of(whole.begin(), whole.end(), is_utf8_continuation);
}

// From an encoding to UTF-8.
class Transcoder {
  public:
    explicit Transcoder(const std::string& encoding) {
        if (encoding == "UTF-8") return;
        converter_ = ::iconv_open("UTF-8", encoding.c_str());
        if (reinterpret_cast<intptr_t>(converter_) == -1) {
            fail("--encoding %s is not known; `iconv -l` lists the names", encoding.c_str());
        }
    }
    ~Transcoder() {
        if (converter_) ::iconv_close(converter_);
    }
    Transcoder(const Transcoder&) = delete;
    Transcoder& operator=(const Transcoder&) = delete;

    // Moves whole characters from the front of `bytes` to `text`. False if what is left cannot start one.
    bool decode(std::string& bytes, std::string& text) {
        if (!converter_) {
            const size_t whole = valid_utf8_length(bytes);
            text.append(bytes, 0, whole);
            bytes.erase(0, whole);
            return bytes.empty() || decode_utf8(bytes.data(), bytes.data() + bytes.size()).code == kUnfinishedUtf8;
        }
        char* from = bytes.data();
        size_t left = bytes.size();
        int cause = E2BIG;
        while (cause == E2BIG) {
            char block[1 << 14], *to = block;
            size_t room = sizeof block;
            cause = ::iconv(converter_, &from, &left, &to, &room) == static_cast<size_t>(-1) ? errno : 0;
            text.append(block, to);
        }
        bytes.erase(0, bytes.size() - left);
        return cause != EILSEQ;
    }

    // Some encodings hold a letter back in case an accent follows.
    void flush(std::string& text) {
        char block[64], *to = block;
        size_t room = sizeof block;
        if (converter_) ::iconv(converter_, nullptr, nullptr, &to, &room);
        text.append(block, to);
    }

  private:
    iconv_t converter_ = nullptr;
};

}  // namespace

struct TextInput::State {
    ByteInput input;
    TextOptions options;
    std::string undecoded;
    std::unique_ptr<Transcoder> decoder;
    bool after_return = false;
    int64_t line = 1;

    State(const std::string& path, TextOptions options)
        : input(path, ByteInput::Unpack::kYes), options(std::move(options)) {
        if (this->options.raw && !this->options.encoding.empty())
            fail("--raw does no decoding, so it cannot go with --encoding");
    }

    void choose_decoder() {
        const char* name = input.name().c_str();
        bool has_mark = false;
        for (const ByteOrderMark& mark : kByteOrderMarks) {
            if (!starts_with(undecoded, mark.bytes)) continue;
            undecoded.erase(0, mark.bytes.size());
            options.encoding = mark.encoding;
            has_mark = true;
            break;
        }
        if (const char* kind = foreign_format(undecoded)) {
            throw NotText(format("%s is %s, not text; unpack or convert it first", name, kind));
        }
        if (options.encoding.empty()) {
            if (looks_binary(std::string_view(undecoded).substr(0, kSniffedBytes))) {
                throw NotText(
                    format("%s has zero bytes, so it is not UTF-8 text; if it is UTF-16 with no byte-order mark, "
                           "give --encoding utf-16le",
                           name));
            }
            options.encoding = "UTF-8";
        }
        decoder = std::make_unique<Transcoder>(options.encoding);
        const bool means_utf8 =
            !::strcasecmp(options.encoding.c_str(), "UTF-8") || !::strcasecmp(options.encoding.c_str(), "UTF8");
        if (!means_utf8 && !has_mark && is_utf8_beyond_ascii(undecoded)) {
            notice("note: %s looks like UTF-8, and --encoding %s will garble it; save all the inputs in one encoding",
                   name, options.encoding.c_str());
        }
    }

    // In place, from `start` on.
    void unify_line_ends(std::string& text, size_t start) {
        if (!after_return && text.find('\r', start) == std::string::npos) return;
        size_t kept = start;
        for (size_t at = start; at < text.size(); at++) {
            const char byte = text[at];
            if (byte != '\n' || !after_return) text[kept++] = byte == '\r' ? '\n' : byte;
            after_return = byte == '\r';
        }
        text.resize(kept);
    }

    bool read(std::string& text) {
        const size_t start = text.size();
        for (bool more = true; more && text.size() == start;) {
            more = input.read(undecoded);
            if (!decoder) choose_decoder();
            const bool decoded = decoder->decode(undecoded, text);
            if (!more) decoder->flush(text);
            unify_line_ends(text, start);
            line += count_lines(std::string_view(text).substr(start));
            if (decoded && (more || undecoded.empty())) continue;
            fail("%s line %" PRId64
                 " is not %s (byte 0x%02X); save it as UTF-8, or name its encoding, as in "
                 "--encoding windows-1252",
                 input.name().c_str(), line, options.encoding.c_str(), static_cast<unsigned char>(undecoded[0]));
        }
        return text.size() > start;
    }
};

TextInput::TextInput(const std::string& path, const TextOptions& options) : state_(new State(path, options)) {}
TextInput::~TextInput() = default;

bool TextInput::read(std::string& text) { return state_->options.raw ? state_->input.read(text) : state_->read(text); }
const std::string& TextInput::name() const { return state_->input.name(); }
uint64_t TextInput::file_position() const { return state_->input.file_position(); }

std::string read_text(const std::string& path, const TextOptions& options) {
    TextInput input(path, options);
    std::string text;
    while (input.read(text)) continue;
    return text;
}

void JsonLines::for_each_row(const std::function<void(const Json& row)>& visit) const {
    int64_t number = first_line;
    for (size_t start = 0; start < text.size(); number++) {
        const size_t end = std::min(text.find('\n', start), text.size());
        const std::string_view line = std::string_view(text).substr(start, end - start);
        start = end + 1;
        const size_t first = line.find_first_not_of(" \t\r");
        if (first == std::string::npos) continue;
        const size_t length = line.find_last_not_of(" \t\r") + 1 - first;
        const std::string source = name + " line " + std::to_string(number);
        if (length == 1 && (line[first] == '[' || line[first] == '{')) {
            fail("%s opens JSON that spans lines, and JSON Lines has one object to a line; `jq -c '%s'` converts it",
                 source.c_str(), line[first] == '[' ? ".[]" : ".");
        }
        visit(Json::parse(line, source));
    }
}

bool JsonLinesInput::read(JsonLines& lines) {
    lines = {input_.name(), std::exchange(unfinished_line_, {}), next_line_};
    std::string& text = lines.text;
    for (size_t searched = text.size(); input_.read(text); searched = text.size()) {
        if (text.find('\n', searched) != std::string::npos) {
            const size_t whole = text.rfind('\n') + 1;
            unfinished_line_ = text.substr(whole);
            text.resize(whole);
            break;
        }
        if (text.size() > kMaxJsonBytes) {
            fail("%s line %" PRId64 " is over the limit of 256 MiB for JSON", lines.name.c_str(), next_line_);
        }
    }
    next_line_ += count_lines(text);
    return !text.empty();
}

void read_json_lines(const std::string& path, const std::function<void(const Json& row)>& visit,
                     const TextOptions& options) {
    JsonLinesInput input(path, options);
    for (JsonLines lines; input.read(lines);) lines.for_each_row(visit);
}

}  // namespace llmc
