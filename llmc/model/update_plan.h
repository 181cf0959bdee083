// Which rank updates which parameters, and with which optimizer. Pure arithmetic on the tensor table.
#pragma once

#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

struct ParamShard {
    int64_t first, size;  // a run of the flat vector
    int owner;
};

// The flat vector in order, cut up among the ranks, or whole and rank 0's without ZeRO-1. Shares are as equal as Muon
// allows, which needs whole matrices, and a rank may own nothing.
std::vector<ParamShard> plan_shards(const TensorTable& tensors, Optimizer optimizer, const Ranks& ranks);

struct UpdatePlan {
    int64_t first = 0, size = 0;  // a run of the flat vector that this rank updates, and keeps state for
    int64_t held = 0;             // where it starts in the vectors of OptimizerState
    std::vector<ParamGroup> adamw;
    std::vector<MatrixGroup> muon;  // Q, K and V are matrices of their own, as are SwiGLU's two halves
};

// One for each run that this rank owns, in order. Only interleaved ranks have more than one.
std::vector<UpdatePlan> plan_update(const ModelConfig& config, const BatchPlan& plan);

// Those of all the runs.
std::vector<MatrixGroup> muon_groups(const std::vector<UpdatePlan>& updates);

}  // namespace llmc
