#include "llmc/train/checkpoints.h"

#include <cmath>

#include "llmc/base/error.h"

namespace llmc {
namespace {

// One such step may be a bad batch. This many in a row mean that the weights have diverged.
constexpr int kMaxNonFiniteSteps = 10;

const char* remedy() {
    return device::info().precision == DType::FP16
               ? "try a lower -l, or another PRECISION if this model's activations pass FP16's limit of 65,504"
               : "try a lower -l";
}

bool saves_midway(const Run& run, int period) {
    return period > 0 && (run.first_step() / period + int64_t{1}) * period < run.plan.steps;
}

}  // namespace

Checkpoints::Checkpoints(Run& run, Report& report)
    : run_(run),
      report_(report),
      period_(run.plan.out.empty() ? 0 : run.plan.checkpoint_every),
      writer_(run.plan.out, *run.model, *run.runner, saves_midway(run, period_)),
      saved_step_(run.resumed() ? run.first_step() : -1) {}

void Checkpoints::before_step(int step) {
    if (period_ == 0 || step == run_.first_step() || step % period_ != 0 || non_finite_steps_ > 0) return;
    const Stopwatch watch;
    save(step);
    report_.checkpoint_held_up(watch.seconds());
}

void Checkpoints::after_step(int step, bool finite) {
    non_finite_steps_ = finite ? 0 : non_finite_steps_ + 1;
    if (non_finite_steps_ == kMaxNonFiniteSteps) {
        writer_.finish();
        fail("the loss or gradient was not finite for %d steps in a row; %s", non_finite_steps_, remedy());
    }
    if (step == saved_step_ && finite) prune();
    writer_.poll();
}

void Checkpoints::finish(int step, bool stopped) {
    if (non_finite_steps_ > 0) require_sound_weights(step);
    if (period_ > 0 || stopped || run_.plan.saves_at_end) save(step);
    if (step == saved_step_ && non_finite_steps_ == 0) prune();
    writer_.finish();
}

// A finite update can still ruin the weights, and only the next forward pass shows it.
void Checkpoints::require_sound_weights(int step) {
    const std::vector<int> zeros(int64_t{run_.plan.B} * run_.plan.T);
    if (std::isfinite(run_.runner->mean_loss(zeros.data(), zeros.data()))) return;
    writer_.finish();
    fail("the loss is not finite after step %d, so these weights were not saved; %s", step, remedy());
}

void Checkpoints::save(int step) {
    if (run_.plan.out.empty() || step == saved_step_) return;
    require_sound_weights(step);
    report_.checkpoint(step);
    // The log goes to disk first, so that it is never behind a checkpoint.
    writer_.begin(step, run_.data.train->state(), run_.record(), [&report = report_] { report.sync_log(); });
    saved_step_ = step;
}

void Checkpoints::prune() {
    writer_.when_whole([&run = run_, step = saved_step_] {
        const RunPlan& plan = run.plan;
        run.folder->prune(step, plan.checkpoint_every, plan.checkpoints_kept, plan.major_checkpoint_every);
    });
}

}  // namespace llmc
