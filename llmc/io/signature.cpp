#include "llmc/io/signature.h"

#include <utility>

#include "llmc/io/utf8.h"

namespace llmc {

const char* foreign_format(std::string_view first_bytes) {
    using namespace std::string_view_literals;
    static constexpr std::pair<std::string_view, const char*> kSignatures[] = {
        {"version https://git-lfs", "a Git LFS pointer (run `git lfs pull`)"},
        {"\x1F\x8B", "a gzip archive"},
        {"\x28\xB5\x2F\xFD", "a zstd archive"},
        {"\xFD\x37zXZ", "an xz archive"},
        {"PK\x03\x04", "a zip archive (or a .docx, .xlsx, .epub or PyTorch file)"},
        {"PAR1\x15", "a Parquet file"},
        {"ARROW1\0\0"sv, "an Arrow file"},
        {"7z\xBC\xAF\x27\x1C", "a 7z archive"},
        {"Rar!\x1A\x07", "a RAR archive"},
        {"%PDF-", "a PDF"},
        {"{\\rtf", "an RTF document"},
        {"\x93NUMPY", "a NumPy array"},
        {"GGUF\x03\0"sv, "a GGUF model"},
    };
    for (const auto& [signature, name] : kSignatures) {
        if (starts_with(first_bytes, signature)) return name;
    }
    const auto holds = [&](size_t offset, std::string_view part) {
        return offset < first_bytes.size() && starts_with(first_bytes.substr(offset), part);
    };
    if (holds(0, "BZh") && holds(4, "1AY&SY")) return "a bzip2 archive";
    if (holds(257, "ustar\0"sv) || holds(257, "ustar  \0"sv)) return "a tar archive";
    if (holds(5, "\0\0\0{\""sv)) return "a safetensors file";
    return nullptr;
}

}  // namespace llmc
