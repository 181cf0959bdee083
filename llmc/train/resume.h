// What a resumed run may change. It announces what is safe, and refuses the rest by name.
#pragma once

#include "llmc/train/run.h"

namespace llmc {

// Before the batch is resolved: keeps the saved data order, asks for a last checkpoint, and where -b was not typed
// anew, finds the largest micro-batch up to the saved one that lets these ranks take the same steps.
void follow_saved_run(RunPlan& plan);

void compare_with_saved(const Run& run);

// Loads the weights, the optimizer, the place in the data and the outlier windows.
void resume(Run& run);

}  // namespace llmc
