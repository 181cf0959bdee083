// `llmx train --text`: from text files to the flags of an ordinary run.
#pragma once

#include "llmc/train/flags.h"

namespace llmc {

// Writes token shards under flags.out, and chooses the flags that were not given. Unless -x is one of them, it times
// a few steps to see how many fit in the budget. Says on stderr what it chose.
TrainFlags flags_for_text(const TrainFlags& flags);

// For --val-text without --text: encodes it with the tokenizer of the training data, and validates on that.
TrainFlags flags_for_val_text(TrainFlags flags);

}  // namespace llmc
