// What a run's ranks must have in common before they train.
#pragma once

#include "llmc/train/run.h"

namespace llmc {

// Joins the other ranks, if there are any, opens this one's device, and calls `train_rank`.
int train_with_ranks(const TrainFlags& flags, const std::function<int(const TrainFlags&)>& train_rank);

// Every rank must see rank 0's folder, as a checkpoint is of no use in parts. Rank 0 holds it already.
void require_shared_folder(const std::string& folder);

// An Error that names the first setting, shard or part of the model in which some rank differs from rank 0.
void require_same_run(const Run& run);

}  // namespace llmc
