// The weights that a new model starts from.
#pragma once

#include "llmc/gpt2.h"

namespace llmc {

// Gpt2 draws everything at a deviation of 0.02 or less. Modern starts the projections into the residual stream at zero.
enum class InitScheme { Gpt2, Modern };

// For a model that is still all zeros. With seed 42, a GPT-2 gets llm.c's weights.
// Random weights that LoRA freezes serve only to measure a step, so large or quantised ones repeat a few million draws.
void initialize_weights(Model& model, uint32_t seed = 42, InitScheme scheme = InitScheme::Gpt2);

}  // namespace llmc
