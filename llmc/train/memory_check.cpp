#include "llmc/train/memory_check.h"

#include <algorithm>
#include <cinttypes>

#include "llmc/base/error.h"
#include "llmc/train/sampler.h"

namespace llmc {
namespace {

double gibibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

}  // namespace

size_t memory_for_run(const ModelConfig& config, const TrainOptions& options) {
    const size_t training = memory_needed(config, options.batch_plan());
    if (options.sample_every == 0) return training;
    const size_t weights = parameter_count(tensor_table(config)) * size_of(device::info().precision);
    return training + memory_needed(config, Sampler::plan(config, options)) - weights;
}

int largest_micro_batch(const ModelConfig& config, const TrainOptions& options, size_t free_bytes) {
    const int64_t sequences = int64_t{options.B} * options.micro_batches();
    TrainOptions trial = options;
    for (; trial.B > 0; trial.B--) {
        if (sequences % trial.B == 0 && memory_for_run(config, trial) <= free_bytes) break;
    }
    return trial.B;
}

void choose_micro_batch(const ModelConfig& config, TrainOptions& options, int64_t most_tokens, size_t free_bytes) {
    // What memory_needed cannot know: the ops' scratch memory, the libraries' workspaces and the graphs.
    // FP8's transposes are the most of it.
    const size_t room =
        free_bytes - std::min(free_bytes / 4, free_bytes / (options.fp8 ? 8 : 20) + (size_t{256} << 20));
    const int64_t sequences = options.step_tokens / options.ranks.count / options.T;
    options.B =
        static_cast<int>(std::clamp<int64_t>(std::min<int64_t>(most_tokens, INT32_MAX - 1) / options.T, 1, sequences));
    while (options.B > 1 && (sequences % options.B != 0 || memory_for_run(config, options) > room)) options.B--;
}

void check_memory(const ModelConfig& config, const TrainOptions& options, size_t free_bytes) {
    const size_t needed = memory_for_run(config, options);
    if (needed <= free_bytes) return;
    const std::string problem = format("training at -b %d -t %d needs %.2f GiB of memory, and %.2f GiB is free",
                                       options.B, options.T, gibibytes(needed), gibibytes(free_bytes));
    const int64_t step_tokens = int64_t{options.B} * options.T * options.micro_batches() * options.ranks.count;
    TrainOptions trial = options;
    for (; trial.recompute <= 3; trial.recompute++) {
        const int B = largest_micro_batch(config, trial, free_bytes);
        if (B == 0) continue;
        const std::string recompute = trial.recompute == options.recompute ? "" : format(" -r %d", trial.recompute);
        fail("%s. The same steps fit with -b %d -d %" PRId64 "%s", problem.c_str(), B, step_tokens, recompute.c_str());
    }
    trial.B = 1;
    trial.recompute = 3;
    fail("%s. Even -b 1 -r 3 needs %.2f GiB: lower -t, or choose a smaller model", problem.c_str(),
         gibibytes(memory_for_run(config, trial)));
}

}  // namespace llmc
