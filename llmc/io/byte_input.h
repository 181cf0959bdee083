// Bytes in order from a file, a pipe or stdin, unpacked if they are gzip or zstd.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace llmc {

// "-" is stdin.
class ByteInput {
  public:
    enum class Unpack { kNo, kYes };
    class Unpacker;

    ByteInput(const std::string& path, Unpack unpack);
    ~ByteInput();
    ByteInput(const ByteInput&) = delete;
    ByteInput& operator=(const ByteInput&) = delete;

    // Appends the next megabyte or less. False, with nothing appended, at the end.
    bool read(std::string& bytes);
    const std::string& name() const { return name_; }
    uint64_t file_position() const { return file_position_; }

  private:
    bool refill();

    std::string name_;
    int descriptor_;
    bool may_be_packed_, ended_ = false;
    uint64_t file_position_ = 0;
    std::unique_ptr<char[]> block_;
    std::string_view unread_;  // in block_
    std::unique_ptr<Unpacker> unpacker_;
};

// 0 for a pipe, stdin, or what is not there.
uint64_t regular_file_size(const std::string& path);

}  // namespace llmc
