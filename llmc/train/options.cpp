#include "llmc/train/options.h"

#include <algorithm>
#include <charconv>
#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/io/command_line.h"
#include "llmc/io/notice.h"
#include "llmc/model/config.h"
#include "llmc/store/checkpoint.h"

namespace llmc {
namespace {

constexpr double kHuge = 1e30;

struct Recorder;
void declare_batch_size(Recorder& recorder, int B);

void declare_batch_size(CommandLine& flags, int& B) {
    flags.custom("-b --batch-size", "N|auto", "sequences in a micro-batch; auto: the most that fit and divide -d",
                 std::to_string(B), [&B](const auto& flag, const auto& value) {
                     B = value == "auto" ? kAutoBatch : static_cast<int>(parse_integer(flag, value, 1, INT32_MAX));
                 });
}

// The flags that a checkpoint records. `Flags` is a CommandLine, or a Recorder. The last name is the long one.
template <class Flags>
void declare_settings(Flags& flags, TrainOptions& o) {
    flags.section("Data");
    flags.text("-i --train-data", "GLOB", "training shards; quote a pattern", o.train_data);
    flags.text("-j --val-data", "GLOB", "validation shards", o.val_data);
    flags.boolean("-a --overfit", "train on the first step's worth of the validation shards, again and again",
                  o.overfit);
    flags.template choice<DataOrder>("--data-order", "global does not depend on -b or on the ranks", o.data_order,
                                     {{"llmc", DataOrder::Llmc}, {"global", DataOrder::Global}});
    flags.integer("--seed", "of the initial weights, the data order and dropout", o.seed, 0, UINT32_MAX);

    flags.section("Optimisation");
    declare_batch_size(flags, o.B);
    flags.integer("-t --seq-len", "tokens in a sequence; unless given, at most the model's context", o.T, 1);
    flags.integer("-d --step-tokens", "tokens in a step, a multiple of b x t x ranks; -1: just that", o.step_tokens,
                  -1);
    flags.integer("-x --steps", "steps in all; -1: one pass over the data", o.steps, -1, INT32_MAX - 1);
    flags.template choice<Optimizer>("--optimizer", "muon also defaults to -l 0.003 -k trapezoid -q 0 and a warm-up",
                                     o.optimizer, {{"adamw", Optimizer::AdamW}, {"muon", Optimizer::Muon}});
    flags.real("-l --lr --learning-rate", "AdamW's peak learning rate", o.schedule.peak, 0, kHuge);
    flags.template choice<Decay>("-k --schedule", "how the rate falls; constant has no warm-up either",
                                 o.schedule.decay,
                                 {{"cosine", Decay::Cosine},
                                  {"linear", Decay::Linear},
                                  {"constant", Decay::Constant},
                                  {"wsd", Decay::Wsd},
                                  {"trapezoid", Decay::Trapezoid}});
    flags.real("--decay-share", "of the steps, over which trapezoid falls in a line", o.schedule.decay_share, 0, 1);
    flags.integer("-u --warmup-steps", "steps over which the rate rises", o.schedule.warmup_steps, 0);
    flags.real("-q --final-lr-fraction", "final rate as a fraction of the peak", o.schedule.final_fraction, 0, kHuge);
    flags.real("-c --weight-decay", "of embeddings and matrices", o.update.weight_decay, 0, kHuge);
    flags.real("--dropout", "of the embeddings and of each block's two outputs", o.dropout, 0, 0.99);
    flags.real("--beta1", "AdamW's decay of the mean gradient", o.update.beta1, 0, 0.9999999);
    flags.real("--beta2", "AdamW's decay of the mean square", o.update.beta2, 0, 0.9999999);
    flags.real("--adam-eps", "added to AdamW's divisor", o.update.eps, 1e-31, 1);
    flags.real("--muon-lr", "Muon's peak learning rate, for the blocks' matrices", o.muon.peak, 0, kHuge);
    flags.real("--muon-momentum", "its momentum, once ramped up", o.muon.momentum, 0, 0.9999999);
    flags.real("--muon-first-momentum", "where the ramp starts", o.muon.first_momentum, 0, 0.9999999);
    flags.integer("--muon-ramp-steps", "the length of the ramp", o.muon.ramp_steps, 0);
    flags.real("--grad-clip", "largest gradient norm; 0: no clipping", o.update.clip, 0, kHuge);
    flags.real("-sl --skip-loss-z", "skip an update above this z-score of the loss; 0: never", o.skip_loss_z, 0, kHuge);
    flags.real("-sg --skip-grad-z", "the same for the gradient norm", o.skip_grad_z, 0, kHuge);

    flags.section("Evaluation");
    flags.integer("-v --val-every", "steps between validations; 0: never", o.val_every, 0);
    flags.integer("-m --val-batches", "micro-batches on each rank in a validation; -1: all", o.val_batches, -1);
    flags.boolean("-h --hellaswag", "score HellaSwag every -v steps and at the end", o.hellaswag);
    flags.text("--hellaswag-file", "FILE", "its examples, unless they are beside the shards; implies -h 1",
               o.hellaswag_file);
    flags.integer("-s --sample-every", "steps between samples; 0: never", o.sample_every, 0);
    flags.integer("-g --sample-length", "tokens in a sample, counting the opening end-of-text", o.sample_length, 1);
    flags.text("--prompt", "TEXT", "what samples start with", o.prompt);
    flags.real("--temperature", "of samples; 0: the likeliest token", o.sampling.temperature, 0, kHuge);
    flags.integer("--top-k", "draw among this many likeliest tokens; 0: all", o.sampling.top_k, 0);

    flags.section("Memory and speed");
    flags.integer("-r --recompute", "in the backward pass: 0 nothing, 1 GELU, 2 norms too, 3 whole blocks", o.recompute,
                  0, 3);
    flags.boolean("-w --master-weights", "keep fp32 weights beside bf16 ones", o.master_weights);
    flags.integer("-z --zero-stage", "1 (ZeRO-1): each rank keeps only its share of the optimizer", o.zero_stage, 0, 3);
    flags.toggle("--fp8", "multiply the blocks' wide matrices in FP8, on a card that has it", o.fp8);
    flags.boolean("-f --tf32", "allow TF32 matrix products in an FP32 CUDA build", o.device.tf32);

    flags.section("Checkpoints and output");
    flags.integer("-n --checkpoint-every", "steps between checkpoints; left out, llmx train saves at the end",
                  o.checkpoint_every, 0);
    flags.integer("-nk --keep-checkpoints", "how many to keep; 0: all", o.checkpoints_kept, 0);
    flags.integer("-nm --keep-every", "never delete one whose step is a multiple of this", o.major_checkpoint_every, 0);
    flags.boolean("--keep-best", "keep the weights with the lowest validation loss, as the run's model", o.keep_best);
}

// Takes CommandLine's place in declare_settings, and writes down each value as its flag would be typed.
struct Recorder {
    std::map<std::string, std::string> values;

