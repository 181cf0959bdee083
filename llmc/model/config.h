// Particular configs: the presets of --arch, llm.c's descriptors, and what the fused decoder can run.
#pragma once

#include <string>

#include "llmc/model/config_fields.h"

namespace llmc {

constexpr int kGpt2VocabSize = 50257;

// The next multiple of 128, as llm.c's writers pad a vocabulary.
int padded_vocabulary(int vocab_size);
// 4C, or for a gated activation the width that has about as many parameters.
int usual_hidden_width(int channels, Activation activation);

// An architecture is a set of field values, never a branch in the forward pass.
struct Preset {
    const char* name;
    FieldValues values;     // where it differs from GPT-2
    const char* signature;  // the key that best tells it from the others
    bool modern = false;    // it has wide heads, and comes with the settings of train/modern_recipe.h
};
// The head size that a new model gets unless its flags say another. It may not divide an odd width.
int usual_head_size(int channels, const Preset& preset);
const std::vector<Preset>& presets();
const Preset& preset_named(const std::string& name);  // which must be one of them
// A new model of that architecture, with the context, vocabulary, depth, width and heads of `sizes`.
ModelConfig with_preset(const ModelConfig& sizes, const Preset& preset);

// These two check nothing: pass the result to validate_config.
ModelConfig gpt2_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int channels);
// RMSNorm, RoPE, SwiGLU of about 8C/3, no biases and a tied head.
ModelConfig llama_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int num_kv_heads,
                         int channels);

// Whether a name has the form of a descriptor (d12, gpt2:d12, gpt3:c768, llama:d12), known or not.
bool is_descriptor(const std::string& name);
const Preset& preset_of_descriptor(const std::string& descriptor);
ModelConfig config_from_descriptor(const std::string& descriptor);

// A fused decoder is a second forward pass, written apart from train_gpt2.cu's. This names what of a model it does not
// implement, or is empty. Such a model decodes through the ordinary ops.
std::string beyond_fused_decoder(const ModelConfig& config);

}  // namespace llmc
