// Hugging Face's config.json for the architectures below, in the spellings of transformers 4 and 5.
#pragma once

#include <vector>

#include "llmc/gpt2.h"
#include "llmc/io/json.h"

namespace llmc {

// An option that is not implemented is an Error that names it. A leftover key that transformers ignores gets a notice.
ModelConfig config_from_hf(const Json& json);

// Qwen3 is Llama with QK-norm. Apertus is that with an ungated MLP, which for us must be squared ReLU.
// Mistral is Llama with a window in every layer. SmolLM3 may have RoPE, or the window, in only some.
enum class HfArchitecture { Gpt2, Llama, Qwen2, Qwen3, Apertus, Mistral, SmolLm3 };

// The configuration in_stock_terms, and with the biases that the architecture cannot do without.
ModelConfig widen_for_hf(ModelConfig config, HfArchitecture architecture);
// Describes widen_for_hf(config), and notes under kOwnHfKey what is needed to get `config` back.
Json config_to_hf(const ModelConfig& config, HfArchitecture architecture, DType dtype);
// What of a configuration that leaves out; empty if nothing.
std::string beyond_hf(const ModelConfig& config, HfArchitecture architecture);

constexpr const char* kOwnHfKey = "llmx";
constexpr uint64_t kMaxHfConfigBytes = 1 << 20;

struct OptionalBias {
    const char* name;  // in kOwnHfKey's "zero_biases"
    bool ModelConfig::*present;
    std::vector<TensorId> tensors;
};
const std::vector<OptionalBias>& optional_biases();

}  // namespace llmc
