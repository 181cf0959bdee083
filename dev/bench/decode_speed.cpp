// Times Decoder::extend, sampling and the host's part included, on random weights. Prints one line for each case.
#include <chrono>
#include <cstdio>

#include "dev/bench/random_model.h"
#include "llmc/infer/loaded_model.h"
#include "llmc/io/command_line.h"

namespace llmc::bench {
namespace {

struct Options {
    int first = 32, steps = 256, steps_per_call = 256, repeats = 5, fused_rows = -1;
    SamplingRule rule;
    WeightFormat format = WeightFormat::Native;
};

// The median seconds of a step, after a first run that warms up, and all the device memory that was in use.
std::pair<double, double> time_steps(const Model& model, const DecoderPlan& plan, const Options& options) {
    const int rows = plan.slots;
    Decoder decoder(model, plan);
    std::vector<Sequence> prompted;
    for (int slot = 0; slot < rows; slot++) {
        SamplingRule rule = options.rule;
        rule.rng += slot;
        std::vector<int> prompt(options.first + 1);
        for (int& token : prompt) token = static_cast<int>(random_u32(rule.rng) % model.config.vocab_size);
        prompted.push_back(decoder.prefill(slot, prompt, rule));
    }
    std::vector<double> seconds;
    for (int repeat = 0; repeat <= options.repeats; repeat++) {
        std::vector<Sequence> sequences = prompted;
        device::synchronize();
        const auto start = std::chrono::steady_clock::now();
        for (int done = 0; done < options.steps; done += options.steps_per_call) {
            decoder.extend(sequences, std::min(options.steps_per_call, options.steps - done));
        }
        if (repeat > 0)
            seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    for (const float logit : decoder.logits(rows - 1)) {
        if (!std::isfinite(logit)) fail("the logits are not finite, so the timing means nothing");
    }
    std::sort(seconds.begin(), seconds.end());
    return {seconds[seconds.size() / 2] / options.steps, device::used_bytes()};
}

int run(const std::vector<std::string>& arguments) {
    Options options;
    std::vector<std::string> cases;
    CommandLine flags("usage: decode_speed [flags] SHAPE[xROWS]...    such as 124M 124Mx64 1558M llama-1B");
    flags.integer("--first", "the position of the first token decoded", options.first, 0);
    flags.integer("--steps", "tokens decoded in each sequence", options.steps, 1);
    flags.integer("--steps-per-call", "tokens between returns to the host", options.steps_per_call, 1);
    flags.integer("--repeats", "timed runs", options.repeats, 1);
    flags.integer("--fused-rows", "the most rows for the fused decoder; -1 chooses", options.fused_rows, -1);
    flags.real("--temperature", "0 is greedy", options.rule.temperature, 0, 100);
    flags.integer("--top-k", "0 keeps all", options.rule.top_k, 0);
    flags.real("--top-p", "1 keeps all", options.rule.top_p, 0, 1);
    flags.custom("--weights", "FORMAT", "int8 or int4", "as built", [&](const auto& flag, const auto& name) {
        options.format = parse_choice(flag, name, {"int8", "int4"}) == 0 ? WeightFormat::Int8 : WeightFormat::Int4;
    });
    flags.positionals(cases);
    if (!flags.parse(arguments)) return 0;
    if (cases.empty()) cases = {"124M", "124Mx64", "1558M"};

    device::open();
    for (const std::string& name : cases) {
        const size_t times = name.find('x');
        const int64_t rows = times == std::string::npos ? 1 : parse_integer(name, name.substr(times + 1), 1, 65536);
        const ModelConfig config = shape_named(name.substr(0, times));
        DecoderPlan plan{static_cast<int>(rows), options.first + options.steps};
        plan.fused_rows = options.fused_rows;
        plan = with_pass_that_fits(config, options.format, plan, static_cast<int64_t>(device::free_bytes()));
        const auto [seconds, memory] = time_steps(*random_model(config, options.format), plan, options);
        const double bytes = weight_bytes_per_step(config, options.format) +
                             rows * cache_bytes_per_position(config) * (options.first + options.steps / 2.0);
        std::printf("%-16s %9.0f tok/s %9.1f us/step %7.0f GB/s of weights and cache %6.2f GiB\n", name.c_str(),
                    static_cast<double>(rows) / seconds, seconds * 1e6, bytes / seconds / 1e9, memory / 0x1p30);
        std::fflush(stdout);
    }
    return 0;
}

}  // namespace
}  // namespace llmc::bench

int main(int argc, char** argv) {
    return llmc::report_errors([&] { return llmc::bench::run({argv + 1, argv + argc}); });
}
