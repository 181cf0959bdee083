// llm.c's debug state: one batch, with PyTorch's logits, loss and gradients for it.
#pragma once

#include <string>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

struct DebugState {
    int B = 0, T = 0;
    std::vector<int> inputs, targets;  // (B,T)
    std::vector<float> logits;         // (B,T,V)
    float loss = 0;
    std::vector<float> gradients;  // unclipped, in the order of the tensor table

    // From the .json of the same name that dev/reference writes. llm.c's own state has none, and so no losses.
    UpdateRule rule{1e-4f};
    std::vector<float> losses;    // before each of the first steps on this batch
    bool random_weights = false;  // made by dev/reference, and so exact in bf16
};

// The file does not hold the model's shape, so its size and ids are checked against `config`.
DebugState read_debug_state(const std::string& path, const ModelConfig& config);

}  // namespace llmc
