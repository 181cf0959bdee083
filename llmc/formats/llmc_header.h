// The 256 int32 that open every llm.c file: a magic number, a version, then slots that depend on the kind of file.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "llmc/io/file.h"

namespace llmc {

enum class FileKind : int32_t {
    kModel = 20240326,
    kDebugState = 20240327,
    kTokenizer = 20240328,
    kShard16 = 20240520,
    kEval = 20240522,
    kTrainState = 20240527,
    kShard32 = 20240801,
};

using Header = std::array<int32_t, 256>;
constexpr uint64_t kHeaderBytes = sizeof(Header);

// `slots` follow the version; the rest are zero.
Header make_header(FileKind kind, int32_t version, std::initializer_list<int32_t> slots = {});
// At the start of the file, before or after the body has been written.
void write_header(OutputFile& file, const Header& header);

// Refuses another kind of file, saying what it really is, and a version that is not listed.
Header read_header(const InputFile& file, FileKind kind, std::initializer_list<int32_t> versions);
bool has_magic(const InputFile& file, FileKind kind);
bool is_file_of_kind(const std::string& path, FileKind kind);  // by that number; false if it cannot be read
// A guess from the first bytes, for messages: "a token shard", "a Git LFS pointer", "text", ...
std::string describe_contents(const InputFile& file);

// Refuses a file that is not exactly as long as its header implies. `bytes` includes the header.
void expect_size(const InputFile& file, uint64_t bytes);

// A 64-bit value held in slots `slot` and `slot + 1`.
uint64_t header_uint64(const Header& header, int slot);
void set_header_uint64(Header& header, int slot, uint64_t value);

}  // namespace llmc
