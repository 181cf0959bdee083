// The safetensors container: a JSON header, then row-major little-endian tensors.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/io/file.h"

namespace llmc {

using Shape = std::vector<int64_t>;
using Metadata = std::map<std::string, std::string>;

// Opening checks that the tensors' sizes match their shapes and that they cover the file exactly.
class SafetensorsFile {
  public:
    explicit SafetensorsFile(const std::string& path);

    const std::string& path() const { return file_.path(); }
    const Metadata& metadata() const { return metadata_; }
    std::vector<std::string> names() const;

    // The element type of a tensor that must be there, with this shape, in F32, BF16 or F16.
    DType expect(const std::string& name, const Shape& shape) const;
    // Elements `first` to `first + count - 1` of a tensor that `expect` accepts.
    void read(const std::string& name, int64_t first, int64_t count, float* values) const;

  private:
    struct Tensor {
        std::string type;
        Shape shape;
        uint64_t begin, end;  // in the file
    };
    const Tensor& find(const std::string& name) const;
    DType float_type(const std::string& name) const;
    void check_coverage(uint64_t data_begin) const;

    InputFile file_;
    Metadata metadata_;
    std::map<std::string, Tensor> tensors_;
};

struct NamedShape {
    std::string name;
    Shape shape;
};

// Begins an empty file. The caller then appends each tensor in this order, with write_floats.
void write_safetensors_header(OutputFile& file, const std::vector<NamedShape>& tensors, DType dtype,
                              const Metadata& metadata);

}  // namespace llmc
