#include "llmc/formats/safetensors.h"

#include <algorithm>
#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/formats/float_io.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

const char* type_name(DType dtype) { return dtype == DType::FP32 ? "F32" : dtype == DType::BF16 ? "BF16" : "F16"; }

// Other types than ours occur in files that we can use, such as GPT-2's boolean masks.
uint64_t element_bytes(const Json& type) {
    static const std::map<std::string, uint64_t> sizes = {
        {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2}, {"I16", 2}, {"F16", 2},
        {"BF16", 2}, {"U32", 4}, {"I32", 4}, {"F32", 4},     {"U64", 8},     {"I64", 8}, {"F64", 8}};
    const auto found = sizes.find(type.string());
    if (found == sizes.end()) type.refuse("that is not an element type that llmx knows");
    return found->second;
}

std::string read_header(const InputFile& file) {
    const char* path = file.path().c_str();
    char opening[8];
    if (file.size() < sizeof opening) fail("%s is too short to be a safetensors file", path);
    file.read_at(0, opening, sizeof opening);
    if (std::string_view(opening, sizeof opening) == "version ") {
        fail("%s is a Git LFS pointer, not the file itself; run `git lfs pull`", path);
    }
    const auto length = bit_cast<uint64_t>(opening);
    if (length > kMaxHeaderBytes) fail("%s is not a safetensors file: its header would be over 100 MB", path);
    if (length > file.size() - sizeof opening) fail("%s is cut short: it ends within its header", path);
    std::string header(length, '\0');
    file.read_at(sizeof opening, header.data(), length);
    return header;
}

std::string describe(const Shape& shape) {
    std::string text;
    for (size_t i = 0; i < std::min<size_t>(shape.size(), 8); i++) text += (i ? ", " : "") + std::to_string(shape[i]);
    return "(" + text + ")";
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& path) : file_(path) {
    const std::string text = read_header(file_);
    const uint64_t data_begin = sizeof(uint64_t) + text.size();
    const Json header = Json::parse(text, path);
    for (const Json& entry : header.members()) {
        if (entry.key() == "__metadata__") {
            if (entry.is_null()) continue;
            for (const Json& item : entry.members()) metadata_[item.key()] = item.string();
            continue;
        }
        Tensor& tensor = tensors_[entry.key()];
        tensor.type = entry.at("dtype").string();
        uint64_t bytes = element_bytes(entry.at("dtype"));
        for (const Json& extent : entry.at("shape").elements()) {
            tensor.shape.push_back(extent.integer(0));
            if (__builtin_mul_overflow(bytes, tensor.shape.back(), &bytes)) extent.refuse("the size overflows");
        }
        const Json& offsets = entry.at("data_offsets");
        if (offsets.elements().size() != 2) offsets.refuse("it must be a beginning and an end");
        tensor.begin = data_begin + offsets.elements()[0].integer(0);
        tensor.end = data_begin + offsets.elements()[1].integer(0);
        if (tensor.end < tensor.begin || tensor.end - tensor.begin != bytes) {
            offsets.refuse(format("the shape %s needs %" PRIu64 " bytes", describe(tensor.shape).c_str(), bytes));
        }
    }
    check_coverage(data_begin);
}

void SafetensorsFile::check_coverage(uint64_t data_begin) const {
    std::vector<std::tuple<uint64_t, uint64_t, const std::string*>> spans;
    for (const auto& [name, tensor] : tensors_) spans.emplace_back(tensor.begin, tensor.end, &name);
    std::sort(spans.begin(), spans.end());
    uint64_t covered = data_begin;
    for (const auto& [begin, end, name] : spans) {
        if (begin != covered) {
            fail("%s: tensor %s %s", path().c_str(), quote(*name).c_str(),
                 begin < covered ? "overlaps another" : "follows a gap");
        }
        covered = end;
    }
    if (covered != file_.size()) {
        fail("%s %s: it has %" PRIu64 " bytes, and its header describes %" PRIu64, path().c_str(),
             covered > file_.size() ? "is cut short" : "is too long", file_.size(), covered);
    }
}

std::vector<std::string> SafetensorsFile::names() const {
    std::vector<std::string> names;
    for (const auto& entry : tensors_) names.push_back(entry.first);
    return names;
}

const SafetensorsFile::Tensor& SafetensorsFile::find(const std::string& name) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) fail("%s has no tensor %s", path().c_str(), name.c_str());
    return found->second;
}

DType SafetensorsFile::float_type(const std::string& name) const {
    const std::string& type = find(name).type;
    for (const DType dtype : {DType::FP32, DType::BF16, DType::FP16}) {
        if (type == type_name(dtype)) return dtype;
    }
    fail("%s: tensor %s is %s; weights must be F32, BF16 or F16", path().c_str(), name.c_str(), type.c_str());
}

DType SafetensorsFile::expect(const std::string& name, const Shape& shape) const {
    const Shape& stored = find(name).shape;
    if (stored != shape) {
        fail("%s: tensor %s has the shape %s, but the model's configuration needs %s", path().c_str(), name.c_str(),
             describe(stored).c_str(), describe(shape).c_str());
    }
    return float_type(name);
}

void SafetensorsFile::read(const std::string& name, int64_t first, int64_t count, float* values) const {
    const DType dtype = float_type(name);
    read_floats(file_, find(name).begin + first * size_of(dtype), dtype, values, count);
}

void write_safetensors_header(OutputFile& file, const std::vector<NamedShape>& tensors, DType dtype,
                              const Metadata& metadata) {
    Json header = Json::object(), notes = Json::object();
    for (const auto& [key, value] : metadata) notes.append(key, value);
    header.append("__metadata__", notes);
    int64_t begin = 0;
    for (const auto& [name, shape] : tensors) {
        int64_t bytes = size_of(dtype);
        for (const int64_t extent : shape) bytes *= extent;
        header.append(name, Json::object()
                                .set("dtype", type_name(dtype))
                                .set("shape", Json::array(shape))
                                .set("data_offsets", Json::array().push(begin).push(begin + bytes)));
        begin += bytes;
    }
    std::string text = header.dump();
    text.resize(round_up(text.size(), 8), ' ');
    const uint64_t length = text.size();
    file.write(&length, sizeof length);
    file.write(text);
}

}  // namespace llmc
