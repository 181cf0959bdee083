// How other programs' formats see our model: as one of two families, with fused tensors in parts and no padding.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/safetensors.h"
#include "llmc/model/weights.h"

namespace llmc {

enum class ModelFamily { Gpt2, Llama };  // Qwen, Mistral, SmolLM3 and Apertus are of Llama's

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

// In `names`, {} stands for the layer, and + joins Q, K and V, gate and up, or the gains of Q and K.
std::vector<TensorPart> tensor_parts(const ModelConfig& config, const TensorSpec& spec, const std::string& names,
                                     int layer);
// Such names, each of the form PREFIXpart.KIND.
std::string part_names(const char* prefix, std::initializer_list<const char*> parts, const char* kind);

// Other programs have no fixed QK gain, embedding norm or document masks, and need none. The gain becomes a learned
// one, the norm is applied to the table's rows beforehand, and on a single document the masks do nothing.
ModelConfig in_stock_terms(ModelConfig config);
// The same network under `wider`, which is in_stock_terms of its config, and may have more biases or an untied head.
Weights restated(const Weights& weights, const ModelConfig& wider);

}  // namespace llmc
