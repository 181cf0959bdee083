#include "llmc/io/text_input.h"

#include <iconv.h>
#include <strings.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "llmc/base/notice.h"
#include "llmc/io/byte_input.h"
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

// A stray zero byte is kept as text. UTF-16 that is read as another encoding has many. An image has them among bytes
// that are not UTF-8, and in any other encoding those fail to decode or give control characters: a tenth of random
// bytes do.
bool looks_binary(std::string start, const std::string& encoding) {
    const bool zero_and_not_utf8 = start.find('\0') != std::string::npos && valid_utf8_length(start) + 3 < start.size();
    std::string text;
    const bool decodes = Transcoder(encoding).decode(start, text);
    text += start;
    const size_t zeros = std::count(text.begin(), text.end(), '\0');
    const size_t controls = std::count_if(text.begin(), text.end(), [](unsigned char byte) {
        return byte < '\a' || (byte > '\r' && byte < ' ' && byte != '\x1b');
    });
    return zeros * 8 > text.size() || (zero_and_not_utf8 && (!decodes || controls * 32 > text.size()));
}

}  // namespace

struct TextInput::State {
    std::unique_ptr<ByteInput> own_input;
    ByteInput& input;
    TextOptions options;
    InvalidUtf8 invalid;
    std::string undecoded;
    std::unique_ptr<Transcoder> decoder;
    bool after_return = false;
    int64_t line = 1;

    State(ByteInput& input, TextOptions options, InvalidUtf8 invalid)
        : input(input), options(std::move(options)), invalid(invalid) {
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
        refuse_other_format(input.name(), undecoded, "text");
        const bool is_named = !options.encoding.empty();
        const bool means_utf8 = !is_named || !::strcasecmp(options.encoding.c_str(), "UTF-8") ||
                                !::strcasecmp(options.encoding.c_str(), "UTF8");
        if (means_utf8) options.encoding = "UTF-8";
        if (!has_mark && looks_binary(undecoded.substr(0, kSniffedBytes), options.encoding)) {
            throw NotText(
                format("%s has zero bytes, so it is not %s text%s", name, options.encoding.c_str(),
                       is_named ? "" : "; if it is UTF-16 with no byte-order mark, give --encoding utf-16le"));
        }
        decoder = std::make_unique<Transcoder>(options.encoding);
        if (!means_utf8) invalid = InvalidUtf8::kRefuse;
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
            if (invalid == InvalidUtf8::kKeep) text += std::exchange(undecoded, {});
            const bool decoded = decoder->decode(undecoded, text);
            if (!more) decoder->flush(text);
            unify_line_ends(text, start);
            line += count_lines(std::string_view(text).substr(start));
            if (decoded && (more || undecoded.empty())) continue;
            refuse_undecodable(input.name() + " line " + std::to_string(line), options.encoding, undecoded[0]);
        }
        return text.size() > start;
    }
};

TextInput::TextInput(const std::string& path, const TextOptions& options) {
    auto bytes = std::make_unique<ByteInput>(path, ByteInput::Unpack::kYes);
    state_ = std::make_unique<State>(*bytes, options, InvalidUtf8::kRefuse);
    state_->own_input = std::move(bytes);
}

TextInput::TextInput(ByteInput& bytes, const TextOptions& options, InvalidUtf8 invalid)
    : state_(new State(bytes, options, invalid)) {}

TextInput::~TextInput() = default;

bool TextInput::read(std::string& text) { return state_->options.raw ? state_->input.read(text) : state_->read(text); }
const std::string& TextInput::name() const { return state_->input.name(); }

std::string read_text(const std::string& path, const TextOptions& options) {
    TextInput input(path, options);
    std::string text;
    while (input.read(text)) continue;
    return text;
}

void refuse_undecodable(const std::string& where, const std::string& encoding, char byte) {
    fail("%s is not %s (byte 0x%02X); save it as UTF-8, or name its encoding, as in --encoding windows-1252",
         where.c_str(), encoding.c_str(), static_cast<unsigned char>(byte));
}

void refuse_other_format(const std::string& name, std::string_view start, const char* expected) {
    const char* kind = foreign_format(start);
    if (!kind || std::string_view(kind) == expected) return;
    throw NotText(format("%s is %s, not %s; convert it, or give it its usual extension if --help lists its format",
                         name.c_str(), kind, expected));
}

int64_t count_lines(std::string_view text) {
    int64_t lines = 0;
    for (size_t at = text.find('\n'); at != std::string::npos; at = text.find('\n', at + 1)) lines++;
    return lines;
}

}  // namespace llmc
