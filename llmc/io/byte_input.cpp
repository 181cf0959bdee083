#include "llmc/io/byte_input.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cstring>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {

// One layer of an input: the file, a decompressor over the layer beneath, or an archive's member. Blocks are full but
// for the last, so that a pipe is read just as a file is.
class ByteInput::Blocks {
  public:
    using Source = std::function<size_t(char* to, size_t room)>;  // returns 0 at the end

    explicit Blocks(Source source) : source_(std::move(source)), block_(new char[kBytes]) {}

    // Empty at the end. A block lasts until the next is asked for.
    std::string_view peek() {
        if (filled_ > 0) return {block_.get(), filled_};
        while (!ended_ && filled_ < kBytes) {
            const size_t got = source_(&block_[filled_], kBytes - filled_);
            ended_ = got == 0;
            filled_ += got;
        }
        return {block_.get(), filled_};
    }

    std::string_view take() {
        const std::string_view block = peek();
        taken_ += std::exchange(filled_, 0);
        return block;
    }

    uint64_t bytes_taken() const { return taken_; }

  private:
    static constexpr size_t kBytes = 1 << 20;

    Source source_;
    std::unique_ptr<char[]> block_;
    size_t filled_ = 0;
    uint64_t taken_ = 0;
    bool ended_ = false;
};

namespace {

using Blocks = ByteInput::Blocks;

// gzip goes through zlib because libarchive (3.6) does not check its CRC, and so gives wrong text for a damaged file.
// Streams may be joined end to end, as by `cat a.gz b.gz`.
class Gunzip {
  public:
    Gunzip(std::shared_ptr<Blocks> from, std::string name) : from_(std::move(from)), name_(std::move(name)) {
        constexpr int kGzipWrapper = 16;
        if (inflateInit2(&stream_, MAX_WBITS + kGzipWrapper) != Z_OK) throw std::bad_alloc();
    }
    ~Gunzip() { inflateEnd(&stream_); }
    Gunzip(const Gunzip&) = delete;

    size_t read(char* to, size_t room) {
        stream_.next_out = reinterpret_cast<Bytef*>(to);
        stream_.avail_out = room;
        while (stream_.avail_out == room) {
            if (stream_.avail_in == 0) {
                const std::string_view block = from_->take();
                stream_.next_in = reinterpret_cast<const Bytef*>(block.data());
                stream_.avail_in = block.size();
            }
            if (status_ == Z_STREAM_END && stream_.avail_in == 0) break;
            if (status_ == Z_STREAM_END) inflateReset(&stream_);
            status_ = inflate(&stream_, Z_NO_FLUSH);
            if (status_ == Z_BUF_ERROR) fail("%s is cut short: it ends inside its compressed data", name_.c_str());
            if (status_ != Z_OK && status_ != Z_STREAM_END) {
                fail("%s is a damaged gzip file: %s", name_.c_str(), stream_.msg ? stream_.msg : zError(status_));
            }
        }
        return room - stream_.avail_out;
    }

  private:
    std::shared_ptr<Blocks> from_;
    std::string name_;
    z_stream stream_{};
    int status_ = Z_OK;
};

// A reader of libarchive's. Its user says which formats it takes, and then opens it.
class ArchiveReader {
  public:
    explicit ArchiveReader(std::string name) : name_(std::move(name)), handle_(archive_read_new(), archive_read_free) {
        if (!handle_) throw std::bad_alloc();
    }
    archive* get() const { return handle_.get(); }

    void open(const Descriptor& file) { check(archive_read_open_fd(get(), file.get(), 1 << 16)); }
    void open(std::shared_ptr<Blocks> from) {
        from_ = std::move(from);
        check(archive_read_open(get(), this, nullptr, next_block, nullptr));
    }

    // Null at the end.
    archive_entry* next_entry() {
        // libarchive gives names in the thread's locale, and none at all if that cannot spell them.
        static const locale_t utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
        const locale_t before = ::uselocale(utf8);
        archive_entry* entry = nullptr;
        const int status = archive_read_next_header(get(), &entry);
        if (status == ARCHIVE_OK) archive_entry_pathname(entry);  // converts the name, and keeps it
        ::uselocale(before);
        check(status == ARCHIVE_WARN ? ARCHIVE_OK : status);  // of names and attributes, not of the data
        return status == ARCHIVE_EOF ? nullptr : entry;
    }

    size_t read(char* to, size_t room) { return check(archive_read_data(get(), to, room)); }

    // A decompressor stops in silence at bytes that start no further stream, as when that stream's header is damaged.
    void expect_end() {
        const bool took_all = static_cast<uint64_t>(archive_filter_bytes(get(), -1)) == from_->bytes_taken();
        if (!took_all || !from_->peek().empty()) fail("%s is damaged: bytes follow its compressed data", name_.c_str());
    }

  private:
    // An exception must not pass through the library's C frames, so `check` throws it again.
    static la_ssize_t next_block(archive*, void* self, const void** bytes) {
        auto& reader = *static_cast<ArchiveReader*>(self);
        try {
            const std::string_view block = reader.from_->take();
            *bytes = block.data();
            return static_cast<la_ssize_t>(block.size());
        } catch (...) {
            reader.thrown_ = std::current_exception();
            return ARCHIVE_FATAL;
        }
    }

    size_t check(la_ssize_t result) const {
        if (thrown_) std::rethrow_exception(thrown_);
        if (result >= 0) return result;
        const char* cause = archive_error_string(get());
        fail("cannot unpack %s, which may be damaged or cut short: %s", name_.c_str(),
             cause ? cause : "no cause is given");
    }

