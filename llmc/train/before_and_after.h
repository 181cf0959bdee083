// How a run on conversations ends: with the answers that the model gave before it, and gives now.
#pragma once

#include "llmc/train/flags.h"

namespace llmc {

// For a finished run of --text. Prints the greedy answers of --model and of the run's own model to the first held-out
// prompts, if the data has conversations. Returns whether the run's model is one to chat with.
bool print_before_and_after(const TrainFlags& flags);

}  // namespace llmc
