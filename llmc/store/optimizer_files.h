// The optimizer's state on its way between the device and the state files, whose ranks need not be this run's.
#pragma once

#include "llmc/formats/state_file.h"

namespace llmc {

// This rank's state file, but for its vectors.
StateFileInfo describe_state(int step, Runner& runner, const LoaderState& loader);

// Calls take(device memory, bytes) for the body of this rank's state file, front to back. All ranks call it together,
// between steps.
void for_each_stored_run(const Model& model, Runner& runner, const std::function<void(const void*, size_t)>& take);

// Sets the optimizer's state from the files that hold it between them. The model must already have the checkpoint's
// weights, which stand in for master weights that the files lack. If they were stored in another precision,
// `weights_from_master` makes them anew where it can. All ranks call it together.
void load_optimizer(const std::vector<std::string>& paths, Model& model, Runner& runner, bool weights_from_master);

}  // namespace llmc
