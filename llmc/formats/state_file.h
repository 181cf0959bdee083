// llm.c's checkpoint state file, one for each rank: Adam's moments, the master weights, the rounding generator and the
// loader's place. Nothing here needs a device.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "llmc/base/rand.h"
#include "llmc/gpt2.h"
#include "llmc/io/file.h"

namespace llmc {

// The numbers are those in the file.
enum class DataOrder { Llmc = 0, Global = 1, Mixed = 2 };
const char* name_of(DataOrder order);  // as --data-order spells it

// A block is one batch for each process. The two orders are empty when the loader does not shuffle.
struct LoaderState {
    bool shuffles = false;        // in llm.c's way
    uint64_t shard_position = 0;  // in the shard order
    uint64_t blocks_taken = 0;    // from that shard
    std::vector<int> shard_order, block_order;
    Mt19937 rng;

    DataOrder order = DataOrder::Llmc;  // the whole state of any other is the next field
    uint64_t rows_taken = 0;            // by all ranks
};

// All of a state file but its vectors of parameters.
struct StateFileInfo {
    int step = 0;  // steps completed
    int rank = 0, processes = 1;
    bool sharded = false, has_master_weights = false;
    uint64_t rounding_rng = 0, rounding_rng_before_update = 0;
    LoaderState loader;
    LossScale loss_scale{};  // only an FP16 run has one

    int vectors() const { return has_master_weights ? 3 : 2; }  // m, v and the master weights
};

struct ParamRun {
    int64_t first, size;
};

// The parameters that each of the file's vectors holds, in its order: all of them, or if it is sharded this rank's part
// of every layer of every tensor.
std::vector<ParamRun> stored_runs(const TensorTable& tensors, const StateFileInfo& info);
uint64_t stored_bytes(const TensorTable& tensors, const StateFileInfo& info);  // of all vectors

// Checks the whole layout against the file's size.
StateFileInfo inspect_state_file(const std::string& path, const TensorTable& tensors);

// Calls take(first parameter, values) with all that one of the vectors holds of `wanted`.
using TakeValues = std::function<void(int64_t, const std::vector<float>&)>;
void read_state_vector(const std::string& path, const TensorTable& tensors, int vector, ParamRun wanted,
                       const TakeValues& take);
// The same for several runs, which must be in order. So are the calls, and each lies within one run.
void read_state_runs(const std::string& path, const TensorTable& tensors, int vector,
                     const std::vector<ParamRun>& wanted, const TakeValues& take);

// `write_vectors` appends the stored_bytes.
void write_state_file(const std::string& path, const StateFileInfo& info,
                      const std::function<void(OutputFile&)>& write_vectors);

}  // namespace llmc
