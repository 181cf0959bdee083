// The model, batch and schedule that `llmx train --text` chooses. Pure arithmetic; a flag that was given always wins.
#pragma once

#include "llmc/train/plan.h"

namespace llmc {

// The arithmetic that a device gets through in `seconds` of training a small model.
double flop_budget(const device::Info& device, double seconds);

int choose_vocab_size(double flops, uint64_t text_bytes, const Preset& preset);

// Fills in the sizes that options.shape lacks.
void choose_shape(RunPlan& options, double flops, int vocab_size, int64_t train_tokens, int64_t longest_pair = 0);

struct TextRun {
    ModelConfig config;
    bool fine_tuning;
    int64_t train_tokens, val_tokens;
    int64_t longest_pair = 0;        // in tokens; 0 if there are no prompts and completions
    bool has_conversations = false;  // or preference pairs
};

// Sets -b, -t, -d and the optimizer's flags.
void choose_batch_and_rate(RunPlan& options, double flops, const TextRun& run);

// Sets -x, and the periods that follow from it, given how many steps there is time for.
void choose_length(RunPlan& options, const TextRun& run, double affordable_steps);

}  // namespace llmc
