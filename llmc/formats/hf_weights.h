// The weights of a Hugging Face folder: model.safetensors, or the shards that an index lists.
#pragma once

#include <string>
#include <vector>

#include "llmc/formats/tensor_parts.h"
#include "llmc/io/json.h"
#include "llmc/model/weights.h"

namespace llmc {

constexpr const char* kHfWeightsFile = "model.safetensors";
constexpr const char* kHfIndexFile = "model.safetensors.index.json";

// The tensors that hold one layer of ours. GPT-2's names lack their "transformer.".
std::vector<TensorPart> hf_parts(const ModelConfig& config, const TensorSpec& spec, int layer);

// The files that an index names, each once. They are plain names, so they stay within the folder.
std::vector<std::string> hf_shard_names(const std::string& index_path);

// `config` is the folder's config.json. A tensor that is missing, misshapen or left over is an Error.
Weights open_hf_weights(const std::string& folder, const Json& config);
// One file in weights.dtype. The configuration must be one that widen_for_hf gives.
void write_hf_weights(const std::string& path, const Weights& weights);

}  // namespace llmc
