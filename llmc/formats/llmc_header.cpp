#include "llmc/formats/llmc_header.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "llmc/base/error.h"
#include "llmc/io/signature.h"
#include "llmc/io/utf8.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "llm.c's files are little-endian, and are read as they lie");

namespace llmc {
namespace {

const char* name_of(FileKind kind) {
    switch (kind) {
        case FileKind::kModel: return "a model";
        case FileKind::kDebugState: return "a debug state";
        case FileKind::kTokenizer: return "a tokenizer";
        case FileKind::kShard16: return "a token shard";
        case FileKind::kShard32: return "a 32-bit token shard";
        case FileKind::kEval: return "a multiple-choice eval file";
        case FileKind::kTrainState: return "a training state";
    }
    return nullptr;
}

FileKind magic_of(const InputFile& file) {
    FileKind kind{};
    if (file.size() >= sizeof kind) file.read_at(0, &kind, sizeof kind);
    return kind;
}

}  // namespace

Header make_header(FileKind kind, int32_t version, std::initializer_list<int32_t> slots) {
    Header header{static_cast<int32_t>(kind), version};
    std::copy(slots.begin(), slots.end(), header.begin() + 2);
    return header;
}

void write_header(OutputFile& file, const Header& header) { file.write_at(0, header.data(), kHeaderBytes); }

bool has_magic(const InputFile& file, FileKind kind) { return magic_of(file) == kind; }

bool is_file_of_kind(const std::string& path, FileKind kind) {
    return first_bytes(path, sizeof kind) == std::string_view(reinterpret_cast<const char*>(&kind), sizeof kind);
}

std::string describe_contents(const InputFile& file) {
    if (file.size() == 0) return "empty";
    if (const char* name = name_of(magic_of(file))) return name;
    std::string start(std::min(file.size(), kHeaderBytes), '\0');
    file.read_at(0, start.data(), start.size());
    if (const char* name = foreign_format(start)) return name;
    if (start.find('\0') != std::string::npos || valid_utf8_length(start) + 3 < start.size()) {
        return "binary data with no llm.c header";
    }
    if (starts_with(start, "<!") || starts_with(start, "<html")) return "a web page (a failed download?)";
    return start[0] == '{' ? "JSON" : "text";
}

Header read_header(const InputFile& file, FileKind kind, std::initializer_list<int32_t> versions) {
    const char* path = file.path().c_str();
    if (!has_magic(file, kind)) {
        fail("%s is %s, not %s (which opens with the magic number %d)", path, describe_contents(file).c_str(),
             name_of(kind), static_cast<int>(kind));
    }
    Header header;
    file.read_at(0, header.data(), kHeaderBytes);
    if (std::find(versions.begin(), versions.end(), header[1]) == versions.end()) {
        std::string known;
        for (const int32_t version : versions) known += (known.empty() ? "" : " or ") + std::to_string(version);
        fail("%s is %s of version %d; only version %s can be read", path, name_of(kind), header[1], known.c_str());
    }
    return header;
}

void expect_size(const InputFile& file, uint64_t bytes) {
    if (file.size() == bytes) return;
    fail("%s is %s: it has %" PRIu64 " bytes, and its header implies %" PRIu64, file.path().c_str(),
         file.size() < bytes ? "cut short" : "too long", file.size(), bytes);
}

uint64_t header_uint64(const Header& header, int slot) {
    uint64_t value;
    std::memcpy(&value, &header[slot], sizeof value);
    return value;
}

void set_header_uint64(Header& header, int slot, uint64_t value) { std::memcpy(&header[slot], &value, sizeof value); }

}  // namespace llmc
