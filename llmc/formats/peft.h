// A LoRA adapter as Hugging Face's PEFT library keeps it: a folder with a config and the adapter's weights.
#pragma once

#include <string>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/model/adapter.h"

namespace llmc {

constexpr const char* kPeftConfigFile = "adapter_config.json";
constexpr const char* kPeftWeightsFile = "adapter_model.safetensors";

// Refuses every setting that makes it more than plain or rank-stabilised LoRA.
Json load_peft_config(const std::string& folder);
// For a base model of this config. A tensor that is not an A or a B of a block's matrix is an Error.
std::vector<LowRankUpdate> read_peft_updates(const std::string& folder, const Json& peft, const ModelConfig& config);

// Writes those two files into a folder that exists.
void write_peft(const std::string& folder, const Adapter& adapter);

}  // namespace llmc
