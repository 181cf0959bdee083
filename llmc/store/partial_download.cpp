#include "llmc/store/partial_download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstring>
#include <memory>

#include "llmc/base/error.h"
#include "llmc/io/file.h"

namespace llmc {
namespace {

[[noreturn]] void fail_to_write(const std::string& path) {
    fail("cannot write %s: %s", path.c_str(), std::strerror(errno));
}

class Sha256 {
  public:
    Sha256() { check(context_ ? EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) : 0); }
    void add(std::string_view bytes) { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size())); }
    std::string finish() {
        unsigned char digest[32];
        check(EVP_DigestFinal_ex(context_.get(), digest, nullptr));
        std::string text;
        for (const unsigned char byte : digest) text += format("%02x", byte);
        return text;
    }

  private:
    static void check(int result) {
        if (result != 1) fail("libcrypto cannot compute SHA-256");
    }

    const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

std::string sha256_of(std::string_view bytes) {
    Sha256 hash;
    hash.add(bytes);
    return hash.finish();
}

DownloadLock::DownloadLock(const std::string& path)
    : descriptor_(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0 || ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    std::fputs("waiting for another process that is downloading the same file\n", stderr);
    while (::flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
}

DownloadLock::~DownloadLock() { ::close(descriptor_); }

PartialDownload::PartialDownload(std::string path, std::optional<uint64_t> whole_size)
    : path_(std::move(path)),
      partial_path_(path_ + ".incomplete"),
      descriptor_(::open(partial_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)),
      whole_size_(whole_size) {
    if (descriptor_ < 0) fail_to_write(partial_path_);
    const off_t found = ::lseek(descriptor_, 0, SEEK_END);
    if (found > 0 && static_cast<uint64_t>(found) <= whole_size_.value_or(0)) size_ = found;
}

PartialDownload::~PartialDownload() { ::close(descriptor_); }

void PartialDownload::append(std::string_view bytes) {
    if (whole_size_ && bytes.size() > *whole_size_ - size_) {
        discard();
        fail("the server sent more than the %" PRIu64 " bytes it announced for %s", *whole_size_, path_.c_str());
    }
    while (!bytes.empty()) {
        const ssize_t put = ::pwrite(descriptor_, bytes.data(), bytes.size(), size_);
        if (put < 0 && errno == EINTR) continue;
        if (put < 0) fail_to_write(partial_path_);
        size_ += put;
        bytes.remove_prefix(put);
    }
}

std::string PartialDownload::sha256() const {
    const InputFile file(partial_path_);
    Sha256 hash;
    std::string piece(1 << 20, '\0');
    for (uint64_t done = 0; done < size_; done += piece.size()) {
        piece.resize(std::min<uint64_t>(piece.size(), size_ - done));
        file.read_at(done, piece.data(), piece.size());
        hash.add(piece);
    }
    return hash.finish();
}

void PartialDownload::discard() { ::unlink(partial_path_.c_str()); }

void PartialDownload::commit() {
    if (::ftruncate(descriptor_, size_) != 0 || ::fsync(descriptor_) != 0) fail_to_write(partial_path_);
    if (::rename(partial_path_.c_str(), path_.c_str()) != 0 && !path_exists(path_)) fail_to_write(path_);
}

}  // namespace llmc
