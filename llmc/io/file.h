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
    std::string path_, partial_path_;
    int descriptor_;
    uint64_t size_ = 0;
};

// Refuses a file of more than `limit` bytes before reading any.
std::string read_file(const std::string& path, uint64_t limit);
void write_file(const std::string& path, std::string_view bytes);

bool path_exists(const std::string& path);
bool is_directory(const std::string& path);
void make_directories(const std::string& path);
std::string join_path(const std::string& directory, const std::string& name);
std::string parent_directory(const std::string& path);  // "." for a bare name

// The files that a path or glob names, sorted bytewise. None is not an error.
std::vector<std::string> matching_files(const std::string& pattern);
// A path as a glob that matches only itself.
std::string glob_literal(const std::string& path);

}  // namespace llmc
