#include "llmc/train/recipe.h"

#include <algorithm>
#include <cmath>

#include "llmc/model/config.h"
#include "llmc/train/fine_tuning.h"
#include "llmc/train/modern_recipe.h"
#include "llmc/train/report.h"

namespace llmc {
namespace {

struct Size {
    int layers, channels, heads, context;
};
constexpr Size kSizes[] = {{2, 64, 2, 64},   {3, 96, 3, 64},      {3, 128, 4, 64},
                           {4, 192, 6, 128}, {6, 256, 4, 256},    {6, 384, 6, 256},
                           {8, 512, 8, 512}, {12, 768, 12, 1024}, {24, 1024, 16, 1024}};

// For --arch modern, whose heads follow from the width. Its shortest context holds a prompt and a sample.
constexpr Size kModernSizes[] = {{2, 64, 1, 256},    {2, 96, 1, 256},    {3, 96, 1, 256},  {3, 128, 1, 256},
                                 {4, 192, 1, 256},   {6, 256, 1, 256},   {6, 384, 1, 512}, {8, 512, 1, 1024},
                                 {12, 768, 1, 1024}, {24, 1024, 1, 1024}};
// These count the blocks' parameters alone. They suit prose of 1 to 11 MB, on two cores and on an H200.
constexpr double kModernMinTokensPerParameter = 6, kModernMaxParametersPerToken = 6, kModernMaxEpochs = 8;

// Rules of thumb, not tuned. Fewer than the usual 20, since most of a tiny model's parameters are embeddings.
constexpr double kMinTokensPerParameter = 4;
// Without dropout, a model that is larger or trains for longer than this mostly learns the text by heart.
constexpr double kMaxParametersPerToken = 6, kMaxEpochs = 12, kMaxFineTuningEpochs = 3;

int64_t power_of_two_within(double value, int64_t least, int64_t most) {
    int64_t power = least;
    while (power * 2 <= most && static_cast<double>(power * 2) <= value) power *= 2;
    return power;
}

// Beyond this, a few long examples would make every row costly. One of DPO's holds two conversations.
int64_t pair_context(int64_t longest_pair, bool dpo = false) {
    return std::min<int64_t>(round_up(longest_pair, 64), dpo ? 4096 : 2048);
}

bool is_modern(const RunPlan& o, const TextRun& run) { return o.preset().modern && !run.fine_tuning; }

double most_tokens(const RunPlan& o, const TextRun& run) {
    const double epochs = run.fine_tuning ? kMaxFineTuningEpochs : is_modern(o, run) ? kModernMaxEpochs : kMaxEpochs;
    return (o.given(o.epochs) ? o.epochs : epochs) * static_cast<double>(run.train_tokens);
}

// The largest that the budget can train for long enough, and that the text is large enough for.
Size gpt2_size(double flops, int vocab_size, double train_tokens) {
    Size chosen = kSizes[0];
    for (const Size& size : kSizes) {
        const ModelConfig config = gpt2_config(size.context, vocab_size, size.layers, size.heads, size.channels);
        const auto parameters = static_cast<double>(parameter_count(tensor_table(config)));
        const bool affordable = flops / flops_per_token(config, size.context) >= kMinTokensPerParameter * parameters;
        if (affordable && parameters <= kMaxParametersPerToken * train_tokens) chosen = size;
    }
    return chosen;
}

// Over a run, sampled softmax takes about a third of the head.
double modern_flops_per_token(int layers, int channels, int vocab_size, int context) {
    return 6 * (block_parameters(layers, channels) + channels * (1.0 * layers * context + vocab_size / 3.0));
}

Size modern_size(double flops, int vocab_size, double train_tokens) {
    Size chosen = kModernSizes[0];
    for (const Size& size : kModernSizes) {
        const double parameters = block_parameters(size.layers, size.channels);
        const double tokens = flops / modern_flops_per_token(size.layers, size.channels, vocab_size, size.context);
        if (tokens >= kModernMinTokensPerParameter * parameters &&
            parameters <= kModernMaxParametersPerToken * train_tokens)
            chosen = size;
    }
    return chosen;
}

}  // namespace

// A CPU's peak is measured, and so varies; the same command on the same machine must choose the same model.
double flop_budget(const device::Info& device, double seconds) {
    // One AVX-512 core of an EPYC does 138e9 on the third of kSizes; a third of that allows for older ones and for
    // hyperthreads. The GPU's share is an estimate. Both only choose the size: the length comes from timing.
    constexpr double kFlopsPerThread = 45e9, kShareOfGpuPeak = 0.25;
    return seconds *
           (device.backend == "cpu" ? kFlopsPerThread * device.processors : kShareOfGpuPeak * device.peak_flops);
}

int choose_vocab_size(double flops, uint64_t text_bytes, const Preset& preset) {
    // The output layer costs as much as V / 12C blocks, and a token needs a few hundred bytes of text to be learned.
    // Sampled softmax makes a larger vocabulary cheap, and its longer tokens cover more text in the same time. But an
    // untied head has twice the rows to learn.
    const double by_compute = (preset.modern ? 8192 : 2048) * std::pow(flops / 1e13, 0.3);
    const double by_text = static_cast<double>(text_bytes) / (preset.modern ? 800 : 400);
    return static_cast<int>(power_of_two_within(std::min(by_compute, by_text), 512, 32768));
}

void choose_shape(RunPlan& options, double flops, int vocab_size, int64_t train_tokens, int64_t longest_pair) {
    const bool modern = options.preset().modern;
    Size chosen = (modern ? modern_size : gpt2_size)(flops, vocab_size, static_cast<double>(train_tokens));
    if (modern) chosen.heads = chosen.channels / usual_head_size(chosen.channels, options.preset());
    ShapeFlags& shape = options.shape;
    if (!shape.has("channels") && !shape.has("head_size")) {
        shape.fields.emplace("num_heads", round_up(chosen.heads, shape.size_or("num_kv_heads", 1)));
    }
    shape.fields.emplace("channels",
                         round_up(chosen.channels, 2 * shape.size_or("head_size", shape.size_or("num_heads", 1))));
    shape.fields.emplace("num_layers", chosen.layers);
    chosen.context = std::max(chosen.context, static_cast<int>(pair_context(longest_pair)));
    shape.fields.emplace("max_seq_len", options.given(options.T) ? options.T : chosen.context);
    if (shape.first_given.empty()) shape.first_given = "--text";
}

void choose_batch_and_rate(RunPlan& o, double flops, const TextRun& run) {
    constexpr double kStepsWanted = 2000, kFineTuningStepsWanted = 200;
    constexpr int64_t kMaxMicroBatchTokens = 65536, kMaxStepTokens = 524288;
    const int maxT = run.config.max_seq_len;
    const ModelConfig& config = run.config;
    const int context = std::min(maxT, 1024);
    const double cost = is_modern(o, run)
                            ? modern_flops_per_token(config.num_layers, config.channels, config.vocab_size, context)
                            : flops_per_token(config, context);
    const double tokens = o.given(o.epochs) ? most_tokens(o, run) : std::min(flops / cost, most_tokens(o, run));
    const double wanted_step =
        is_modern(o, run) ? M_SQRT2 * modern_step_tokens(
                                          tokens, static_cast<double>(run.train_tokens))  // to the nearest power of two
                          : tokens / (run.fine_tuning ? kFineTuningStepsWanted : kStepsWanted);
    const int64_t step_tokens = power_of_two_within(wanted_step, 512, kMaxStepTokens);

    // A micro-batch must also fit in the validation text. Examples are padded instead, and need rows that hold them.
    const int64_t text_room = run.longest_pair > 0 ? INT64_MAX : std::min(run.val_tokens, run.train_tokens) - 1;
    const int64_t room = std::clamp<int64_t>(text_room, 1, kMaxMicroBatchTokens);
    const int64_t wanted = run.fine_tuning ? std::min<int64_t>(1024, step_tokens / 4) : maxT;
    const int64_t longest = std::min<int64_t>(maxT, std::max(wanted, pair_context(run.longest_pair, o.dpo)));
    o.unless_given(o.T, std::min(longest, power_of_two_within(static_cast<double>(room), 1, room)));
    const int64_t sequences = std::max<int64_t>(1, (o.given(o.step_tokens) ? o.step_tokens : step_tokens) / o.T);
    int64_t B = std::clamp<int64_t>(room / o.T, 1, sequences);
    while (sequences % B != 0) B--;
    if (o.B == kAutoBatch) o.sources.erase(o.offset_of(&o.B));
    o.unless_given(o.B, B);
    o.unless_given(o.step_tokens, (o.given(o.B) ? o.B : sequences) * o.T);

    // Weights that AdamW trained are best fine-tuned with it. resolve_optimizer has Muon's rates and schedule, and
    // choose_modern_schedule all of its own.
    o.unless_given(o.optimizer, run.fine_tuning ? Optimizer::AdamW : Optimizer::Muon);
    o.unless_given(o.schedule.peak, run.fine_tuning ? fine_tuning_rate(o) : std::min(4e-3, 0.5 / run.config.channels));
    o.unless_given(o.schedule.decay, Decay::Linear);
    o.unless_given(o.schedule.final_fraction, 0);
    o.unless_given(o.update.weight_decay, o.lora.rank > 0 || o.dpo ? 0 : 0.1);
    o.unless_given(o.recompute, 0);
    o.unless_given(o.sampling.temperature, 0.7);
    o.unless_given(o.sampling.top_k, 40);
    o.unless_given(o.sample_length, 200);
}

void choose_length(RunPlan& o, const TextRun& run, double affordable_steps) {
    constexpr double kMinSteps = 10, kMaxSteps = 1e9;
    const auto step_tokens = static_cast<double>(o.step_tokens);
    if (!o.given(o.epochs))
        o.unless_given(o.steps,
                       std::clamp(std::min(affordable_steps, most_tokens(o, run) / step_tokens), kMinSteps, kMaxSteps));
    if (o.steps == -1)
        o.steps = static_cast<int>(
            std::clamp(o.epochs * static_cast<double>(run.train_tokens) / step_tokens, 1.0, kMaxSteps));
    const auto part = [&](int parts) { return std::max<int64_t>(1, ceil_div(o.steps, parts)); };
    o.unless_given(o.schedule.warmup_steps, part(20));
    // Ten validations, which together cost about 3% of the training. When fine-tuning they choose the model, so they
    // get 10%, and a short run has fewer of them instead of smaller ones.
    const int64_t val_every = run.fine_tuning ? std::max<int64_t>(part(10), 12) : part(10);
    const int64_t val_steps = run.fine_tuning ? ceil_div(val_every, 3) : part(100);
    const int64_t batch = int64_t{o.B} * o.T;
    const int64_t whole = run.longest_pair > 0 ? 2 * ceil_div(run.val_tokens, batch) : (run.val_tokens - 1) / batch;
    o.unless_given(o.val_every, whole > 0 ? val_every : 0);
    o.unless_given(o.val_batches, std::min(whole, val_steps * o.micro_batches()));
    o.unless_given(o.keep_best, o.val_every > 0 && o.val_batches != 0);
    // A model that is tuned on conversations answers held-out prompts at the end instead.
    o.unless_given(o.sample_every, run.fine_tuning && run.has_conversations ? 0 : part(is_modern(o, run) ? 5 : 1));
    o.unless_given(o.checkpoint_every, run.fine_tuning ? std::max(part(4), 2 * val_every) : part(4));
    o.unless_given(o.checkpoints_kept, 2);
}

}  // namespace llmc
