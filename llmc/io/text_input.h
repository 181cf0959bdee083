// Text as people save it, read as clean UTF-8.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "llmc/io/json.h"

namespace llmc {

// kByName takes .jsonl and .ndjson (before any .gz or .zst) for JSON Lines, and the rest for plain text.
enum class InputFormat { kByName, kText, kJsonLines };

struct TextOptions {
    // Any name that iconv knows. Empty means UTF-8, unless a byte-order mark says otherwise.
    std::string encoding;
    bool raw = false;  // keep every byte: no decoding, and no change to line ends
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

// Calls `visit` with each row, skipping blank lines. A row's errors name the file and line.
void read_json_lines(const std::string& path, const std::function<void(const Json& row)>& visit,
                     const TextOptions& options = {});

}  // namespace llmc
