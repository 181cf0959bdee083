// Writes a run's checkpoints beside its training: the state is copied to host memory, and a thread takes it from there.
// Each rank writes its own state file. Rank 0 writes the weights, and the DONE file once every rank has finished.
#pragma once

#include "llmc/store/background.h"
#include "llmc/store/checkpoint.h"

namespace llmc {

// All ranks make the same calls. A failed write is an Error from a later one.
class CheckpointWriter {
  public:
    // `directory` must exist. If `in_background` and there is room, it sets the host memory aside now.
    CheckpointWriter(std::string directory, const Model& model, Runner& runner, bool in_background);

    // Waits for the checkpoint before. On return the model may change. `first` runs before any file is written.
    void begin(int step, const LoaderState& loader, const RunRecord& record, const std::function<void()>& first = {});
    // Runs that on rank 0, in the background, once the newest checkpoint is whole; never if it fails.
    void when_whole(const std::function<void()>& job);
    void poll();    // after each step
    void finish();  // waits until the newest is whole

  private:
    size_t weight_bytes() const;
    FileDigest write_weights(int step, const char* copy) const;
    void write_files(const char* copy, const StateFileInfo& info,
                     const std::function<void(OutputFile&)>& write_vectors);
    void write_from_device(const StateFileInfo& info);
    void write_from_copy(const StateFileInfo& info);
    void commit();

    const std::string directory_;
    const Model& model_;
    Runner& runner_;
    std::shared_ptr<char> copy_;  // rank 0's weights, and then the body of the state file

    Manifest manifest_;  // the background's, unless that is idle
    bool uncommitted_ = false;
    std::function<void()> when_whole_;
    Background background_;  // last, so that its jobs end before the rest does
};

// One whole checkpoint, at once.
void save_checkpoint(const std::string& directory, int step, const Model& model, Runner& runner, const Loader& loader);

}  // namespace llmc
