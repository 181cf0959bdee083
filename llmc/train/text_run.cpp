#include "llmc/train/text_run.h"

#include <algorithm>
#include <cinttypes>
#include <filesystem>

#include "llmc/base/notice.h"
#include "llmc/data/input.h"
#include "llmc/data/prepare.h"
#include "llmc/io/progress.h"
#include "llmc/model/config.h"
#include "llmc/model/initial_weights.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/hub_names.h"
#include "llmc/store/model_source.h"
#include "llmc/store/run_folder.h"
#include "llmc/train/fine_tuning.h"
#include "llmc/train/memory_check.h"
#include "llmc/train/modern_recipe.h"
#include "llmc/train/pairing.h"
#include "llmc/train/recipe.h"

namespace llmc {
namespace {

// As stored, so compressed text counts for less than it is. A pipe counts as a few megabytes.
uint64_t stored_bytes(const std::vector<std::string>& paths) {
    uint64_t bytes = 0;
    for (const std::string& path : paths) {
        if (path != "-" && !path_exists(path)) fail("--text: %s does not exist", path.c_str());
        const Input input(path, InputFormat::kByName);
        bytes += input.can_be_read_twice() ? input.stored_bytes() : 4 << 20;
    }
    return bytes;
}

// An earlier run's tokens stay as they are, since its checkpoints need them.
std::string folder_for_tokens(const std::string& out) {
    const bool earlier_run = !checkpoint_steps(out).empty() || path_exists(join_path(out, "previous_1"));
    std::string folder = join_path(out, "tokens");
    for (int n = 2; earlier_run && path_exists(folder); n++) folder = join_path(out, format("tokens_%d", n));
    return folder;
}

Prepared prepare_text(RunPlan& o, const std::string& tokenizer, int vocab_size) {
    PrepareOptions request;
    static_cast<ReadingOptions&>(request) = o.reading;
    request.inputs = o.text;
    request.val_inputs = o.val_text;
    request.out = folder_for_tokens(o.out);
    request.tokenizer = tokenizer;
    request.vocab_size = tokenizer.empty() ? vocab_size : 0;
    request.threads = o.device.threads;
    const Prepared prepared = prepare(request);
    constexpr int64_t kMinTokens = 64;
    if (prepared.train_tokens < kMinTokens) {
        fail("--text: %s gives %" PRId64 " tokens to train on, and the least is %" PRId64, o.text[0].c_str(),
             prepared.train_tokens, kMinTokens);
    }
    use_prepared_data(o, request.out);
    if (tokenizer.empty()) o.shape.fields["vocab_size"] = prepared.vocab_size;  // a short text has fewer merges to give
    return prepared;
}

// On a model of its own, so that the run starts untouched.
double seconds_per_step(const RunPlan& o) {
    Model model(o.config, o.lora);
    initialize_weights(model);
    Runner runner(model, o.batch_plan());
    LoaderOptions options{o.train_data, o.B, o.T, o.config.vocab_size};
    options.pack = o.pack;
    Loader data(options);
    const Approximation usual = o.approximations.at(2, 4);  // costs about what the run's steps do on average
    const auto step = [&] {
        for (int micro_batch = 0; micro_batch < o.micro_batches(); micro_batch++) {
            data.next();
            runner.accumulate(data.inputs(), data.targets(), micro_batch, 0, usual, data.positions());
        }
        runner.update(o.update);
    };
    step();  // chooses kernels and touches memory for the first time
    const Stopwatch watch;
    int steps = 0;
    for (; steps == 0 || watch.seconds() < std::min(2.0, o.time_budget / 20); steps++) step();
    return watch.seconds() / steps;
}

void announce(const RunPlan& o, const TextRun& run, double affordable_steps) {
    const double tokens = static_cast<double>(o.steps) * static_cast<double>(o.step_tokens);
    const double passes = tokens / static_cast<double>(run.train_tokens);
    notice("%s %s parameters (%d layers of %d, %s token ids) on %s tokens: %s steps of %s, %s",
           o.lora.rank > 0   ? "fitting an adapter to"
           : run.fine_tuning ? "fine-tuning"
                             : "training",
           format_count(parameter_count(tensor_table(run.config))).c_str(), run.config.num_layers, run.config.channels,
           format_count(run.config.vocab_size).c_str(), format_count(run.train_tokens).c_str(),
           format_count(o.steps).c_str(), format_count(o.step_tokens).c_str(),
           (passes < 1 ? format("%.2g%% of the text", 100 * passes) : format("%.1f passes over the text", passes))
               .c_str());
    if (!o.given(o.steps) && !o.given(o.epochs)) {
        const bool by_time = o.steps + 1 > affordable_steps;
        notice(by_time ? "the length comes from timing this machine: add -x %d to repeat the run"
                       : "stopping early, as more than -x %d would mostly teach it the text by heart",
               o.steps);
    }
    if (!run.fine_tuning && run.train_tokens < 50'000) {
        notice("that is little text to learn a language from; --model openai-community/gpt2 would fine-tune instead");
    }
    if (o.val_every == 0 && !o.given(o.val_every)) notice("no validation: the text is too short for this batch");
}

}  // namespace

TrainFlags flags_for_text(const TrainFlags& flags) {
    const Stopwatch watch;
    RunPlan o{flags};  // a draft, for counting memory and timing steps
    device::open(o.device);
    resolve_fp8(o);
    const uint64_t text_bytes = stored_bytes(o.text);
    const RunFolder folder(o.out);
    const double flops = flop_budget(device::info(), o.time_budget);

    std::optional<ModelSource> source;
    std::string tokenizer = o.tokenizer_path = locate_tokenizer(o.tokenizer_path);
    if (o.given(o.model) && !is_descriptor(o.model)) {
        refuse_shape_flags(o);
        source = open_model(o.model);
        adopt_config(o, *source);
        o.pretrained = source->weights;
        if (tokenizer.empty()) tokenizer = source->tokenizer_path;
        if (tokenizer.empty()) tokenizer = model_tokenizer(*source).source();
    }
    if (!source && (o.lora.rank > 0 || o.dpo))
        fail("%s tunes a trained model; name one with --model", o.dpo ? "--dpo" : "--lora");
    resolve_method(o);
    const Prepared prepared =
        prepare_text(o, tokenizer, o.shape.size_or("vocab_size", choose_vocab_size(flops, text_bytes, o.preset())));
    if (!o.given(o.model)) choose_shape(o, flops, prepared.vocab_size, prepared.train_tokens, prepared.longest_pair);
    if (!source) o.config = new_model_config(o, prepared.vocab_size);
    if (o.dpo != (prepared.preferences > 0)) {
        fail(o.dpo ? "--dpo needs rows with a \"chosen\" and a \"rejected\", and %s has none"
                   : "%s holds preference pairs; --dpo trains on those",
             o.text[0].c_str());
    }
    const bool has_conversations = prepared.conversations + prepared.preferences > 0;
    o.packed = has_conversations || (o.pack && prepared.pairs > 0);
    if (!source) o.unless_given(o.fp8_scope, Fp8Scope::All);

    const TextRun run{
        o.config,         source.has_value(), prepared.train_tokens, prepared.val_tokens, prepared.longest_pair,
        has_conversations};
    choose_batch_and_rate(o, flops, run);
    if (o.preset().modern && !source) choose_modern_methods(o);
    resolve_batch(o);
    fit_micro_batch(o, device::free_bytes());
    double affordable_steps = 0, step_seconds = 0;
    const bool chooses_length = !o.given(o.steps) && !o.given(o.epochs);
    if (chooses_length) {
        const double share_for_steps = source ? 0.8 : 0.95;  // the rest: validation, checkpoints and the sample
        step_seconds = seconds_per_step(o);
        const double left = std::max(o.time_budget - watch.seconds(), o.time_budget / 2);
        affordable_steps = share_for_steps * left / step_seconds;
    }
    choose_length(o, run, affordable_steps);
    announce(o, run, affordable_steps);
    if (chooses_length && o.steps > affordable_steps) {
        notice(
            "this will overrun --time-budget %s: a run has at least %d steps, which will take about %s here. -x sets "
            "fewer, and --max-time stops it early",
            format_duration(o.time_budget).c_str(), o.steps, format_duration(o.steps * step_seconds).c_str());
    }
    return o;
}

TrainFlags flags_for_val_text(TrainFlags flags) {
    const std::optional<Tokenizer> tokenizer = agreed_tokenizer(flags, "");
    if (!tokenizer) fail("--val-text needs the tokenizer of the training shards; name it with --tokenizer");
    const RunFolder folder(flags.out);
    PrepareOptions request;
    static_cast<ReadingOptions&>(request) = flags.reading;
    request.val_inputs = flags.val_text;
    request.out = join_path(flags.out, "val_tokens");
    request.tokenizer = tokenizer->source();
    request.threads = flags.device.threads;
    prepare(request);
    flags.val_data = {join_path(glob_literal(request.out), "val_*.bin")};
    return flags;
}

}  // namespace llmc
