// A run's output folder: who may write to it, which checkpoint to go on from, and which to keep.
#pragma once

#include <optional>
#include <string>

#include "llmc/io/output_check.h"
#include "llmc/store/manifest.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

class RunFolder {
  public:
    // Makes the folder and holds it against other runs until destroyed. Refuses one where a run would replace logs
    // that are not a run's, or would be hidden by a Hugging Face model.
    explicit RunFolder(std::string path);
    ~RunFolder();
    RunFolder(const RunFolder&) = delete;
    RunFolder& operator=(const RunFolder&) = delete;

    const std::string& path() const { return path_; }

    // Refuses if writing `next`, or none if that is null, would cost a user's file or another model's tokenizer.
    void check_new_tokenizer(const Tokenizer* next) const;
    // Moves an earlier run's checkpoints, log and tokenizer to previous_N/, and says so: a later resume must not find
    // them, and they may have cost days. Without any model that is done only for a tokenizer that is about to go.
    void set_earlier_run_aside(bool tokenizer_changes) const;
    // Deletes the files of saves that a crash cut short.
    void remove_partial_files() const;
    // Deletes checkpoints older than both the `kept` newest and `kept` periods before `step`, except at multiples of
    // `major_period`.
    void prune(int step, int period, int kept, int major_period) const;

  private:
    std::string path_;
    int descriptor_;
    InUse in_use_;
};

// Says which damaged ones it passed over. Nothing if there is no checkpoint; an Error if all are damaged. All ranks
// call it together, and get the same answer.
std::optional<Manifest> newest_whole_checkpoint(const std::string& folder);

}  // namespace llmc
