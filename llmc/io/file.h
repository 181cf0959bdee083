// Files whose every failure is an Error that names the path.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace llmc {

// A regular file, read at 64-bit offsets.
class InputFile {
  public:
    explicit InputFile(std::string path);
    ~InputFile();
    InputFile(const InputFile&) = delete;
    InputFile& operator=(const InputFile&) = delete;

    const std::string& path() const { return path_; }
    uint64_t size() const { return size_; }
    // All of the bytes, or an Error.
    void read_at(uint64_t offset, void* to, size_t bytes) const;
    // Asks the system to bring them into its cache, and does not wait.
    void prefetch(uint64_t offset, size_t bytes) const;

  private:
    std::string path_;
    int descriptor_;
    uint64_t size_ = 0;
};

// Appears under its name only at `commit`, whole and synced to disk. Without a commit, nothing is left or replaced.
// A stream is never replaced: it is sent the bytes at `commit`, which wait in an unnamed file in TMPDIR until then.
class OutputFile {
  public:
    explicit OutputFile(std::string path);
    ~OutputFile();
    OutputFile(const OutputFile&) = delete;
    OutputFile& operator=(const OutputFile&) = delete;

    const std::string& path() const { return path_; }
    uint64_t size() const { return size_; }
    void write(const void* from, size_t bytes) { write_at(size_, from, bytes); }
    void write(std::string_view bytes) { write(bytes.data(), bytes.size()); }
    void write_at(uint64_t offset, const void* from, size_t bytes);
    void commit();

  private:
    void send_to_stream();

    std::string path_, partial_path_;
    int descriptor_ = -1, stream_ = -1;
    uint64_t size_ = 0;
};

// Refuses a file of more than `limit` bytes before reading any.
std::string read_file(const std::string& path, uint64_t limit);
void write_file(const std::string& path, std::string_view bytes);
// Up to `count` of them, for telling what a file is. None if it is not a regular file that can be read.
std::string first_bytes(const std::string& path, size_t count);

bool path_exists(const std::string& path);
bool is_directory(const std::string& path);
// A pipe, a device, or a name such as /dev/stdout for a descriptor that this process has open.
bool is_stream(const std::string& path);
// Where a symbolic link leads, whether or not anything is there; any other path as it is.
std::string follow_links(const std::string& path);
// The names in a folder, sorted bytewise. None if it cannot be listed.
std::vector<std::string> folder_entries(const std::string& folder);
void make_directories(const std::string& path);
std::string join_path(const std::string& directory, const std::string& name);
std::string parent_directory(const std::string& path);  // "." for a bare name

// The files that a path or glob names, sorted bytewise. None is not an error.
std::vector<std::string> matching_files(const std::string& pattern);
// A path as a glob that matches only itself.
std::string glob_literal(const std::string& path);

}  // namespace llmc
