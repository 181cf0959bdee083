// The settings that come with --arch modern and speedrun. They follow from the sizes of the model, the data and the
// batch, and a flag that was given always wins. docs/recipe.md gives the rules and their reasons.
#pragma once

#include "llmc/train/plan.h"

namespace llmc {

// Of the blocks' matrices at the usual widths: 4 C^2 for attention and 8 C^2 for the MLP, in each layer.
double block_parameters(int layers, int channels);

// In this order, once plan.config is known.

// The optimizer, the initial weights, the data order, FP8 and the approximations.
void choose_modern_methods(RunPlan& plan);
// -d for that many tokens of data, and -b as `auto`.
void choose_modern_batch(RunPlan& plan, int64_t data_tokens);
// Once -d and -x are known: the rates, their schedule, the regularisation, and how often to evaluate.
void choose_modern_schedule(RunPlan& plan, int64_t data_tokens);

// The best size of a step for a run of that many tokens, on data of that many.
double modern_step_tokens(double run_tokens, double data_tokens);
// Beyond this a micro-batch is no faster, and has more distinct targets for sampled softmax to cover.
int64_t modern_micro_batch_tokens();

}  // namespace llmc
