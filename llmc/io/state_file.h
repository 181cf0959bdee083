// llm.c's checkpoint state file: Adam's moments, the master weights, the rounding generator and the loader's place.
#pragma once

#include <string>
#include <vector>

#include "llmc/gpt2.h"
#include "llmc/rand.h"

namespace llmc {

// A block is one batch for each process. The two orders are empty when the loader does not shuffle.
struct LoaderState {
    bool shuffles = false;
    uint64_t shard_position = 0;  // in the shard order
    uint64_t blocks_taken = 0;    // from that shard
    std::vector<int> shard_order, block_order;
    Mt19937 rng;
};

// All of a state file but its vectors of parameters.
struct StateFileInfo {
    int step = 0;  // steps completed
    int rank = 0, processes = 1;
    bool has_master_weights = false;
    uint64_t rounding_rng = 0, rounding_rng_before_update = 0;
    LoaderState loader;
};

// Checks the whole layout against the file's size, for a model of `parameters` values. It needs no device.
StateFileInfo inspect_state_file(const std::string& path, int64_t parameters);

// Sets the optimiser's state. The model must already hold the checkpoint's weights, which stand in for master weights
// that the file lacks. If they were stored in another precision, `weights_from_master` makes them anew where it can.
StateFileInfo read_state_file(const std::string& path, Model& model, Runner& runner, bool weights_from_master);

void write_state_file(const std::string& path, int step, const Model& model, Runner& runner, const LoaderState& loader);

}  // namespace llmc
