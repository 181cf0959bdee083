// The flags that give a new model any shape, as changes to a descriptor's.
#pragma once

#include <optional>

#include "llmc/gpt2.h"
#include "llmc/io/command_line.h"

namespace llmc {

enum class Family { Gpt2, Llama };

struct ShapeFlags {
    std::optional<Family> family;
    std::optional<int> layers, channels, heads, kv_heads, head_size, hidden, context, vocab_size;
    std::optional<NormKind> norm;
    std::optional<Activation> activation;
    std::optional<Positions> positions;
    std::optional<float> norm_eps, rope_theta;
    std::optional<bool> bias, qkv_bias, tied_head;

    std::string first_given;  // empty if none was
};

void declare_shape_flags(CommandLine& flags, ShapeFlags& shape);

// `base` with the flags applied, validated. Sizes that were not given follow those that were.
ModelConfig apply_shape_flags(const ModelConfig& base, const ShapeFlags& shape);

}  // namespace llmc
