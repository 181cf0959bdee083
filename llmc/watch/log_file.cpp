#include "llmc/watch/log_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "llmc/io/notice.h"

namespace llmc {

LogFile::LogFile(std::string path, uint64_t kept_bytes)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae")) {
    if (!file_) fail("cannot write %s: %s", path_.c_str(), std::strerror(errno));
    check(::ftruncate(::fileno(file_), static_cast<off_t>(kept_bytes)) == 0);
}

LogFile::~LogFile() { std::fclose(file_); }

void LogFile::append(std::string_view bytes) {
    check(std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size() && std::fflush(file_) == 0);
}

void LogFile::sync() { check(::fsync(::fileno(file_)) == 0); }

void LogFile::check(bool succeeded) {
    if (!succeeded && !failed_) notice("cannot write %s: %s; training goes on", path_.c_str(), std::strerror(errno));
    failed_ = !succeeded;
}

uint64_t bytes_of_leading_lines(const std::string& path, const std::function<bool(const std::string&)>& keep) {
    std::ifstream file(path, std::ios::binary);
    uint64_t bytes = 0;
    for (std::string line; std::getline(file, line) && !file.eof() && keep(line);) bytes += line.size() + 1;
    return bytes;
}

}  // namespace llmc
