#include "llmc/train/memory_check.h"

#include <algorithm>
#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/train/sampler.h"

namespace llmc {
namespace {

double gibibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

}  // namespace

size_t memory_for_run(const RunPlan& plan) {
    const ModelConfig& config = plan.config;
    const size_t weights = parameter_count(tensor_table(config)) * size_of(device::info().precision);
    const bool has_reference = plan.dpo && (plan.lora.rank == 0 || !plan.dpo_reference.empty());
    const size_t training = memory_needed(config, plan.batch_plan()) + (has_reference ? weights : 0);
    if (plan.sample_every == 0) return training;
    return training + memory_needed(config, Sampler::plan(config, plan)) - weights;
}

int largest_micro_batch(const RunPlan& plan, size_t free_bytes) {
    const int64_t sequences = int64_t{plan.B} * plan.micro_batches();
    RunPlan trial = plan;
    for (; trial.B > 0; trial.B--) {
        if (sequences % trial.B == 0 && memory_for_run(trial) <= free_bytes) break;
    }
    return trial.B;
}

int choose_micro_batch(const RunPlan& plan, int64_t most_tokens, size_t free_bytes) {
    // What memory_needed cannot know: the ops' scratch memory, the libraries' workspaces and the graphs.
    // FP8's transposes are the most of it.
    const size_t room = free_bytes - std::min(free_bytes / 4, free_bytes / (plan.fp8 ? 8 : 20) + (size_t{256} << 20));
    const int64_t sequences = plan.step_tokens / plan.ranks.count / plan.T;
    RunPlan trial = plan;
    trial.B =
        static_cast<int>(std::clamp<int64_t>(std::min<int64_t>(most_tokens, INT32_MAX - 1) / plan.T, 1, sequences));
    while (trial.B > 1 && (sequences % trial.B != 0 || memory_for_run(trial) > room)) trial.B--;
    return trial.B;
}

void fit_micro_batch(RunPlan& o, size_t free_bytes) {
    const auto room = static_cast<size_t>(0.9 * static_cast<double>(free_bytes));
    // Recomputing costs time, so a packed run takes it up only once no micro-batch fits without.
    while ((o.packed || o.lora.rank > 0) && !o.given(o.recompute) && o.recompute < 3 &&
           largest_micro_batch(o, room) < (o.given(o.B) ? o.B : 1))
        o.recompute++;
    if (!o.given(o.B)) o.B = std::max(1, largest_micro_batch(o, room));
    check_memory(o, free_bytes);
}

void check_memory(const RunPlan& plan, size_t free_bytes) {
    const size_t needed = memory_for_run(plan);
    if (needed <= free_bytes) return;
    const std::string problem = format("training at -b %d -t %d needs %.2f GiB of memory, and %.2f GiB is free", plan.B,
                                       plan.T, gibibytes(needed), gibibytes(free_bytes));
    const int64_t step_tokens = int64_t{plan.B} * plan.T * plan.micro_batches() * plan.ranks.count;
    // Empty if there are none.
    const auto flags_that_fit = [&](RunPlan trial) {
        for (; trial.recompute <= 3; trial.recompute++) {
            const int B = largest_micro_batch(trial, free_bytes);
            if (B == 0) continue;
            const std::string recompute = trial.recompute == plan.recompute ? "" : format(" -r %d", trial.recompute);
            return format("-b %d -d %" PRId64 "%s", B, step_tokens, recompute.c_str());
        }
        return std::string();
    };
    if (const std::string flags = flags_that_fit(plan); !flags.empty())
        fail("%s. The same steps fit with %s", problem.c_str(), flags.c_str());
    if (!plan.checkpoint && (plan.lora.rank > 0 || (plan.pretrained && plan.optimizer == Optimizer::AdamW))) {
        RunPlan tuned = plan;
        if (plan.lora.rank == 0) tuned.lora.rank = 16;
        if (!plan.given(plan.dpo_reference)) tuned.dpo_reference.clear();
        for (const auto& [held_as, flag] : {std::pair{WeightFormat::Native, ""},
                                            {WeightFormat::Int8, "--weights int8 "},
                                            {WeightFormat::Int4, "--weights int4 "}}) {
            if (held_as != WeightFormat::Native && !packing().quantises) continue;
            tuned.lora.frozen_format = held_as;
            const std::string flags = flags_that_fit(tuned);
            if (flags.empty()) continue;
            if (plan.lora.rank > 0)
                fail("%s. It fits with its frozen weights quantised: %s%s", problem.c_str(), flag, flags.c_str());
            fail("%s. No batch fits with all the weights trained, but an adapter does: --lora 16 %s%s", problem.c_str(),
                 flag, flags.c_str());
        }
    }
    RunPlan trial = plan;
    trial.B = 1;
    trial.recompute = 3;
    fail("%s. Even -b 1 -r 3 needs %.2f GiB: lower -t, or choose a smaller model", problem.c_str(),
         gibibytes(memory_for_run(trial)));
}

}  // namespace llmc
