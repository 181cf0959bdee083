// Text as people save it, read as clean UTF-8.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/io/json.h"

namespace llmc {

// kByName takes .jsonl, .ndjson and .json (before any .gz or .zst) for JSON Lines, and the rest for plain text.
enum class InputFormat { kByName, kText, kJsonLines };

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

// Unpacks gzip and zstd, drops the byte-order mark, decodes, and turns CRLF and CR into LF. Bytes that are not text in
// the encoding are an Error that gives the line. "-" is stdin.
class TextInput {
  public:
    explicit TextInput(const std::string& path, const TextOptions& options = {});
    ~TextInput();

    // Appends the next part, of a megabyte or so. False, with nothing appended, at the end.
    bool read(std::string& text);
    const std::string& name() const;
    uint64_t file_position() const;  // bytes taken from the file, for progress

  private:
    struct State;
    std::unique_ptr<State> state_;
};

std::string read_text(const std::string& path, const TextOptions& options = {});

// Whole lines of a JSON Lines file, which any thread can parse.
struct JsonLines {
    std::string name, text;
    int64_t first_line = 1;

    void for_each_row(const std::function<void(const Json& row)>& visit) const;
};

// A line may be as long as kMaxJsonBytes.
class JsonLinesInput {
  public:
    JsonLinesInput(const std::string& path, const TextOptions& options) : input_(path, options) {}

    bool read(JsonLines& lines);  // a megabyte or so; false at the end
    uint64_t file_position() const { return input_.file_position(); }

  private:
    TextInput input_;
    std::string unfinished_line_;
    int64_t next_line_ = 1;
};

// Calls `visit` with each row, skipping blank lines. A row's errors name the file and line.
void read_json_lines(const std::string& path, const std::function<void(const Json& row)>& visit,
                     const TextOptions& options = {});

}  // namespace llmc
