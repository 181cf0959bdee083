// llm.c's model files: version 3 (fp32) and version 5 (bf16). Any build reads and writes both.
#pragma once

#include <memory>
#include <string>

#include "llmc/gpt2.h"
#include "llmc/model/weights.h"

namespace llmc {

// Checks every header field and the file's size, and reads no weights yet. It needs no device.
// Padding rows read as zero whatever the file holds.
Weights open_model_file(const std::string& path);
std::unique_ptr<Model> load_model_file(const std::string& path);

// What of a configuration the format cannot hold, as in "RMSNorm (norm is rms)"; empty if it can hold all.
std::string beyond_model_file(const ModelConfig& config);
// `precision` is FP32 or BF16. For a Model, pass weights_of(model).
void write_model_file(const std::string& path, const Weights& weights, DType precision);

}  // namespace llmc
