#include "llmc/formats/logits_file.h"

#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/io/utf8.h"

namespace llmc {

LogitsFile::LogitsFile(const std::string& path, int vocab_size) : file_(path), vocab_size_(vocab_size) {
    file_.write(header());
}

// Of one length for any row count, so that `commit` can write it again in place.
std::string LogitsFile::header() const {
    constexpr size_t kLength = 128, kPrefix = 10;
    std::string text = std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(kLength - kPrefix) + '\0';
    text += format("{'descr': '<f4', 'fortran_order': False, 'shape': (%" PRId64 ", %d)}", rows_, vocab_size_);
    text.resize(kLength - 1, ' ');
    return text + '\n';
}

void LogitsFile::append(const float* logits, int64_t rows) {
    file_.write(logits, rows * vocab_size_ * sizeof(float));
    rows_ += rows;
}

void LogitsFile::commit() {
    const std::string text = header();
    file_.write_at(0, text.data(), text.size());
    file_.commit();
}

// NumPy ends the header's last item with a comma, and we do not.
bool is_logits_file(const std::string& path) {
    const std::string header = first_bytes(path, 128);
    return starts_with(header, "\x93NUMPY") && header.find("{'descr': '<f4'") != std::string::npos &&
           header.find(")} ") != std::string::npos;
}

}  // namespace llmc
