// The reference test: logits, loss, gradients and ten training steps against PyTorch's, then an exact resume.
// It is compiled once and linked with each back end. dev/reference writes the files that it reads.
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "dev/reference/agreement.h"
#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/formats/debug_state.h"
#include "llmc/formats/shard.h"
#include "llmc/io/command_line.h"
#include "llmc/io/standard_streams.h"
#include "llmc/store/checkpoint_writer.h"
#include "llmc/store/model_source.h"

namespace llmc {
namespace {

struct Reference {
    std::string model, state;
};

struct Options {
    Reference reference;
    BatchPlan plan;
    int resume_steps = 10;
};

// llm.c's losses for OpenAI's 124M on the first batch of Tiny Shakespeare's validation set.
const std::vector<float> kPublishedLosses = {5.270009f, 4.060681f, 3.320085f, 2.717550f, 2.181066f,
                                             1.653923f, 1.168050f, 0.736873f, 0.401021f, 0.187493f};
constexpr int64_t kPublishedParameters = 124475904;

// ---- Checks. Each prints a line and returns whether it passed; NaN never does.

const char* verdict(bool okay) { return okay ? "ok" : "NOT OK"; }

bool check_gap(const std::string& name, const Gap& gap, const Gap& limit) {
    std::printf("%-12s overall %.1e of %.1e | scale %.1e of %.1e | element %.1e of %.1e | %s\n", name.c_str(),
                gap.overall, limit.overall, gap.scale, limit.scale, gap.element, limit.element,
                verdict(gap.within(limit)));
    return gap.within(limit);
}

bool check_loss(const std::string& name, float got, float want, double limit) {
    const bool okay = std::abs(got - want) <= limit;
    std::printf("%-12s %.6f, expected %.6f within %g | %s\n", name.c_str(), got, want, limit, verdict(okay));
    return okay;
}

bool check_claim(const std::string& name, const std::string& claim, bool okay) {
    std::printf("%-12s %s | %s\n", name.c_str(), claim.c_str(), verdict(okay));
    return okay;
}

bool check_one_batch(const Model& model, Runner& runner, const DebugState& state, const Limits& limits) {
    const std::vector<float> logits = runner.logits(state.inputs.data());
    const Gap gap = matrix_gap(logits.data(), state.logits.data(), state.inputs.size(), model.config.vocab_size);
    bool okay = check_gap("logits", gap, limits.logits);
    okay &= check_loss("loss", runner.mean_loss(state.inputs.data(), state.targets.data()), state.loss, limits.loss);

    runner.accumulate(state.inputs.data(), state.targets.data(), 0);
    const std::vector<float> gradients = runner.gradients().read();
    for (int id = 0; id < NUM_TENSORS; id++) {
        const TensorSpec& tensor = model.tensors[id];
        if (tensor.layers == 0) continue;
        okay &=
            check_gap(format("d%s", tensor.name), tensor_gap(gradients, state.gradients, tensor), limits.gradient(id));
    }
    return okay;
}

float train_step(Runner& runner, const int* inputs, const int* targets, UpdateRule rule, int step) {
    rule.step = step;
    runner.accumulate(inputs, targets, 0);
    return runner.update(rule).loss;
}

// Takes `steps` steps on the one batch. Without `expected` losses, it can only see that they fall.
bool check_steps(Runner& runner, const DebugState& state, const std::vector<float>& expected, int steps,
                 const Limits& limits) {
    bool okay = true;
    float loss = 0;
    for (int step = 1; step <= steps; step++) {
        loss = train_step(runner, state.inputs.data(), state.targets.data(), state.rule, step);
        if (!expected.empty()) okay &= check_loss(format("step %d", step), loss, expected[step - 1], limits.later_loss);
    }
    if (!expected.empty()) return okay;
    return check_claim("steps", format("no losses to compare with; the loss falls to %.6f", loss), loss < state.loss);
}

// ---- Resuming

struct ScratchFolder {
    ScratchFolder() : path(std::filesystem::temp_directory_path() / "test_gpt2.XXXXXX") {
        if (mkdtemp(path.data()) == nullptr) fail("cannot make the folder %s; set TMPDIR", path.c_str());
    }
    ~ScratchFolder() {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }
    std::string path;
};

void write_random_shard(const std::string& path, int64_t count, int vocab_size, uint64_t rng) {
    std::vector<int> ids(count);
    for (int& id : ids) id = static_cast<int>(random_u32(rng) % vocab_size);
    ShardWriter shard(path, vocab_size);
    shard.write(ids.data(), count);
    shard.commit();
}

struct Continuation {
    std::vector<int> tokens;
    std::vector<float> losses, weights;
};

// Saves, trains on, then does the same again from the checkpoint in a new model. `runner` is used up.
bool check_resume(Model& model, std::unique_ptr<Runner> runner, const UpdateRule& rule, int steps_done, int steps) {
    const BatchPlan plan = runner->plan();
    const int64_t N = int64_t{plan.B} * plan.T;
    const ScratchFolder folder;
    for (const int blocks : {3, 4}) {  // so few that the steps cross shards and epochs
        write_random_shard(format("%s/train_%d.bin", folder.path.c_str(), blocks), blocks * N + 1,
                           model.config.vocab_size, blocks);
    }
    const LoaderOptions shuffled{{folder.path + "/train_*.bin"}, plan.B, plan.T, model.config.vocab_size, true};
    const auto train_on = [&](const Model& trained, Runner& with, Loader& loader) {
        Continuation result;
        for (int step = steps_done + 1; step <= steps_done + steps; step++) {
            loader.next();
            result.tokens.insert(result.tokens.end(), loader.inputs(), loader.inputs() + N);
            result.losses.push_back(train_step(with, loader.inputs(), loader.targets(), rule, step));
        }
        result.weights = trained.params.read();
        return result;
    };

    Loader loader(shuffled);
    loader.next();
    save_checkpoint(folder.path, steps_done, model, *runner, loader);
    const Continuation unbroken = train_on(model, *runner, loader);
    runner.reset();

    Model new_model(model.config);
    Runner new_runner(new_model, plan);
    Loader new_loader(shuffled);
    load_checkpoint(folder.path, steps_done, new_model, new_runner);
    restore_loader(folder.path, steps_done, new_model, 0, new_loader);
    const Continuation resumed = train_on(new_model, new_runner, new_loader);

    bool okay = check_claim("resume", format("the same tokens in %d steps", steps), resumed.tokens == unbroken.tokens);
    okay &= check_claim("resume", "the same bits in every loss", resumed.losses == unbroken.losses);
    okay &= check_claim("resume", "the same bits in every weight", resumed.weights == unbroken.weights);
    return okay;
}

// ---- One reference, from its files to a verdict

bool check_reference(const Reference& reference, const Options& options) {
    const ModelSource source = open_model(reference.model);
    const DebugState state = read_debug_state(reference.state, source.weights.config);
    Model model(source.weights.config);
    load_weights(model, source.weights);
    BatchPlan plan = options.plan;
    plan.B = state.B;
    plan.T = state.T;
    auto runner = std::make_unique<Runner>(model, plan);
    std::printf("\n%s against %s: %lld parameters, B %d, T %d\n", reference.model.c_str(), reference.state.c_str(),
                static_cast<long long>(model.params.size()), state.B, state.T);

    const bool published = state.losses.empty() && model.params.size() == kPublishedParameters &&
                           std::abs(state.loss - kPublishedLosses[0]) < 1e-4;
    if (published) std::puts("This is OpenAI's 124M on llm.c's batch, so its published losses apply.");
    const std::vector<float>& losses = published ? kPublishedLosses : state.losses;
    const int steps = static_cast<int>(losses.empty() ? kPublishedLosses.size() : losses.size());
    const Limits limits = agreement_limits(device::info().precision, state.random_weights);
    if (!state.random_weights)
        std::puts("Trained weights get wide limits. A random model from dev/reference is a sharper test.");

    bool okay = check_one_batch(model, *runner, state, limits);
    okay &= check_steps(*runner, state, losses, steps, limits);
    if (options.resume_steps > 0)
        okay &= check_resume(model, std::move(runner), state.rule, steps, options.resume_steps);
    return okay;
}

// ---- Which files

std::vector<Reference> committed_fixtures() {
    std::error_code ignored;
    const std::string beside_program = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
    for (const std::string& root : {std::string("."), beside_program}) {
        const std::string folder = join_path(root, "dev/reference/fixtures/");
        if (!is_directory(folder)) continue;
        std::puts("gpt2_124M_debug_state.bin is not here, so the small committed fixtures are used.");
        return {{folder + "gpt2_bf16.bin", folder + "gpt2_debug_state.bin"},
                {folder + "llama", folder + "llama_debug_state.bin"}};
    }
    fail("neither gpt2_124M_debug_state.bin nor dev/reference/fixtures is here; give --model and --state");
}

std::vector<Reference> choose_references(const Reference& given) {
    if (given.model.empty() != given.state.empty()) fail("--model and --state go together");
    if (!given.model.empty()) return {given};
    const std::string state = "gpt2_124M_debug_state.bin", fp32 = "gpt2_124M.bin", bf16 = "gpt2_124M_bf16.bin";
    if (!path_exists(state)) return committed_fixtures();
    const bool take_bf16 = device::info().precision == DType::BF16 && path_exists(bf16);
    return {{take_bf16 ? bf16 : fp32, state}};
}

int run(const std::vector<std::string>& arguments) {
    Options options;
    options.plan.training = true;
    options.plan.recompute = 1;
    int gelu_fusion = 0;
    CommandLine flags(
        "Checks this build against PyTorch: logits, loss, gradients, ten steps and an exact resume.\n"
        "It reads gpt2_124M.bin and gpt2_124M_debug_state.bin if they are here, and small fixtures if not.\n"
        "`python -m dev.reference.write --help` tells how to make such files.");
    flags.text("--model", "PATH", "a model file or Hugging Face folder", options.reference.model);
    flags.text("--state", "PATH", "its debug state", options.reference.state);
    flags.boolean("-w --master-weights", "keep fp32 master weights", options.plan.master_weights);
    flags.integer("-r --recompute", "what the backward pass computes again, 0 to 3", options.plan.recompute, 0, 3);
    flags.integer("-ge --gelu-fusion", "accepted for llm.c's sake; the back end decides", gelu_fusion, 0, 2);
    flags.integer("--resume-steps", "steps to compare after a checkpoint; 0 skips that", options.resume_steps, 0);
    if (!flags.parse(arguments)) return 0;

    device::Options exact;
    exact.tf32 = false;
    device::open(exact);
    const device::Info info = device::info();
    std::printf("%s: %s, %s\n", info.backend.c_str(), info.name.c_str(), name_of(info.precision));
    bool okay = true;
    for (const Reference& reference : choose_references(options.reference)) okay &= check_reference(reference, options);
    std::printf("overall okay: %d\n", okay);
    return okay ? 0 : 1;
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    return llmc::run_command([&] { return llmc::run({argv + 1, argv + argc}); });
}