    std::string name_;
    std::shared_ptr<Blocks> from_;
    std::exception_ptr thrown_;
    std::unique_ptr<archive, int (*)(archive*)> handle_;
};

Descriptor open_for_reading(const std::string& path) {
    if (path != "-" && is_directory(path)) fail("%s is a folder, not a file", path.c_str());
    const int number =
        path == "-" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (number < 0) fail("cannot open %s: %s", path == "-" ? "stdin" : path.c_str(), std::strerror(errno));
    return Descriptor(number);
}

}  // namespace

Descriptor::~Descriptor() {
    if (number_ >= 0) ::close(number_);
}

ByteInput::ByteInput(const std::string& path, Unpack unpack)
    : name_(path == "-" ? "stdin" : path), file_(open_for_reading(path)), may_be_compressed_(unpack == Unpack::kYes) {
    blocks_ = std::make_shared<Blocks>([this](char* to, size_t room) {
        const ssize_t got = TEMP_FAILURE_RETRY(::read(file_.get(), to, room));
        if (got < 0) fail("cannot read %s: %s", name_.c_str(), std::strerror(errno));
        bytes_read_ += got;
        return got;
    });
}

ByteInput::ByteInput(const ByteInput& archive, const std::string& path, std::shared_ptr<Blocks> blocks)
    : name_(archive.name_ + "/" + path), archive_(&archive), blocks_(std::move(blocks)) {}

// The first call puts the decompressors in place.
ByteInput::Blocks& ByteInput::blocks() {
    if (!std::exchange(may_be_compressed_, false) || blocks_->peek().empty()) return *blocks_;
    if (starts_with(blocks_->peek(), "\x1F\x8B")) {
        const auto gunzip = std::make_shared<Gunzip>(blocks_, name_);
        blocks_ = std::make_shared<Blocks>([gunzip](char* to, size_t room) { return gunzip->read(to, room); });
        is_compressed_ = true;
        return *blocks_;
    }
    const auto reader = std::make_shared<ArchiveReader>(name_);
    archive_read_support_filter_zstd(reader->get());
    archive_read_support_filter_xz(reader->get());
    archive_read_support_filter_bzip2(reader->get());
    archive_read_support_format_raw(reader->get());  // which passes on whatever the filters give
    archive_read_support_format_empty(reader->get());
    reader->open(blocks_);
    const bool is_empty = !reader->next_entry();
    is_compressed_ = archive_filter_count(reader->get()) > 1;
    blocks_ = std::make_shared<Blocks>([reader, is_empty](char* to, size_t room) {
        const size_t got = is_empty ? 0 : reader->read(to, room);
        if (got == 0) reader->expect_end();
        return got;
    });
    return *blocks_;
}

std::string_view ByteInput::peek() { return blocks().peek(); }

bool ByteInput::read(std::string& bytes) {
    const std::string_view block = blocks().take();
    bytes += block;
    return !block.empty();
}

uint64_t ByteInput::file_position() const {
    if (archive_) return archive_->file_position();
    const off_t offset = ::lseek(file_.get(), 0, SEEK_CUR);  // which whoever has `as_regular_file` moves too
    return offset < 0 ? bytes_read_ : offset;
}

Descriptor ByteInput::as_regular_file() {
    Blocks& from = blocks();
    if (!archive_ && !is_compressed_ && ::lseek(file_.get(), 0, SEEK_SET) == 0) {
        return Descriptor(::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0));
    }
    const char* chosen = std::getenv("TMPDIR");
    const std::string folder = chosen && *chosen ? chosen : "/tmp";
    const auto refuse = [&] {
        fail("cannot copy %s to %s, to read it out of order: %s. TMPDIR names another folder", name_.c_str(),
             folder.c_str(), std::strerror(errno));
    };
    std::string path = join_path(folder, "llmx-XXXXXX");
    Descriptor copy(::mkostemp(path.data(), O_CLOEXEC));
    if (copy.get() < 0) refuse();
    ::unlink(path.c_str());
    for (std::string_view rest; !rest.empty() || !(rest = from.take()).empty();) {
        const ssize_t written = TEMP_FAILURE_RETRY(::write(copy.get(), rest.data(), rest.size()));
        if (written < 0) refuse();
        rest.remove_prefix(written);
    }
    ::lseek(copy.get(), 0, SEEK_SET);
    return copy;
}

void ByteInput::for_each_member(Archive kind, const VisitMember& visit) {
    const Descriptor zip = kind == Archive::kZip ? as_regular_file() : Descriptor();
    ArchiveReader reader(name_);
    if (kind == Archive::kZip) {
        archive_read_support_format_zip_seekable(reader.get());
        reader.open(zip);
    } else {
        // Reading on past the end marker takes `cat a.tar b.tar` whole, and reaches the compressed stream's checksum.
        archive_read_support_format_tar(reader.get());
        archive_read_set_format_option(reader.get(), "tar", "read_concatenated_archives", "1");
        blocks();
        reader.open(blocks_);
    }
    while (archive_entry* entry = reader.next_entry()) {
        if (archive_entry_filetype(entry) == AE_IFDIR) continue;
        const char* path = archive_entry_pathname(entry);
        if (!path) fail("%s has a member whose name cannot be read; unpack it first", name_.c_str());
        ByteInput member(*this, path,
                         std::make_shared<Blocks>([&](char* to, size_t room) { return reader.read(to, room); }));
        const bool is_file = archive_entry_filetype(entry) == AE_IFREG && !archive_entry_hardlink(entry);
        if (!visit(path, is_file ? &member : nullptr)) return;
    }
}

uint64_t regular_file_size(const std::string& path) {
    struct stat status {};
    return path != "-" && ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
}

}  // namespace llmc
