// Which rank updates which parameters, and with which optimizer. Pure arithmetic on the tensor table.
#pragma once

#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// Where the flat vector is cut: rank r owns [cuts[r], cuts[r + 1]). The runs are as equal as Muon allows, which needs
// whole matrices, and some may be empty.
std::vector<int64_t> ownership_cuts(const TensorTable& tensors, Optimizer optimizer, int ranks);

struct UpdatePlan {
    int64_t first = 0, size = 0;  // the run of the flat vector that this rank updates, and keeps state for
    std::vector<ParamGroup> adamw;
    std::vector<MatrixGroup> muon;  // Q, K and V are matrices of their own, as are SwiGLU's two halves
};

UpdatePlan plan_update(const ModelConfig& config, const BatchPlan& plan);

}  // namespace llmc
