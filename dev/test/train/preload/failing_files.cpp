// A library to preload, which numbers a program's operations on one folder's files and makes one of them go wrong.
//
//   FAULT_FOLDER   the folder, as an absolute path
//   FAULT_THREAD   main or other: whose operations are numbered, since the two run in no fixed order
//   FAULT_AT       the number, from 0
//   FAULT_KIND     error: that one fails. full: so does every later one that needs space. kill: SIGKILL.
//   FAULT_TRACE    if set, every operation is printed to stderr
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

std::string setting(const char* name) { return std::getenv(name) ? std::getenv(name) : ""; }

std::string path_of(int descriptor) {
    char path[4096];
    const ssize_t size = ::readlink(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), path, sizeof path);
    return {path, size < 0 ? 0 : static_cast<size_t>(size)};
}

std::atomic<bool> saving{false}, disk_full{false};

// Numbering starts with the first save, which opens by syncing the logs or by making the model's file.
bool fails(const std::string& operation, const std::string& path, bool needs_space) {
    static std::atomic<int> count{0};
    if (path.rfind(setting("FAULT_FOLDER"), 0) != 0) return false;
    const auto has = [&](const char* part) { return path.find(part) != std::string::npos; };
    if (has("/.model_") || has("/.state_") || (operation == "fsync" && has("/main.log"))) saving = true;
    if (!saving) return false;
    if (std::getenv("FAULT_TRACE")) std::fprintf(stderr, "file: %s %s\n", operation.c_str(), path.c_str());
    const bool numbered = (::gettid() == ::getpid()) == (setting("FAULT_THREAD") == "main");
    const bool now = numbered && std::to_string(count++) == setting("FAULT_AT");
    if (now) std::fprintf(stderr, "fault: %s %s\n", operation.c_str(), path.c_str());
    if (now && setting("FAULT_KIND") == "kill") ::raise(SIGKILL);
    if (now && setting("FAULT_KIND") == "full") disk_full = true;
    const bool failing = disk_full ? needs_space : now;
    if (failing) errno = disk_full ? ENOSPC : EIO;
    return failing;
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&name)>(::dlsym(RTLD_NEXT, #name))

extern "C" {

int open(const char* path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return fails("open", path, flags & O_CREAT) ? -1 : REAL(open)(path, flags, mode);
}

// A disk that fills takes a part of the write first.
ssize_t pwrite(int file, const void* from, size_t bytes, off_t offset) {
    const bool was_full = disk_full;
    if (!fails("pwrite", path_of(file), true)) return REAL(pwrite)(file, from, bytes, offset);
    return disk_full && !was_full && bytes > 1 ? REAL(pwrite)(file, from, bytes / 2, offset) : -1;
}

ssize_t pread(int file, void* to, size_t bytes, off_t offset) {
    return fails("pread", path_of(file), false) ? -1 : REAL(pread)(file, to, bytes, offset);
}

int close(int file) {
    const bool failing = fails("close", path_of(file), false);
    const int cause = errno, result = REAL(close)(file);
    if (failing) errno = cause;
    return failing ? -1 : result;
}

int fsync(int file) { return fails("fsync", path_of(file), true) ? -1 : REAL(fsync)(file); }
int rename(const char* from, const char* to) noexcept {
    return fails("rename", to, true) ? -1 : REAL(rename)(from, to);
}
int remove(const char* path) noexcept { return fails("remove", path, false) ? -1 : REAL(remove)(path); }
}
