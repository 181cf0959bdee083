// Model shapes: the two families, llm.c's descriptors, and the limits that every shape must keep.
#pragma once

#include <string>

#include "llmc/gpt2.h"

namespace llmc {

constexpr int kGpt2VocabSize = 50257;

// The next multiple of 128, as llm.c's writers pad a vocabulary.
int padded_vocabulary(int vocab_size);

// These two check nothing: pass the result to validate_config.
ModelConfig gpt2_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int channels);
// RMSNorm, RoPE, SwiGLU of about 8C/3, no biases and a tied head.
ModelConfig llama_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int num_kv_heads,
                         int channels);

// 4C for GELU, and for SwiGLU the width that has about as many parameters.
int usual_hidden_width(int channels, Activation activation);

// Whether a name has the form of a descriptor (d12, gpt2:d12, gpt3:c768, llama:d12), known or not.
bool is_descriptor(const std::string& name);
ModelConfig config_from_descriptor(const std::string& descriptor);

// Refuses a shape that is inconsistent or beyond the limits, naming `source` (a file or flag) and the field.
// What passes is safe to hand to tensor_table and memory_needed.
void validate_config(const ModelConfig& config, const std::string& source);

}  // namespace llmc
