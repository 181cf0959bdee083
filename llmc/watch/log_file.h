// A file that a run adds to as it goes, and that others may read meanwhile.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace llmc {

// Failing to open it is an Error. Failing to write is a notice: a lost line is not worth the steps since the last
// checkpoint. A pipe or a device in its place is written to, and never read.
class LogFile {
  public:
    // Keeps the first `kept_bytes` of what the file holds.
    LogFile(std::string path, uint64_t kept_bytes);
    ~LogFile();
    LogFile(const LogFile&) = delete;
    LogFile& operator=(const LogFile&) = delete;

    void append(std::string_view bytes);  // all of them or none
    void sync();                          // to disk

  private:
    void check(bool succeeded);

    std::string path_;
    const bool is_stream_;
    int descriptor_ = -1;
    uint64_t size_;
    std::atomic<bool> failed_{false};  // `sync` may come from another thread
};

// The size of the leading whole lines that `keep` accepts; 0 if there is no such file.
uint64_t bytes_of_leading_lines(const std::string& path, const std::function<bool(const std::string& line)>& keep);

}  // namespace llmc
