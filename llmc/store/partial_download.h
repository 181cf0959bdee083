// The file that a download grows in, and the lock that keeps two processes from fetching the same one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace llmc {

// In lower-case hexadecimal.
std::string sha256_of(std::string_view bytes);

// Waits for flock(2) on a file, as huggingface_hub does. Where locks do not work, or are another user's, it holds none.
class DownloadLock {
  public:
    explicit DownloadLock(const std::string& path);
    ~DownloadLock();
    DownloadLock(const DownloadLock&) = delete;
    DownloadLock& operator=(const DownloadLock&) = delete;

  private:
    int descriptor_;
};

// PATH.incomplete, which outlives an interruption so that the next run resumes it. PATH appears only when whole.
// Bytes are written at their own offsets, so even two writers without a lock leave the right ones.
class PartialDownload {
  public:
    PartialDownload(std::string path, std::optional<uint64_t> whole_size);
    ~PartialDownload();
    PartialDownload(const PartialDownload&) = delete;
    PartialDownload& operator=(const PartialDownload&) = delete;

    uint64_t size() const { return size_; }
    void restart() { size_ = 0; }
    void append(std::string_view bytes);  // more than the whole size is an Error, and discards the file
    std::string sha256() const;           // of what is on disk
    void discard();
    void commit();

  private:
    std::string path_, partial_path_;
    int descriptor_;
    std::optional<uint64_t> whole_size_;
    uint64_t size_ = 0;
};

}  // namespace llmc
