#include "llmc/formats/gguf.h"

#include "llmc/formats/float_io.h"

namespace llmc {
namespace {

constexpr int64_t kAlignment = 32;  // the format's default
enum ValueType : uint32_t { kUint32 = 4, kInt32 = 5, kFloat32 = 6, kBool = 7, kString = 8, kArray = 9 };

uint32_t tensor_type(DType dtype) { return dtype == DType::FP32 ? 0 : dtype == DType::FP16 ? 1 : 30; }

template <class Number>
void put(std::string& bytes, Number value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put_text(std::string& bytes, const std::string& text) {
    put<uint64_t>(bytes, text.size());
    bytes += text;
}

}  // namespace

void GgufWriter::begin_setting(const std::string& key, uint32_t type) {
    put_text(settings_, key);
    put(settings_, type);
    setting_count_++;
}

void GgufWriter::set_integer(const std::string& key, uint32_t value) {
    begin_setting(key, kUint32);
    put(settings_, value);
}

void GgufWriter::set_real(const std::string& key, float value) {
    begin_setting(key, kFloat32);
    put(settings_, value);
}

void GgufWriter::set_boolean(const std::string& key, bool value) {
    begin_setting(key, kBool);
    put<uint8_t>(settings_, value);
}

void GgufWriter::set_text(const std::string& key, const std::string& value) {
    begin_setting(key, kString);
    put_text(settings_, value);
}

void GgufWriter::set_texts(const std::string& key, const std::vector<std::string>& values) {
    begin_setting(key, kArray);
    put(settings_, kString);
    put<uint64_t>(settings_, values.size());
    for (const std::string& value : values) put_text(settings_, value);
}

void GgufWriter::set_integers(const std::string& key, const std::vector<int32_t>& values) {
    begin_setting(key, kArray);
    put(settings_, kInt32);
    put<uint64_t>(settings_, values.size());
    for (const int32_t value : values) put(settings_, value);
}

void GgufWriter::set_reals(const std::string& key, const std::vector<float>& values) {
    begin_setting(key, kArray);
    put(settings_, kFloat32);
    put<uint64_t>(settings_, values.size());
    for (const float value : values) put(settings_, value);
}

void GgufWriter::declare(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
    put_text(directory_, name);
    put<uint32_t>(directory_, shape.size());
    int64_t count = 1;
    for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) {  // the contiguous one first
        put<uint64_t>(directory_, *extent);
        count *= *extent;
    }
    put(directory_, tensor_type(dtype));
    put(directory_, data_bytes_);
    data_bytes_ += round_up(count * size_of(dtype), kAlignment);
    tensors_.push_back({dtype, count});
}

void GgufWriter::write_header() {
    std::string header = "GGUF";
    put<uint32_t>(header, 3);
    put<uint64_t>(header, tensors_.size());
    put(header, setting_count_);
    file_.write(header + settings_ + directory_);
    pad();
}

void GgufWriter::write_tensor(const float* values) {
    const Tensor& tensor = tensors_.at(tensors_written_++);
    write_floats(file_, tensor.dtype, values, tensor.count);
    pad();
}

void GgufWriter::pad() { file_.write(std::string(round_up(file_.size(), kAlignment) - file_.size(), '\0')); }

}  // namespace llmc
