// Bytes in order from a file, a pipe, stdin or a member of an archive, decompressed if they are gzip, zstd, xz or
// bzip2.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace llmc {

// An open file descriptor, closed with its owner.
class Descriptor {
  public:
    explicit Descriptor(int number = -1) : number_(number) {}
    ~Descriptor();
    Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
    Descriptor& operator=(Descriptor&& other) noexcept {
        std::swap(number_, other.number_);
        return *this;
    }
    int get() const { return number_; }

  private:
    int number_ = -1;
};

// "-" is stdin.
class ByteInput {
  public:
    enum class Unpack { kNo, kYes };
    enum class Archive { kTar, kZip };
    class Blocks;

    ByteInput(const std::string& path, Unpack unpack);
    ByteInput(const ByteInput&) = delete;
    ByteInput& operator=(const ByteInput&) = delete;

    // Appends the next megabyte or less. False, with nothing appended, at the end.
    bool read(std::string& bytes);
    // What the next `read` will give.
    std::string_view peek();
    const std::string& name() const { return name_; }
    uint64_t file_position() const;  // in the outermost file, for progress

    // In place of reading: all of the bytes as a regular file, for the formats that keep their index at the end. That
    // is the file itself if it can be, and otherwise a nameless copy in TMPDIR.
    Descriptor as_regular_file();

    // In place of reading: gives `visit` each member but the folders, in their stored order, until it returns false.
    // `bytes` is null for a link or a device.
    using VisitMember = std::function<bool(const std::string& path, ByteInput* bytes)>;
    void for_each_member(Archive kind, const VisitMember& visit);

  private:
    ByteInput(const ByteInput& archive, const std::string& path, std::shared_ptr<Blocks> blocks);
    Blocks& blocks();

    std::string name_;
    Descriptor file_;                     // not of a member
    const ByteInput* archive_ = nullptr;  // of a member
    uint64_t bytes_read_ = 0;
    bool may_be_compressed_ = true, is_compressed_ = false;
    std::shared_ptr<Blocks> blocks_;
};

// 0 for a pipe, stdin, or what is not there.
uint64_t regular_file_size(const std::string& path);

}  // namespace llmc
