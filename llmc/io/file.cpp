#include "llmc/io/file.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <csignal>
#include <cstdlib>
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

// The path, then each that its symbolic links lead through.
std::vector<std::string> chain_of_links(const std::string& path) {
    constexpr size_t kMaxLinks = 40;  // Linux's own limit
    std::vector<std::string> chain = {path};
    for (std::error_code not_a_link; chain.size() <= kMaxLinks;) {
        const std::filesystem::path target = std::filesystem::read_symlink(chain.back(), not_a_link);
        if (not_a_link) return chain;
        chain.push_back(std::filesystem::path(chain.back()).parent_path() / target);
    }
    fail_to("follow", path, ELOOP);
}

// 1 for /dev/stdout, 3 for /dev/fd/3, and -1 for a path that names no descriptor. Opening such a name anew would fail
// for a socket, and would lose the place in a file.
int descriptor_named(const std::string& path) {
    for (const std::filesystem::path link : chain_of_links(path)) {
        std::error_code absent;
        const std::string name = link.filename().string();
        const bool is_number = !name.empty() && name.size() < 10 && name.find_first_not_of("0123456789") == name.npos;
        if (is_number && std::filesystem::equivalent(link.parent_path(), "/proc/self/fd", absent))
            return std::stoi(name);
    }
    return -1;
}

int open_unnamed_file(const std::string& for_path) {
    const char* folder = std::getenv("TMPDIR");
    std::string name = join_path(folder && *folder ? folder : "/tmp", "llmx.XXXXXX");
    const int descriptor = ::mkostemp(name.data(), O_CLOEXEC);
    if (descriptor < 0) fail_to("make a file in TMPDIR for", for_path);
    ::unlink(name.c_str());
    return descriptor;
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

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
    if (is_stream(path_)) {
        const int named = descriptor_named(path_);
        descriptor_ = open_unnamed_file(path_);
        if (named == descriptor_) errno = EBADF;  // it was not open
        if (named < 0) stream_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY);
        if (named >= 0 && named != descriptor_) stream_ = ::fcntl(named, F_DUPFD_CLOEXEC, 0);
        if (stream_ >= 0) return;
        const int cause = errno;
        ::close(descriptor_);
        fail_to("write", path_, cause);
    }
    // Cut so that a name of any legal length leaves room for the rest.
    const std::string name = std::filesystem::path(path_).filename().string().substr(0, 200);
    partial_path_ = join_path(parent_directory(path_), format(".%s.%d.partial", name.c_str(), ::getpid()));
    descriptor_ = ::open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor_ < 0) fail_to("write", path_);
}

OutputFile::~OutputFile() {
    if (stream_ >= 0) ::close(stream_);
    if (descriptor_ >= 0) ::close(descriptor_);
    if (!partial_path_.empty()) ::unlink(partial_path_.c_str());
}

void OutputFile::write_at(uint64_t offset, const void* from, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        const ssize_t put = ::pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put < 0) fail_to(stream_ < 0 ? "write" : "write a file in TMPDIR for", path_);
        done += put;
    }
    size_ = std::max<uint64_t>(size_, offset + bytes);
}

void OutputFile::send_to_stream() {
    const auto before = std::signal(SIGPIPE, SIG_IGN);  // so that a reader who has gone is an error that names the pipe
    std::vector<char> piece(1 << 16);
    int cause = 0;
    for (uint64_t done = 0; done < size_ && cause == 0;) {
        const ssize_t got = ::pread(descriptor_, piece.data(), piece.size(), static_cast<off_t>(done));
        const ssize_t put = got > 0 ? ::write(stream_, piece.data(), got) : got;
        if (put > 0) done += put;
        if (put == 0 || (put < 0 && errno != EINTR)) cause = put == 0 ? EIO : errno;
    }
    std::signal(SIGPIPE, before);
    if (cause != 0) fail_to("write", path_, cause);
    if (::close(std::exchange(stream_, -1)) != 0) fail_to("write", path_);
}

void OutputFile::commit() {
    if (stream_ >= 0) return send_to_stream();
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

std::string first_bytes(const std::string& path, size_t count) {
    std::error_code absent;
    if (!std::filesystem::is_regular_file(path, absent) || ::access(path.c_str(), R_OK) != 0) return "";
    const InputFile file(path);
    std::string bytes(std::min<uint64_t>(count, file.size()), '\0');
    file.read_at(0, bytes.data(), bytes.size());
    return bytes;
}

bool path_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

bool is_directory(const std::string& path) {
    struct stat status {};
    return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

bool is_stream(const std::string& path) {
    struct stat status {};
    if (::stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) return !S_ISDIR(status.st_mode);
    return descriptor_named(path) >= 0;
}

std::string follow_links(const std::string& path) { return chain_of_links(path).back(); }

std::vector<std::string> folder_entries(const std::string& folder) {
    std::vector<std::string> names;
    std::error_code problem;
    for (std::filesystem::directory_iterator entry(folder, problem), end; entry != end; entry.increment(problem)) {
        names.push_back(entry->path().filename().string());
    }
    std::sort(names.begin(), names.end());
    return names;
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
