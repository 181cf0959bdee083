#include "llmc/io/utf8_stream.h"

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

bool is_control(char32_t code) {
    return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0);
}

}  // namespace

std::string Utf8Stream::push(std::string_view bytes) {
    pending_ += bytes;
    std::string whole;
    const char *at = pending_.data(), *end = at + pending_.size();
    while (at < end) {
        const Utf8Char next = decode_utf8(at, end);
        if (next.code == kUnfinishedUtf8) break;
        if (!next.valid()) {
            whole += kReplacementCharacter;
        } else if (controls_ == Controls::kEscape && is_control(next.code)) {
            whole += format("\\x%02x", static_cast<unsigned>(next.code));
        } else {
            whole.append(at, next.bytes);
        }
        at += next.bytes;
    }
    pending_.erase(0, at - pending_.data());
    return whole;
}

std::string Utf8Stream::finish() {
    const bool unfinished = !pending_.empty();
    pending_.clear();
    return std::string(unfinished ? kReplacementCharacter : "");
}

std::string to_valid_utf8(std::string_view bytes, Controls controls) {
    Utf8Stream stream(controls);
    const std::string whole = stream.push(bytes);
    return whole + stream.finish();
}

std::string quote(std::string_view bytes) {
    constexpr size_t kShownBytes = 60;
    std::string shown = "\"";
    for (const char byte : to_valid_utf8(bytes.substr(0, utf8_start(bytes, kShownBytes)), Controls::kEscape)) {
        shown += byte == '\n' ? "\\n" : byte == '\t' ? "\\t" : std::string(1, byte);
    }
    return shown + (bytes.size() > kShownBytes ? "...\"" : "\"");
}

}  // namespace llmc
