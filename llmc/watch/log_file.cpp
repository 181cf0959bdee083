#include "llmc/watch/log_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "llmc/base/notice.h"
#include "llmc/io/file.h"

namespace llmc {

LogFile::LogFile(std::string path, uint64_t kept_bytes)
    : path_(std::move(path)), is_stream_(is_stream(path_)), size_(kept_bytes) {
    // A folder that was copied with links shares the file with the original, which must not change with it.
    namespace fs = std::filesystem;
    if (!is_stream_ && !first_bytes(path_, 1).empty() && (fs::is_symlink(path_) || fs::hard_link_count(path_) > 1)) {
        write_file(path_, first_bytes(path_, kept_bytes));
    }
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666);
    if (descriptor_ < 0) fail("cannot write %s: %s", path_.c_str(), std::strerror(errno));
    check(is_stream_ || ::ftruncate(descriptor_, static_cast<off_t>(size_)) == 0);
}

LogFile::~LogFile() { ::close(descriptor_); }

void LogFile::append(std::string_view bytes) {
    size_t done = 0;
    while (done < bytes.size()) {
        const ssize_t put = ::write(descriptor_, bytes.data() + done, bytes.size() - done);
        if (put < 0 && errno == EINTR) continue;
        if (put <= 0) break;
        done += put;
    }
    check(done == bytes.size());
    // Half a line would spoil the next one too.
    const bool undone = done < bytes.size() && ::ftruncate(descriptor_, static_cast<off_t>(size_)) == 0;
    if (!undone) size_ += done;
}

void LogFile::sync() { check(is_stream_ || ::fsync(descriptor_) == 0); }

void LogFile::check(bool succeeded) {
    if (!succeeded && !failed_) notice("cannot write %s: %s; training goes on", path_.c_str(), std::strerror(errno));
    failed_ = !succeeded;
}

uint64_t bytes_of_leading_lines(const std::string& path, const std::function<bool(const std::string&)>& keep) {
    if (is_stream(path)) return 0;
    std::ifstream file(path, std::ios::binary);
    uint64_t bytes = 0;
    for (std::string line; std::getline(file, line) && !file.eof() && keep(line);) bytes += line.size() + 1;
    return bytes;
}

}  // namespace llmc
