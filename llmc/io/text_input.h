// Text as people save it, read as clean UTF-8.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "llmc/base/error.h"

namespace llmc {

class ByteInput;

struct TextOptions {
    // Any name that iconv knows. Empty means UTF-8, unless a byte-order mark says otherwise.
    std::string encoding;
    bool raw = false;  // keep every byte: no decoding, and no change to line ends
};

// Thrown by the first read of a file that is plainly something else, such as an image.
class NotText : public Error {
  public:
    using Error::Error;
};

// Decompresses, drops the byte-order mark, decodes, and turns CRLF and CR into LF. Bytes that are not text in
// the encoding are an Error that gives the line. "-" is stdin.
class TextInput {
  public:
    // kKeep passes on bytes that are not UTF-8, for a reader of rows, to which they spoil one row and not the file.
    enum class InvalidUtf8 { kRefuse, kKeep };

    explicit TextInput(const std::string& path, const TextOptions& options = {});
    TextInput(ByteInput& bytes, const TextOptions& options, InvalidUtf8 invalid = InvalidUtf8::kRefuse);
    ~TextInput();

    // Appends the next part, of a megabyte or so. False, with nothing appended, at the end.
    bool read(std::string& text);
    const std::string& name() const;

  private:
    struct State;
    std::unique_ptr<State> state_;
};

std::string read_text(const std::string& path, const TextOptions& options = {});

// `where` is a file and a line, at which `byte` starts no character of the encoding.
[[noreturn]] void refuse_undecodable(const std::string& where, const std::string& encoding, char byte);
// Throws NotText if these first bytes are those of a format that is known by its signature, and is not `expected`.
void refuse_other_format(const std::string& name, std::string_view start, const char* expected);

int64_t count_lines(std::string_view text);  // its newlines

}  // namespace llmc
