// `main` of profile_gpt2cu: training steps on random tokens with an NVTX range around each op, for Nsight.
#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/io/command_line.h"
#include "llmc/io/standard_streams.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/train/step_profile.h"

namespace llmc {
namespace {

int profile_steps(const std::vector<std::string>& arguments) {
    std::string descriptor = "d12";
    int layers = 1, steps = 1;
    BatchPlan plan{16, 1024, true};
    CommandLine flags(
        "usage: profile_gpt2cu [FLAGS]\n"
        "Training steps on random tokens, with no files. The first launches its kernels one by one, in NVTX ranges:\n"
        "  ncu --set full --nvtx -k regex:kernel -o report ./profile_gpt2cu\n"
        "Later steps replay graphs, and are summed up in the table of --profile.");
    flags.text("-e --model", "DESCRIPTOR", "such as d12, d48 or llama:d12", descriptor);
    flags.integer("--layers", "blocks to keep, since all are alike; 0: all", layers, 0);
    flags.integer("-b --batch-size", "sequences", plan.B, 1);
    flags.integer("-t --seq-len", "tokens in each", plan.T, 1);
    flags.integer("-r --recompute", "as in the trainer", plan.recompute, 0, 3);
    flags.toggle("--fp8", "as in the trainer", plan.fp8);
    flags.integer("-x --steps", "steps", steps, 1);
    if (!flags.parse(arguments)) return 0;

    ModelConfig config = config_from_descriptor(descriptor);
    if (layers > 0) config.num_layers = layers;
    validate_config(config, "-e and --layers");
    device::open();
    Model model(config);
    initialize_weights(model);
    StepProfile profile;
    Runner runner(model, plan);

    uint64_t rng = 1;
    std::vector<int> tokens(int64_t{plan.B} * plan.T + 1);
    UpdateRule rule;
    for (; rule.step <= steps; rule.step++) {
        for (int& token : tokens) token = static_cast<int>(random_u32(rng) % config.vocab_size);
        runner.accumulate(tokens.data(), tokens.data() + 1, 0);
        runner.update(rule);
        rule.step == 1 ? profile.discard() : profile.end_step();
    }
    if (steps > 1) std::fputs(profile.table().c_str(), stdout);
    return 0;
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    return llmc::run_command([&] { return llmc::profile_steps({argv + 1, argv + argc}); });
}
