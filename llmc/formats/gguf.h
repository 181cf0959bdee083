// Writes GGUF version 3, the container that llama.cpp reads: typed settings, then aligned tensors.
#pragma once

#include <string>
#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/io/file.h"

namespace llmc {

// Give all settings and declare all tensors, call write_header, then write the tensors in the order declared.
class GgufWriter {
  public:
    explicit GgufWriter(OutputFile& file) : file_(file) {}

    void set_integer(const std::string& key, uint32_t value);
    void set_real(const std::string& key, float value);
    void set_boolean(const std::string& key, bool value);
    void set_text(const std::string& key, const std::string& value);
    void set_texts(const std::string& key, const std::vector<std::string>& values);
    void set_integers(const std::string& key, const std::vector<int32_t>& values);
    void set_reals(const std::string& key, const std::vector<float>& values);

    // `shape` is row-major: the last extent is the contiguous one.
    void declare(const std::string& name, DType dtype, const std::vector<int64_t>& shape);
    void write_header();
    void write_tensor(const float* values);  // rounded to the declared type

  private:
    struct Tensor {
        DType dtype;
        int64_t count;
    };
    void begin_setting(const std::string& key, uint32_t type);
    void pad();

    OutputFile& file_;
    std::string settings_, directory_;  // encoded
    uint64_t setting_count_ = 0, data_bytes_ = 0;
    std::vector<Tensor> tensors_;
    size_t tensors_written_ = 0;
};

}  // namespace llmc
