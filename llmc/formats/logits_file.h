// Rows of logits as a NumPy .npy file of fp32, shaped (rows,V), for comparing a model with other programs.
#pragma once

#include <string>

#include "llmc/io/file.h"

namespace llmc {

class LogitsFile {
  public:
    LogitsFile(const std::string& path, int vocab_size);

    void append(const float* logits, int64_t rows);
    void commit();

  private:
    std::string header() const;

    OutputFile file_;
    int vocab_size_;
    int64_t rows_ = 0;
};

// Whether LogitsFile wrote it, and not NumPy.
bool is_logits_file(const std::string& path);

}  // namespace llmc
