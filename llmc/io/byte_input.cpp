#include "llmc/io/byte_input.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {

// Archives may be joined end to end, as by `cat a.gz b.gz`.
class ByteInput::Unpacker {
  public:
    virtual ~Unpacker() = default;
    // Takes from the front of `packed`, and returns how many bytes it wrote.
    virtual size_t unpack(std::string_view& packed, char* to, size_t room, const std::string& name) = 0;
    bool between_archives() const { return between_archives_; }

  protected:
    bool between_archives_ = false;
};

namespace {

constexpr size_t kBlockBytes = 1 << 20;

class Gunzip : public ByteInput::Unpacker {
  public:
    Gunzip() {
        constexpr int kGzipWrapper = 16;
        if (inflateInit2(&stream_, MAX_WBITS + kGzipWrapper) != Z_OK) throw std::bad_alloc();
    }
    ~Gunzip() override { inflateEnd(&stream_); }

    size_t unpack(std::string_view& packed, char* to, size_t room, const std::string& name) override {
        if (between_archives_) inflateReset(&stream_);
        stream_.next_in = reinterpret_cast<const Bytef*>(packed.data());
        stream_.avail_in = packed.size();
        stream_.next_out = reinterpret_cast<Bytef*>(to);
        stream_.avail_out = room;
        const int status = inflate(&stream_, Z_NO_FLUSH);
        if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
            fail("%s is a damaged gzip file: %s", name.c_str(), stream_.msg ? stream_.msg : zError(status));
        }
        between_archives_ = status == Z_STREAM_END;
        packed.remove_prefix(packed.size() - stream_.avail_in);
        return room - stream_.avail_out;
    }

  private:
    z_stream stream_{};
};

class Unzstd : public ByteInput::Unpacker {
  public:
    Unzstd() : stream_(ZSTD_createDStream()) {
        if (!stream_) throw std::bad_alloc();
    }
    ~Unzstd() override { ZSTD_freeDStream(stream_); }

    size_t unpack(std::string_view& packed, char* to, size_t room, const std::string& name) override {
        ZSTD_inBuffer in{packed.data(), packed.size(), 0};
        ZSTD_outBuffer out{to, room, 0};
        const size_t status = ZSTD_decompressStream(stream_, &out, &in);
        if (ZSTD_isError(status)) fail("cannot unpack the zstd file %s: %s", name.c_str(), ZSTD_getErrorName(status));
        between_archives_ = status == 0;
        packed.remove_prefix(in.pos);
        return out.pos;
    }

  private:
    ZSTD_DStream* stream_;
};

std::unique_ptr<ByteInput::Unpacker> unpacker_for(std::string_view start) {
    if (starts_with(start, "\x1F\x8B")) return std::make_unique<Gunzip>();
    // pzstd opens with a skippable frame.
    if (starts_with(start, "\x28\xB5\x2F\xFD") || starts_with(start, "\x50\x2A\x4D\x18"))
        return std::make_unique<Unzstd>();
    return nullptr;
}

int open_for_reading(const std::string& path) {
    if (is_directory(path)) fail("%s is a folder, not a file", path.c_str());
    const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) fail("cannot open %s: %s", path.c_str(), std::strerror(errno));
    return descriptor;
}

}  // namespace

ByteInput::ByteInput(const std::string& path, Unpack unpack)
    : name_(path == "-" ? "stdin" : path),
      descriptor_(path == "-" ? STDIN_FILENO : open_for_reading(path)),
      may_be_packed_(unpack == Unpack::kYes),
      block_(new char[kBlockBytes]) {}

ByteInput::~ByteInput() {
    if (descriptor_ != STDIN_FILENO) ::close(descriptor_);
}

// Blocks are full but for the last, so that a pipe is read just as a file is.
bool ByteInput::refill() {
    size_t filled = 0;
    while (!ended_ && filled < kBlockBytes) {
        const ssize_t got = ::read(descriptor_, block_.get() + filled, kBlockBytes - filled);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) fail("cannot read %s: %s", name_.c_str(), std::strerror(errno));
        ended_ = got == 0;
        filled += got;
    }
    unread_ = {block_.get(), filled};
    if (file_position_ == 0 && may_be_packed_) unpacker_ = unpacker_for(unread_);
    file_position_ += filled;
    return filled > 0;
}

bool ByteInput::read(std::string& bytes) {
    if (unread_.empty()) refill();
    if (!unpacker_) {
        bytes += unread_;
        return !std::exchange(unread_, {}).empty();
    }
    const size_t start = bytes.size();
    size_t made = 0;
    bytes.resize(start + kBlockBytes);
    while (made < kBlockBytes) {
        const bool starved = unread_.empty() && !refill();
        if (starved && unpacker_->between_archives()) break;
        const size_t more = unpacker_->unpack(unread_, &bytes[start + made], kBlockBytes - made, name_);
        if (starved && more == 0) fail("%s is cut short: it ends inside its compressed data", name_.c_str());
        made += more;
    }
    bytes.resize(start + made);
    return made > 0;
}

uint64_t regular_file_size(const std::string& path) {
    struct stat status {};
    return path != "-" && ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

}  // namespace llmc
