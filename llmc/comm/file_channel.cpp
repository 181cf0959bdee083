// Control channels through a shared folder, for `-pi fs`: messages are appended to files, which the other end polls.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/comm/channel.h"
#include "llmc/comm/rendezvous.h"

namespace llmc::comm {
namespace {

namespace fs = std::filesystem;

constexpr const char *kPrefix = "llmx-rank", *kUp = ".up", *kDown = ".down";
constexpr int kPlainFile = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;  // others may write to the folder

// Files are opened anew for each use, since NFS shows one node another's writes only across a close and an open.
class FileChannel final : public Channel {
  public:
    // The lock on the outgoing file ends with the process, which is how the other end learns of a kill.
    FileChannel(std::string incoming, std::string outgoing)
        : incoming_(std::move(incoming)),
          outgoing_(std::move(outgoing)),
          lock_(::open(outgoing_.c_str(), O_RDWR | kPlainFile)) {
        ::flock(lock_, LOCK_EX | LOCK_NB);
    }

    // Each end deletes what it reads, so that the other can still read its last words.
    ~FileChannel() override {
        ::unlink(incoming_.c_str());
        if (consumed_ == 0 || closed()) ::unlink(outgoing_.c_str());
        ::close(lock_);
    }

  private:
    void write(const std::string& bytes) override {
        const int file = ::open(outgoing_.c_str(), O_WRONLY | O_APPEND | kPlainFile);
        [[maybe_unused]] const ssize_t put = ::write(file, bytes.data(), bytes.size());
        ::close(file);
    }

    bool read(std::string& bytes) override {
        const int file = ::open(incoming_.c_str(), O_RDONLY | kPlainFile);
        if (file < 0) return errno != ENOENT;
        char piece[4096];
        const ssize_t got = ::pread(file, piece, sizeof piece, consumed_);
        if (got > 0) bytes.append(piece, got), consumed_ += got;
        // Not before its first message, or this could stand in the way of its own lock. Where locks do not reach
        // across nodes, one is never seen, and the timeout is all there is.
        const bool locked = consumed_ > 0 && ::flock(file, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        ::close(file);
        const bool ended = unlocked_ && got == 0;  // only a read after the lock has gone is sure to be the last
        unlocked_ = lock_seen_ && !locked;
        lock_seen_ |= locked;
        return !ended;
    }

    const std::string incoming_, outgoing_;
    const int lock_;
    off_t consumed_ = 0;
    bool lock_seen_ = false, unlocked_ = false;
};

void make_folder(const std::string& folder) {
    std::error_code problem;
    fs::create_directories(folder, problem);
    if (!fs::is_directory(folder))
        fail("-pf: cannot make the folder %s: %s", folder.c_str(), problem.message().c_str());
}

}  // namespace

std::unique_ptr<Channel> connect_through_folder(const std::string& folder, int rank) {
    make_folder(folder);
    const std::string stem = format("%s/%s%d-%s", folder.c_str(), kPrefix, rank, make_nonce().c_str());
    for (const char* direction : {kUp, kDown}) {
        const int file = ::open((stem + direction).c_str(), O_WRONLY | O_CREAT | O_EXCL | kPlainFile, 0600);
        if (file < 0) fail("-pf: cannot write to %s: %s", folder.c_str(), std::strerror(errno));
        ::close(file);
    }
    return std::make_unique<FileChannel>(stem + kDown, stem + kUp);
}

std::unique_ptr<Channel> accept_from_folder(const std::string& folder) {
    make_folder(folder);
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
        fs::path path = entry.path();
        std::error_code gone;
        if (path.filename().string().rfind(kPrefix, 0) != 0 || path.extension() != kDown) continue;
        if (fs::file_size(path, gone) != 0 || ::access(path.c_str(), W_OK) != 0) continue;
        return std::make_unique<FileChannel>(path.replace_extension(kUp), entry.path());
    }
    return nullptr;
}

}  // namespace llmc::comm
