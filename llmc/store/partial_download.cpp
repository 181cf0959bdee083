#include "llmc/store/partial_download.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstring>

#include "llmc/base/error.h"
#include "llmc/io/file.h"

namespace llmc {
namespace {

[[noreturn]] void fail_to_write(const std::string& path) {
    fail("cannot write %s: %s", path.c_str(), std::strerror(errno));
}

}  // namespace

DownloadLock::DownloadLock(const std::string& path)
    : descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail_to_write(path);
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    std::fputs("waiting for another process that is downloading the same file\n", stderr);
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
}

DownloadLock::~DownloadLock() { ::close(descriptor_); }

PartialDownload::PartialDownload(std::string path, uint64_t whole_size)
    : path_(std::move(path)),
      partial_path_(path_ + ".incomplete"),
      descriptor_(::open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)),
      whole_size_(whole_size) {
    if (descriptor_ < 0) fail_to_write(partial_path_);
    const off_t found = ::lseek(descriptor_, 0, SEEK_END);
    if (found > 0 && static_cast<uint64_t>(found) <= whole_size_) size_ = found;
}

PartialDownload::~PartialDownload() { ::close(descriptor_); }

void PartialDownload::append(std::string_view bytes) {
    if (bytes.size() > whole_size_ - size_) {
        ::unlink(partial_path_.c_str());
        fail("the server sent more than the %" PRIu64 " bytes it announced for %s", whole_size_, path_.c_str());
    }
    while (!bytes.empty()) {
        const ssize_t put = ::pwrite(descriptor_, bytes.data(), bytes.size(), size_);
        if (put < 0 && errno == EINTR) continue;
        if (put < 0) fail_to_write(partial_path_);
        size_ += put;
        bytes.remove_prefix(put);
    }
}

void PartialDownload::commit() {
    if (::ftruncate(descriptor_, whole_size_) != 0 || ::fsync(descriptor_) != 0) fail_to_write(partial_path_);
    if (::rename(partial_path_.c_str(), path_.c_str()) != 0 && !path_exists(path_)) fail_to_write(path_);
}

}  // namespace llmc
