#include "llmc/train/resume.h"

#include <cinttypes>

#include "llmc/base/notice.h"
#include "llmc/io/command_line.h"
#include "llmc/store/checkpoint.h"

namespace llmc {
namespace {

std::string saved_setting(const Manifest& checkpoint, const std::string& flag, const std::string& fallback) {
    const auto found = checkpoint.record.settings.find(flag);
    return found == checkpoint.record.settings.end() ? fallback : found->second;
}

// For -e, which would take a folder named d12 for a new model.
std::string model_word(const std::string& folder) { return shell_word(is_descriptor(folder) ? "./" + folder : folder); }

[[noreturn]] void refuse(const RunPlan& o, const std::string& change) {
    fail("cannot resume %s: %s. To start anew from its weights, use -e %s", o.out.c_str(), change.c_str(),
         model_word(o.out).c_str());
}

void compare_settings(const RunPlan& o) {
    // Only the orders of our own follow from the seed alone; llm.c's keeps its generator in the checkpoint.
    const bool seed_orders_data = o.data_order != DataOrder::Llmc && !o.overfit;
    for (const Setting& now : settings_of(o)) {
        const std::string before =
            saved_setting(*o.checkpoint, now.flag, now.when_absent ? now.when_absent : now.value);
        if (before == now.value) continue;
        const std::string change =
            format("%s was %s and is now %s", now.flag.c_str(), before.c_str(), now.value.c_str());
        if (now.fixed || (now.member == o.offset_of(&o.seed) && seed_orders_data)) refuse(o, change);
        notice("%s", change.c_str());
    }
}

// The schedule is a function of the step and of -x. With a larger -x, a run that had decayed is back in mid-schedule.
void announce_rate_jump(const RunPlan& o) {
    const Manifest& checkpoint = *o.checkpoint;
    const int step = checkpoint.step;
    const auto steps_before = static_cast<int>(
        parse_integer("--steps", saved_setting(checkpoint, "--steps", std::to_string(o.steps)), -1, INT32_MAX));
    if (step == 0 || step > steps_before || o.steps <= steps_before) return;
    Schedule earlier = o.schedule;
    for (const auto& [flag, value] :
         {std::pair{"--learning-rate", &earlier.peak}, std::pair{"--final-lr-fraction", &earlier.final_fraction}}) {
        *value = std::strtof(saved_setting(checkpoint, flag, format("%g", *value)).c_str(), nullptr);
    }
    const float before = earlier.rate(step - 1, steps_before), now = o.schedule.rate(step, o.steps);
    if (step <= o.schedule.warmup_steps || now <= 2 * before) return;
    notice(
        "extending %s from %d to %d steps makes the learning rate jump from %.2g to %.2g, so the loss may rise before "
        "it falls. A lower -l softens that; so does a new run from -e %s, with a warm-up",
        step == steps_before ? "a finished run" : "the run", steps_before, o.steps, before, now,
        model_word(o.out).c_str());
}

// Shards are paired in the order of their names, so they may move but not change.
void compare_data(const Run& run, const RunRecord& now, const RunRecord& saved) {
    const RunPlan& o = run.plan;
    const std::string changed = format("the shards of %s are not those it was trained on",
                                       list_patterns(o.overfit ? o.val_data : o.train_data).c_str());
    if (saved.shard_tokens.empty()) return;
    if (saved.shard_tokens.size() != now.shard_tokens.size()) {
        refuse(o, changed + format(": there were %zu, and %zu are in use now", saved.shard_tokens.size(),
                                   now.shard_tokens.size()));
    }
    for (size_t i = 0; i < now.shard_tokens.size(); i++) {
        const bool sampled = i < saved.shard_samples.size();
        if (saved.shard_tokens[i] != now.shard_tokens[i] ||
            (sampled && saved.shard_samples[i] != now.shard_samples[i])) {
            refuse(o, changed + ": " + run.data.train->shards()[i].path + " has changed");
        }
    }
}

void resume_data(Run& run, const Manifest& checkpoint) {
    const RunPlan& o = run.plan;
    const std::string B = std::to_string(o.B);
    const bool same_batches = checkpoint.ranks == o.ranks.count && saved_setting(checkpoint, "--batch-size", B) == B;
    if (o.data_order != DataOrder::Llmc && !o.overfit) {
        restore_loader(o.out, checkpoint.step, *run.model, 0, *run.data.train);
    } else if (same_batches) {
        restore_loader(o.out, checkpoint.step, *run.model, o.ranks.own, *run.data.train);
    } else if (!o.overfit) {
        run.data.train->skip(int64_t{checkpoint.step} * o.micro_batches());
        notice(
            "llm.c's data order depends on -b and the ranks, so in this epoch some text will repeat and some be "
            "left out; a run started with --data-order mixed is spared that");
    }
}

}  // namespace

void follow_saved_run(RunPlan& o) {
    const Manifest& checkpoint = *o.checkpoint;
    // Or a run that a signal once saved would end with only that older checkpoint.
    o.saves_at_end = !o.typed(o.checkpoint_every);
    if (!o.given(o.data_order)) {
        o.data_order = DataOrder::Llmc;
        for (const DataOrder order : {DataOrder::Global, DataOrder::Mixed}) {
            if (saved_setting(checkpoint, "--data-order", "") == name_of(order)) o.data_order = order;
        }
    }
    o.unless_given(o.fp8_scope, saved_setting(checkpoint, "--fp8-scope", "") == "all" ? Fp8Scope::All : Fp8Scope::Wide);
    o.unless_given(o.bf16_gradients, saved_setting(checkpoint, "--bf16-gradients", "") == "1");
    o.ranks.bf16_gradients = o.bf16_gradients;
    const int64_t row_on_each_rank = int64_t{o.T} * o.ranks.count;
    if (!o.inherited(o.B) || o.B == kAutoBatch) return;
    if (o.step_tokens <= 0 || o.step_tokens % row_on_each_rank != 0) return;
    while (o.step_tokens / row_on_each_rank % o.B != 0) o.B--;
}

void compare_with_saved(const Run& run) {
    const Manifest& checkpoint = *run.plan.checkpoint;
    const RunPlan& o = run.plan;
    if (checkpoint.step > o.steps) fail("%s is at step %d, past -x %d", o.out.c_str(), checkpoint.step, o.steps);
    const std::string descriptor = o.given(o.model) && is_descriptor(o.model) ? o.model : "";
    if (const char* flag = contradicted_flag(o.shape, descriptor, o.config))
        refuse(o, format("its model does not have this %s", flag));
    compare_settings(o);
    compare_data(run, run.record(), checkpoint.record);
    announce_rate_jump(o);
    if (checkpoint.ranks != o.ranks.count) notice("the ranks were %d and are now %d", checkpoint.ranks, o.ranks.count);
}

void resume(Run& run) {
    const Manifest& checkpoint = *run.plan.checkpoint;
    load_checkpoint(run.plan.out, checkpoint.step, *run.model, *run.runner);
    resume_data(run, checkpoint);
    run.losses.recent = checkpoint.record.recent_losses;
    run.grad_norms.recent = checkpoint.record.recent_norms;
    notice("resuming %s from step %d", run.plan.out.c_str(), checkpoint.step);
}

}  // namespace llmc
