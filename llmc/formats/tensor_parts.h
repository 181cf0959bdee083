// How other programs' formats see our model: as one of two families, with fused tensors in parts and no padding.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/safetensors.h"
#include "llmc/model/weights.h"

namespace llmc {

enum class ModelFamily { Gpt2, Llama };  // Qwen2 is of Llama's

ModelFamily family_of(const ModelConfig& config);
// What makes a configuration neither a GPT-2 nor a Llama, as in "ALiBi positions"; empty if it is one.
std::string beyond_families(const ModelConfig& config);

// A run of the rows of one layer of a tensor.
struct TensorPart {
    std::string name;
    int64_t first_row, rows, cols;
    bool is_vector;

    Shape shape() const { return is_vector ? Shape{rows} : Shape{rows, cols}; }
    int64_t offset() const { return first_row * cols; }
    int64_t size() const { return rows * cols; }
};

// `names` is spelled as in the tensor table: {} stands for the layer, and + joins Q, K and V, or gate and up.
std::vector<TensorPart> tensor_parts(const ModelConfig& config, const TensorSpec& spec, const std::string& names,
                                     int layer);

// The same network under a configuration that has more biases, which are zero.
Weights with_zero_biases(const Weights& weights, const ModelConfig& wider);

}  // namespace llmc
