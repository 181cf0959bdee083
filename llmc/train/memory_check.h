// Refuses a run that cannot fit on the device, before anything is allocated.
#pragma once

#include "llmc/train/options.h"

namespace llmc {

// For the model, its training and its samples.
size_t memory_for_run(const ModelConfig& config, const TrainOptions& options);

// The largest micro-batch up to options.B that fits and divides the step's sequences; 0 if none does.
int largest_micro_batch(const ModelConfig& config, const TrainOptions& options, size_t free_bytes);

// Settles -b auto: the most sequences that fit in memory, in `most_tokens` and a whole number of times in -d.
// It leaves 1 if none fits, for check_memory to refuse.
void choose_micro_batch(const ModelConfig& config, TrainOptions& options, int64_t most_tokens, size_t free_bytes);

// The Error gives need and supply, and flags with which the same steps would fit.
void check_memory(const ModelConfig& config, const TrainOptions& options, size_t free_bytes);

}  // namespace llmc