    void section(const char*) {}
    void text(const std::string& names, const char*, const char*, const std::string& value) {
        values[names.substr(names.rfind(' ') + 1)] = value;
    }
    void boolean(const char* names, const char*, bool value) { text(names, "", "", value ? "1" : "0"); }
    void toggle(const char* names, const char*, bool value) { boolean(names, "", value); }
    void integer(const char* names, const char*, int64_t value, int64_t, int64_t = 0) {
        text(names, "", "", std::to_string(value));
    }
    void real(const char* names, const char*, float value, double, double) {
        char digits[32];
        text(names, "", "", std::string(digits, std::to_chars(digits, digits + sizeof digits, value).ptr));
    }
    template <class Value>
    void choice(const char* names, const char*, Value value,
                const std::vector<std::pair<std::string, Value>>& options) {
        for (const auto& [word, option] : options) {
            if (option == value) text(names, "", "", word);
        }
    }
};

void declare_batch_size(Recorder& recorder, int B) { recorder.integer("--batch-size", "", B, 1); }

// 90, 90s, 1.5m or 2h.
double parse_seconds(const std::string& flag, const std::string& text) {
    const size_t unit = text.size() < 2 ? std::string::npos : std::string("smh").find(text.back());
    if (unit == std::string::npos) return parse_real(flag, text, 0, 1e9);
    return parse_real(flag, text.substr(0, text.size() - 1), 0, 1e9) * std::pow(60, unit);
}

void declare_rendezvous(CommandLine& flags, comm::Options& rendezvous) {
    using comm::Rendezvous;
    const auto whole = [&](const char* names, const char* help, int& target, int least, int most = 99999) {
        flags.custom(names, "N", help, "", [=, &target](const auto& flag, const auto& value) {
            target = static_cast<int>(parse_integer(flag, value, least, most));
        });
    };
    flags.section("Several ranks; under mpirun, srun or torchrun none of these is needed");
    whole("-pn --processes", "ranks in all", rendezvous.count, 1);
    whole("-pr --rank", "this one, from 0", rendezvous.rank, 0);
    whole("-pg --gpus-per-node", "ranks on a node [8]", rendezvous.per_node, 1);
    flags.choice<Rendezvous>("-pi -pm --rendezvous", "how they meet", rendezvous.rendezvous,
                             {{"auto", Rendezvous::FromLauncher},
                              {"mpi", Rendezvous::Mpi},
                              {"tcp", Rendezvous::Tcp},
                              {"fs", Rendezvous::Folder}});
    flags.text("-ps --rendezvous-address", "HOST", "for tcp: rank 0's, where it listens", rendezvous.address);
    whole("--rendezvous-port", "for tcp [MASTER_PORT + 1, or 12345]", rendezvous.port, 1, 65535);
    flags.text("-pf -pp --rendezvous-folder", "DIR", "for fs: a folder that all nodes share", rendezvous.folder);
    flags.custom("--rank-timeout", "TIME", "how long a rank waits for the others before the job ends", "10m",
                 [&](const auto& flag, const auto& value) {
                     rendezvous.timeout = parse_seconds(flag, value);
                     if (rendezvous.timeout == 0) fail("%s must be above 0", flag.c_str());
                 });
}

struct Parsed {
    TrainOptions options;
    std::string resume_folder;
};

std::optional<Parsed> parse(const std::vector<std::string>& arguments, TrainProgram program) {
    Parsed parsed;
    TrainOptions& o = parsed.options;
    const bool llmx = program == TrainProgram::kLlmxTrain;
    if (llmx) o.data_order = DataOrder::Global;
    CommandLine flags(
        llmx ? "usage: llmx train --text FILE --out DIR [FLAGS]\n"
               "       llmx train --data DIR --model MODEL [FLAGS]\n"
               "       llmx train --resume DIR\n\n"
               "Trains or fine-tunes a model. --device cpu|cuda says where."
             : "usage: train_gpt2cu|train_gpt2 [FLAGS]\n\nTrains or fine-tunes a model, with llm.c's flags.");
    flags.section("What to train on");
    if (llmx) {
        flags.custom("--text", "PATH", "a text file or folder (repeatable); flags left out are then chosen to suit it",
                     "", [&](const auto&, const auto& value) { o.text.push_back(value); });
        flags.custom("--time-budget", "TIME", "how long --text should take, as 90s, 10m or 2h", "3m",
                     [&](const auto& flag, const auto& value) { o.time_budget = parse_seconds(flag, value); });
        declare_reading_flags(flags, o.reading);
    }
    flags.custom("--data", "DIR", "a folder from `llmx prepare`: sets -i and -j", "",
                 [&](const auto&, const auto& value) {
                     if (!is_directory(value))
                         fail("--data: %s is not a folder; `llmx prepare` makes one from text", value.c_str());
                     use_prepared_data(o, value);
                 });
    flags.text("--tokenizer", "PATH", "if neither the model nor the data brings one", o.tokenizer);
    flags.text("-e --model", "MODEL", "a file, folder or hub name; or a new one: d12, gpt3:c768, llama:d12", o.model);
    declare_shape_flags(flags, o.shape);

    declare_settings(flags, o);
    flags.text("-o --out", "DIR", "folder for logs and checkpoints", o.out);
    flags.boolean("-y --continue", "go on from the newest whole checkpoint in -o, if there is one", o.resume);
    flags.text("--resume", "DIR", "the same, with the flags that the run in DIR had", parsed.resume_folder);
    flags.custom("--max-time", "TIME", "save and exit after this long", "",
                 [&](const auto& flag, const auto& value) { o.max_time = parse_seconds(flag, value); });
    flags.integer("-lg --telemetry-every", "steps between lines of device load; -1: never", o.telemetry_every, -1);
    flags.toggle("--profile", "at the end, print each op's time in a step and its share of the limit", o.profile);

    flags.section("Device");
    flags.integer("--gpu", "which GPU; with several ranks, each takes its own", o.device.ordinal, 0);
    flags.integer("--threads", "CPU threads; 0: one per core", o.device.threads, 0, 4096);
    flags.custom("-ge --gelu-fusion", "N", "llm.c's; no effect, as the back end fuses where that is faster", "",
                 [](const auto& flag, const auto& value) { parse_integer(flag, value, 0, 2); });
    declare_rendezvous(flags, o.rendezvous);
    if (!flags.parse(arguments)) return std::nullopt;
    if (const char* flag = llmx && o.text.empty() ? given_reading_flag(flags) : nullptr)
        fail("%s says how to read --text, which is not given", flag);
    if (llmx && o.text.empty() && flags.given("--time-budget"))
        fail("--time-budget plans a new --text run; -x sets any other's length, and --max-time stops it early");

    Recorder recorder;
    declare_settings(recorder, o);
    recorder.values["--model"] = recorder.values["--data"] = recorder.values["--gpu"] = "";
    for (const auto& entry : recorder.values) {
        if (flags.given(entry.first)) o.given_flags.insert(entry.first);
    }
    return parsed;
}

// The newest readable manifest's settings, as arguments.
std::vector<std::string> saved_arguments(const std::string& folder) {
    const std::vector<int> steps = checkpoint_steps(folder);
    if (steps.empty()) fail("--resume: %s holds no checkpoint", folder.c_str());
    std::map<std::string, std::string> settings;
    for (auto step = steps.rbegin(); step != steps.rend() && settings.empty(); ++step) {
        try {
            settings = read_manifest(manifest_path(folder, *step)).record.settings;
        } catch (const Error&) {  // choosing the checkpoint reports the damage
        }
    }
    if (settings.empty()) {
        fail("%s does not record its flags, as llm.c's runs do not; repeat them with -o and -y 1", folder.c_str());
    }
    settings.emplace("--data-order", "llmc");
    for (const char* flag : kPathFlags) {
        const auto path = settings.find(flag);
        if (path == settings.end() || path->second.rfind("./", 0) != 0) continue;
        const bool is_pattern = path->first != "--hellaswag-file";
        path->second = join_path(is_pattern ? glob_literal(folder) : folder, path->second.substr(2));
    }
    std::vector<std::string> arguments;
    for (const auto& [flag, value] : settings) arguments.push_back(format("%s=%s", flag.c_str(), value.c_str()));
    return arguments;
}

// The run in `folder`, changed by the arguments that gave `typed`.
TrainOptions over_saved_settings(const std::string& folder, const std::vector<std::string>& arguments,
                                 const TrainOptions& typed, TrainProgram program) {
    std::vector<std::string> all = saved_arguments(folder);
    all.insert(all.end(), arguments.begin(), arguments.end());
    TrainOptions o = parse(all, program).value().options;
    o.out = folder;
    o.resume = true;
    for (const std::string& flag : o.given_flags) {
        if (!typed.given(flag)) o.inherited_flags.insert(flag);
    }
    if (typed.text.empty()) return o;
    notice("--text is not read again: %s goes on with its own tokens", folder.c_str());
    o.shape.vocab_size.reset();  // it was only a limit
    o.text.clear();
    return o;
}

bool same_folder(const std::string& a, const std::string& b) {
    std::error_code absent;
    return a == b || std::filesystem::equivalent(a, b, absent);
}

// A path or pattern that means the same from any working directory, and after `out` has moved.
std::string portable_path(const std::string& path, const std::string& out, bool is_pattern) {
    namespace fs = std::filesystem;
    if (path.rfind("~/", 0) == 0) return path;
    const auto literal = [&](const std::string& text) { return is_pattern ? glob_literal(text) : text; };
    const std::string exact = path_exists(path) ? literal(path) : path;
    const std::string absolute = (fs::path(literal(fs::current_path().string())) / exact).lexically_normal().string();
    const std::string folder = join_path(literal((fs::current_path() / out).lexically_normal().string()), "");
    return absolute.rfind(folder, 0) == 0 ? "./" + absolute.substr(folder.size()) : absolute;
}

}  // namespace

std::optional<TrainOptions> parse_train_options(const std::vector<std::string>& arguments, TrainProgram program) {
    std::optional<Parsed> parsed = parse(arguments, program);
    if (!parsed) return std::nullopt;
    const TrainOptions typed = parsed->options;
    const comm::Place place = comm::expected_place(typed.rendezvous);
    notices_muted = place.rank != 0;
    std::string folder = parsed->resume_folder;
    if (!folder.empty() && !typed.out.empty() && !same_folder(typed.out, folder)) {
        fail("--resume and --out name different folders");
    }
    if (!folder.empty() && typed.given("--model") && !is_descriptor(typed.model)) {
        notice("-e %s is not read: %s goes on with its own weights", typed.model.c_str(), folder.c_str());
    }
    // What --text chose depended on timing, so it is read back, not chosen again.
    if (!typed.text.empty() && typed.resume && !checkpoint_steps(typed.out).empty()) folder = typed.out;

    TrainOptions o = folder.empty() ? typed : over_saved_settings(folder, arguments, typed, program);
    if (typed.given("--hellaswag-file") && !typed.given("--hellaswag")) o.hellaswag = true;
    // In llm.c, -o alone asks only for a log.
    o.saves_at_end = program == TrainProgram::kLlmxTrain && !typed.given("--checkpoint-every");

    for (const char* flag : {"--muon-lr", "--muon-momentum", "--muon-first-momentum", "--muon-ramp-steps"}) {
        const bool adamw = o.optimizer == Optimizer::AdamW && (o.text.empty() || o.given("--optimizer"));
        if (adamw && typed.given(flag)) fail("%s needs --optimizer muon", flag);
    }
    if (o.out.empty() && o.resume) fail("-y 1 needs -o, the folder to resume from");
    if (o.out.empty() && !o.text.empty()) fail("--text needs --out, a folder for the model");
    if (o.out.empty() && o.checkpoint_every > 0) notice("no checkpoints will be written: -n needs -o");
    if (o.out.empty() && o.saves_at_end) notice("the model will not be saved: --out names a folder for it");
    if (typed.zero_stage > 1) notice("-z %d runs as -z 1: weights and gradients are not sharded", o.zero_stage);
    if (!o.text.empty() && place.count > 1) {
        fail("--text plans a run for one device. For several ranks, use `llmx prepare` and then --data");
    }
    return o;
}

std::map<std::string, std::string> saved_settings(const TrainOptions& options) {
    TrainOptions copy = options;
    Recorder recorder;
    declare_settings(recorder, copy);
    for (const std::string flag : kPathFlags) {
        recorder.values[flag] = portable_path(recorder.values[flag], options.out, flag != "--hellaswag-file");
    }
    if (!options.hellaswag) recorder.values.erase("--hellaswag-file");
    return recorder.values;
}

void settle_batch(TrainOptions& o, const ModelConfig& config) {
    if (!o.given("--seq-len")) o.T = std::min(o.T, config.max_seq_len);
    if (o.T > config.max_seq_len) fail("-t %d is longer than the model's context of %d", o.T, config.max_seq_len);
    const bool automatic = o.B == kAutoBatch;
    if (automatic && o.step_tokens == -1) fail("-b auto needs -d, the tokens in a step");
    if (int64_t{o.B} * o.T >= INT32_MAX) fail("-b %d x -t %d is more tokens than a shard can hold", o.B, o.T);
    const int64_t unit = int64_t{automatic ? 1 : o.B} * o.T * o.ranks.count;
    if (o.step_tokens == -1) o.step_tokens = unit;
    if (o.step_tokens < unit || o.step_tokens % unit != 0 || o.step_tokens / unit > INT32_MAX) {
        fail("-d counts tokens and must be a multiple of %s%s, %" PRId64 "; it is %" PRId64,
             automatic ? "-t" : "-b x -t", o.ranks.count > 1 ? format(" x %d ranks", o.ranks.count).c_str() : "", unit,
             o.step_tokens);
    }
}

void settle_optimizer(TrainOptions& o, bool fine_tuning) {
    if (o.optimizer != Optimizer::Muon) return;
    // For a new model, a recipe that suits GPT-2 124M. Trained weights keep AdamW's own default, and Muon's in step.
    if (!o.given("--learning-rate") && !fine_tuning) o.schedule.peak = 0.003f;
    if (!o.given("--muon-lr") && fine_tuning) o.muon.peak = 0.001f;
    if (!o.given("--schedule")) o.schedule.decay = Decay::Trapezoid;
    if (!o.given("--final-lr-fraction")) o.schedule.final_fraction = 0;
    if (!o.given("--warmup-steps")) o.schedule.warmup_steps = std::min(o.steps / 20, 250);
}

uint32_t TrainOptions::dropout_seed(int step, int micro_batch) const {
    return hash_noise(hash_noise(static_cast<uint32_t>(seed), step), int64_t{micro_batch} * ranks.count + ranks.own);
}

UpdateRule TrainOptions::rule_at(int step) const {
    Schedule of_muon = schedule;
    of_muon.peak = muon.peak;
    UpdateRule rule = update;
    rule.step = step + 1;
    rule.learning_rate = schedule.rate(step, steps);
    rule.muon_rate = of_muon.rate(step, steps);
    rule.muon_momentum = muon.momentum_at(step);
    return rule;
}

void use_prepared_data(TrainOptions& options, const std::string& folder) {
    options.train_data = join_path(glob_literal(folder), "train_*.bin");
    options.val_data = join_path(glob_literal(folder), "val_*.bin");
}

}  // namespace llmc
