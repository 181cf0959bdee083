// The weights that a new model starts from.
#pragma once

#include "llmc/gpt2.h"

namespace llmc {

// For a model that is still all zeros. With seed 42, a GPT-2 gets llm.c's weights.
void initialize_weights(Model& model, uint32_t seed = 42);

}  // namespace llmc
