// What a user names as input, a file, a folder or an archive, as the files in it that hold data. Every command that
// reads documents or rows comes through here.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmc/io/byte_input.h"
#include "llmc/io/row_input.h"

namespace llmc {

class Input {
  public:
    // `format` is never kByName. To throw NotText is to skip a file that the user did not name.
    using Visit = std::function<void(ByteInput& bytes, InputFormat format)>;
    using Note = std::function<void(const std::string& text)>;

    // Lists a folder's files, in the order of their paths. It leaves out `excluded`: the files and folders that the
    // command uses for something else, such as its output.
    Input(std::string path, InputFormat format, const std::vector<std::string>& excluded = {});

    std::string name() const { return path_ == "-" ? "stdin" : path_; }
    uint64_t stored_bytes() const;
    bool can_be_read_twice() const;
    // The format of its file, if it has only one. Of an archive, this reads as far as the second member.
    std::optional<InputFormat> format_of_only_file() const;

    // What is left out goes to `note`, on the first call alone. It is an Error if that leaves no data.
    void for_each_file(const Visit& visit, const Note& note);
    // Within `visit`: how many of the stored bytes have been read.
    uint64_t position(const ByteInput& bytes) const { return position_ + bytes.file_position(); }

  private:
    struct Walk;
    void list_folder(const std::vector<std::string>& excluded);

    std::string path_;
    InputFormat format_;
    bool is_folder_;
    std::vector<std::string> files_, notes_;
    std::set<std::string> skipped_;
    uint64_t position_ = 0;
};

// `chosen`, unless that is kByName: then by the extension before any .gz, .zst, .xz or .bz2, and kText by default.
InputFormat format_of(const std::string& path, InputFormat chosen);

// For commands that take only rows, to which a file that is named as no other format is JSON. `read` throws an Error
// for a bad row. Prints the notes.
void read_rows(const std::string& path, const InputOptions& options, const Columns& columns,
               const std::function<void(const Json& row, InputFormat format)>& read);

}  // namespace llmc
