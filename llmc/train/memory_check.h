// Refuses a run that cannot fit on the device, before anything is allocated.
#pragma once

#include "llmc/train/plan.h"

namespace llmc {

// For the model, its training and its samples.
size_t memory_for_run(const RunPlan& plan);

// The largest micro-batch up to plan.B that fits and divides the step's sequences; 0 if none does.
int largest_micro_batch(const RunPlan& plan, size_t free_bytes);

// For -b auto: the most sequences that fit in memory, in `most_tokens` and a whole number of times in -d.
// It is 1 if none fits, for check_memory to refuse.
int choose_micro_batch(const RunPlan& plan, int64_t most_tokens, size_t free_bytes);

// Lowers -b unless it was given, and for fine-tuning raises -r, until the same steps fit in the free memory.
void fit_micro_batch(RunPlan& plan, size_t free_bytes);

// The Error gives need and supply, and flags with which the same steps would fit.
void check_memory(const RunPlan& plan, size_t free_bytes);

}  // namespace llmc
