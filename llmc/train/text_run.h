// `llmx train --text`: from text files to the flags of an ordinary run.
#pragma once

#include "llmc/train/options.h"

namespace llmc {

// Writes token shards under options.out, and fills in the flags that were not given. Unless -x is one of them, it times
// a few steps to see how many fit in the budget. Says on stderr what it chose.
TrainOptions plan_text_run(TrainOptions options);

}  // namespace llmc
