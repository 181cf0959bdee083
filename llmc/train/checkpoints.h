// When a run saves, and which checkpoints it keeps. All ranks make the same calls.
#pragma once

#include "llmc/store/checkpoint_writer.h"
#include "llmc/train/report.h"

namespace llmc {

class Checkpoints {
  public:
    Checkpoints(Run& run, Report& report);

    void before_step(int step);  // saves, if one is due
    // Deletes old ones once the newest is known to train on. Ends the run with an Error if it has diverged.
    void after_step(int step, bool finite);
    // Saves for the last time, if the flags or a request to stop call for that, and waits for the disk.
    void finish(int step, bool stopped);

  private:
    void require_sound_weights(int step);
    void save(int step);
    void prune();

    Run& run_;
    Report& report_;
    const int period_;  // 0: none midway
    CheckpointWriter writer_;
    int saved_step_, non_finite_steps_ = 0;
};

}  // namespace llmc
