#include "llmc/formats/shard.h"

#include <algorithm>
#include <cinttypes>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/formats/llmc_header.h"

namespace llmc {
namespace {

constexpr int32_t kVersion16 = 1, kVersion32 = 7;
constexpr int32_t kWithPrompts = 100, kWithConversations = 200;  // one is added to the version
constexpr int64_t kBlockTokens = 1 << 18;                        // converted at a time

bool needs_32_bits(int vocab_size) { return vocab_size > 1 << 16; }

}  // namespace

ShardReader::ShardReader(const std::string& path) : file_(path) {
    const bool wide = has_magic(file_, FileKind::kShard32);
    const int32_t plain = wide ? kVersion32 : kVersion16;
    const Header header = read_header(file_, wide ? FileKind::kShard32 : FileKind::kShard16,
                                      {plain, plain + kWithPrompts, plain + kWithConversations});
    has_conversations_ = header[1] > kWithConversations;
    if (header[2] < 0) fail("%s is damaged: its header gives %d tokens", path.c_str(), header[2]);
    size_ = header[2];
    bytes_per_token_ = wide ? 4 : 2;
    if (header[1] > kWithPrompts) {
        separator_ = header[3];
        separator_begins_text_ = header[4] == 1;
        if (separator_ < 0) fail("%s is damaged: its header gives the separator %d", path.c_str(), separator_);
    }
    expect_size(file_,
                kHeaderBytes + size_ * bytes_per_token_ + (has_prompts() + has_conversations_) * ((size_ + 7) / 8));
}

void ShardReader::read(int64_t first, int64_t count, int* to, int vocab_size) const {
    if (first < 0 || count < 0 || count > size_ - first) {
        fail("%s has %" PRId64 " tokens; cannot read %" PRId64 " from position %" PRId64, path().c_str(), size_, count,
             first);
    }
    const uint64_t offset = kHeaderBytes + first * bytes_per_token_;
    if (bytes_per_token_ == 4) {
        file_.read_at(offset, to, count * 4);
    } else {
        std::vector<uint16_t> narrow(count);
        file_.read_at(offset, narrow.data(), count * 2);
        std::copy(narrow.begin(), narrow.end(), to);
    }
    for (int64_t i = 0; i < count; i++) {
        if (to[i] >= 0 && to[i] < vocab_size) continue;
        fail("%s has token id %u at position %" PRId64
             ", outside the vocabulary of %d; was it made with another "
             "tokenizer?",
             path().c_str(), static_cast<unsigned>(to[i]), first + i, vocab_size);
    }
}

void ShardReader::prefetch(int64_t first, int64_t count) const {
    file_.prefetch(kHeaderBytes + first * bytes_per_token_, count * bytes_per_token_);
    if (has_prompts()) file_.prefetch(kHeaderBytes + size_ * bytes_per_token_ + first / 8, count / 8 + 2);
}

void ShardReader::read_marked(int64_t first, int64_t count, int* to, int vocab_size) const {
    read(first, count, to, vocab_size);
    if (!has_prompts()) return;
    if (separator_ >= vocab_size) {
        fail("%s has the separator %d, outside the vocabulary of %d", path().c_str(), separator_, vocab_size);
    }
    std::vector<uint8_t> marks((first + count + 7) / 8 - first / 8);
    const auto apply = [&](int64_t bits_at, int (*mark)(int)) {
        file_.read_at(kHeaderBytes + size_ * bytes_per_token_ + bits_at + first / 8, marks.data(), marks.size());
        for (int64_t i = 0, bit = first % 8; i < count; i++, bit++) {
            if (marks[bit / 8] >> bit % 8 & 1) to[i] = mark(to[i]);
        }
    };
    if (has_conversations_) apply((size_ + 7) / 8, in_conversation);
    apply(0, as_prompt);
}

ShardWriter::ShardWriter(const std::string& path, int vocab_size, int separator, bool separator_begins_text)
    : file_(path), vocab_size_(vocab_size), separator_(separator), separator_begins_text_(separator_begins_text) {
    write_header(file_, Header{});
}

void ShardWriter::write(const int* ids, int64_t count) {
    const auto is_marked = [](int id) { return id != without_mark(id); };
    if (separator_ < 0 || std::none_of(ids, ids + count, is_marked)) return write_unmarked(ids, count);
    std::vector<int> plain(count);
    marks_.resize((size_ + count + 7) / 8);
    for (int64_t i = 0, bit = size_; i < count; i++, bit++) {
        plain[i] = without_mark(ids[i]);
        marks_[bit / 8] |= is_prompt(ids[i]) << bit % 8;
        if (!is_in_conversation(ids[i])) continue;
        conversation_marks_.resize(marks_.size());
        conversation_marks_[bit / 8] |= 1 << bit % 8;
    }
    write_unmarked(plain.data(), count);
}

void ShardWriter::write_unmarked(const int* ids, int64_t count) {
    const char* path = file_.path().c_str();
    if (count > kMaxShardTokens - size_) fail("%s: a shard holds at most %" PRId64 " tokens", path, kMaxShardTokens);
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= vocab_size_) {
            fail("%s: token id %d is outside the vocabulary of %d", path, ids[i], vocab_size_);
        }
    }
    if (needs_32_bits(vocab_size_)) {
        file_.write(ids, count * 4);
    } else {
        for (int64_t done = 0; done < count; done += kBlockTokens) {
            const std::vector<uint16_t> narrow(ids + done, ids + std::min(count, done + kBlockTokens));
            file_.write(narrow.data(), narrow.size() * 2);
        }
    }
    size_ += count;
}

void ShardWriter::commit() {
    const auto count = static_cast<int32_t>(size_);
    Header header = needs_32_bits(vocab_size_) ? make_header(FileKind::kShard32, kVersion32, {count})
                                               : make_header(FileKind::kShard16, kVersion16, {count});
    if (!marks_.empty()) {
        header[1] += conversation_marks_.empty() ? kWithPrompts : kWithConversations;
        header[3] = separator_;
        header[4] = separator_begins_text_;
        for (std::vector<uint8_t>* bits : {&marks_, &conversation_marks_}) {
            if (bits->empty()) continue;
            bits->resize((size_ + 7) / 8);
            file_.write(bits->data(), bits->size());
        }
    }
    write_header(file_, header);
    file_.commit();
}

}  // namespace llmc
