#include "llmc/io/file.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <filesystem>
#include <utility>

#include "llmc/base/error.h"

namespace llmc {
namespace {

[[noreturn]] void fail_to(const char* action, const std::string& path, int cause = errno) {
    fail("cannot %s %s: %s", action, path.c_str(), std::strerror(cause));
}

// Syncing a file does not sync its name.
void sync_directory(const std::string& path) {
    const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) fail_to("open", path);
    const int cause = ::fsync(descriptor) == 0 ? 0 : errno;
    ::close(descriptor);
    if (cause != 0 && cause != EINVAL) fail_to("sync", path, cause);  // some file systems cannot sync a directory
}

}  // namespace

// O_NONBLOCK, so that a named pipe is refused instead of waited for.
InputFile::InputFile(std::string path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) fail_to("open", path_);
    struct stat status {};
    if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
        ::close(descriptor_);
        fail("%s is %s", path_.c_str(), S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a regular file");
    }
    size_ = status.st_size;
}

InputFile::~InputFile() { ::close(descriptor_); }

void InputFile::read_at(uint64_t offset, void* to, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = ::pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) fail_to("read", path_);
        if (got == 0) fail("%s is cut short: it ends before byte %" PRIu64, path_.c_str(), offset + bytes);
        done += got;
    }
}

void InputFile::prefetch(uint64_t offset, size_t bytes) const {
    ::posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
}

OutputFile::OutputFile(std::string path)
    : path_(std::move(path)),
      partial_path_(join_path(parent_directory(path_), "." + std::filesystem::path(path_).filename().string() + "." +
                                                           std::to_string(::getpid()) + ".partial")),
      descriptor_(::open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666)) {
    if (descriptor_ < 0) fail_to("write", path_);
}

OutputFile::~OutputFile() {
    if (descriptor_ >= 0) ::close(descriptor_);
    if (!partial_path_.empty()) ::unlink(partial_path_.c_str());
}

void OutputFile::write_at(uint64_t offset, const void* from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = ::pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put < 0) fail_to("write", path_);
        done += put;
    }
    size_ = std::max<uint64_t>(size_, offset + bytes);
}

void OutputFile::commit() {
    if (::fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0) fail_to("write", path_);
    if (::rename(partial_path_.c_str(), path_.c_str()) != 0) fail_to("write", path_);
    partial_path_.clear();
    sync_directory(parent_directory(path_));
}

std::string read_file(const std::string& path, uint64_t limit) {
    const InputFile file(path);
    if (file.size() > limit) {
        fail("%s has %" PRIu64 " bytes; the limit for such a file is %" PRIu64, path.c_str(), file.size(), limit);
    }
    std::string bytes(file.size(), '\0');
    file.read_at(0, bytes.data(), bytes.size());
    return bytes;
}

void write_file(const std::string& path, std::string_view bytes) {
    OutputFile file(path);
    file.write(bytes);
    file.commit();
}

bool path_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

bool is_directory(const std::string& path) {
    struct stat status {};
    return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

void make_directories(const std::string& path) {
    std::error_code problem;
    std::filesystem::create_directories(path, problem);
    if (!is_directory(path)) fail_to("make the folder", path, problem ? problem.value() : ENOTDIR);
}

std::string join_path(const std::string& directory, const std::string& name) {
    return directory.empty() || directory.back() == '/' ? directory + name : directory + "/" + name;
}

std::string parent_directory(const std::string& path) {
    const std::string parent = std::filesystem::path(path).parent_path().string();
    return parent.empty() ? "." : parent;
}

std::vector<std::string> matching_files(const std::string& pattern) {
    if (path_exists(pattern)) return {pattern};
    glob_t found{};
    std::vector<std::string> paths;
    if (::glob(pattern.c_str(), GLOB_NOSORT | GLOB_TILDE, nullptr, &found) == 0) {
        paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    }
    ::globfree(&found);
    std::sort(paths.begin(), paths.end());
    return paths;
}

std::string glob_literal(const std::string& path) {
    std::string escaped;
    for (const char letter : path) {
        if (std::string_view("*?[\\").find(letter) != std::string_view::npos) escaped += '\\';
        escaped += letter;
    }
    return escaped;
}

}  // namespace llmc
