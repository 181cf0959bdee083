// How other programs' formats see our model: as one of two families, with fused tensors in parts and no padding.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/safetensors.h"
#include "llmc/model/weights.h"

namespace llmc {

enum class ModelFamily { Gpt2, Llama };  // Qwen2 is of Llama's

// The one that a configuration is nearest to. Whether it is one is for each format to say.
ModelFamily family_of(const ModelConfig& config);
// inexpressible_part for a format that has both families, as in "RoPE together with GELU (activation is gelu)".
std::string beyond_family(const ModelConfig& config, const ModelConfig& expressible);

// A run of the rows of one layer of a tensor.
struct TensorPart {
    std::string name;
    int64_t first_row, rows, cols;
    bool is_vector;

    Shape shape() const { return is_vector ? Shape{rows} : Shape{rows, cols}; }
    int64_t offset() const { return first_row * cols; }
    int64_t size() const { return rows * cols; }
};

// In `names`, {} stands for the layer, and + joins Q, K and V, or gate and up.
std::vector<TensorPart> tensor_parts(const ModelConfig& config, const TensorSpec& spec, const std::string& names,
                                     int layer);
// Such names, each of the form PREFIXpart.KIND.
std::string part_names(const char* prefix, std::initializer_list<const char*> parts, const char* kind);

// The same network under a configuration that has more biases, which are zero.
Weights with_zero_biases(const Weights& weights, const ModelConfig& wider);

}  // namespace llmc
