// What a run tells: llm.c's lines on stdout, the logs in its folder, and progress on stderr. Only rank 0
// tells anything.
#pragma once

#include <optional>
#include <string>

#include "llmc/io/progress.h"
#include "llmc/train/run.h"
#include "llmc/train/step_profile.h"
#include "llmc/watch/run_log.h"

namespace llmc {

struct StepResult {
    StepTotals totals{};
    double loss_z = 0, grad_z = 0;
    float rate = 0, seconds = 0;
    std::string skipped_for;  // why there was no update; empty if there was one
    LossScale loss_scale;     // that the step ran with

    bool overflowed() const { return loss_scale.overflowed(totals); }
    bool finite() const { return std::isfinite(totals.loss) && std::isfinite(totals.grad_norm); }
};

// llm.c's count for one token, forward and backward: 6 a parameter, and attention at half its full cost.
double flops_per_token(const ModelConfig& config, int T);
double flops_per_token(const RunPlan& plan);  // less with LoRA, and more with DPO's reference

class Report {
  public:
    explicit Report(const Run& run);  // prints the table of settings

    void step(int step, const StepResult& result);
    void validation(int step, float loss);
    void hellaswag(int step, int correct, int total);
    void sample(int step, const std::string& text);
    void checkpoint(int step);
    void checkpoint_held_up(double seconds);
    void sync_log();  // from any thread
    void warn(const std::string& text);
    void finish();

  private:
    void print(const std::string& lines);

    const Run& run_;
    const double peak_flops_;
    std::optional<RunLog> log_;
    std::optional<StepProfile> profile_;
    Progress progress_;
    // Over this process's steps, so that a resume does not lower them. The first, which warms up, is kept apart.
    int steps_timed_ = 0;
    double first_seconds_ = 0, later_seconds_ = 0, smoothed_speed_ = 0, longest_hold_up_ = 0;
    size_t used_bytes_ = 0;
};

}  // namespace llmc
