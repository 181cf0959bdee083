// What a resumed run may change. It announces what is safe, and refuses the rest by name.
#pragma once

#include "llmc/train/run.h"

namespace llmc {

// Before the batch is settled: keeps the saved data order, asks for a last checkpoint, and where -b was not typed anew,
// finds the largest micro-batch up to the saved one that lets these ranks take the same steps.
void follow_saved_run(TrainOptions& options, const Manifest& checkpoint);

void compare_with_saved(const Run& run, const Manifest& checkpoint);

// Loads the weights, the optimizer, the place in the data and the outlier windows.
void resume(Run& run, const Manifest& checkpoint);

}  // namespace llmc
