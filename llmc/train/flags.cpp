#include "llmc/train/flags.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/io/command_line.h"
#include "llmc/model/config.h"
#include "llmc/store/checkpoint.h"

namespace llmc {
namespace {

constexpr double kHuge = 1e30;

// How a manifest names each use of a flag: "--train-data", "--train-data 2" and so on.
std::string numbered(const std::string& flag, size_t index) {
    return index == 0 ? flag : flag + " " + std::to_string(index + 1);
}

// Declares flags as CommandLine does, and notes each as a Setting with its present value.
class SettingTable {
  public:
    SettingTable(CommandLine& line, const TrainFlags& owner) : line_(line), owner_(owner) {}

    std::vector<Setting> rows;

    void section(const char* title) { line_.section(title); }
    Setting& text(const char* names, const char* placeholder, const char* help, std::string& target) {
        line_.text(names, placeholder, help, target);
        return add(names, &target, target);
    }
    // A flag that may be repeated, with a row for each of its values.
    void patterns(const char* names, const char* help, std::vector<std::string>& target) {
        line_.custom(names, "GLOB", help, target[0], [&line = line_, &target](const auto& flag, const auto& value) {
            if (!line.given(flag)) target.clear();
            target.push_back(value);
        });
        for (size_t i = 0; i < target.size(); i++) {
            Setting& row = add(names, &target, target[i]);
            row.flag = numbered(row.flag, i), row.kind = Setting::Kind::Pattern;
        }
    }
    Setting& boolean(const char* names, const char* help, bool& target) {
        line_.boolean(names, help, target);
        return add(names, &target, target ? "1" : "0");
    }
    Setting& toggle(const char* names, const char* help, bool& target) {
        line_.toggle(names, help, target);
        return add(names, &target, target ? "1" : "0");
    }
    template <class Int, class... Range>
    Setting& integer(const char* names, const char* help, Int& target, Range... range) {
        line_.integer(names, help, target, range...);
        return add(names, &target, std::to_string(target));
    }
    Setting& real(const char* names, const char* help, float& target, double least, double most) {
        line_.real(names, help, target, least, most);
        char digits[32];  // the shortest that read back to the same bits
        return add(names, &target, {digits, std::to_chars(digits, digits + sizeof digits, target).ptr});
    }
    template <class Value>
    Setting& choice(const char* names, const char* help, Value& target,
                    const std::vector<std::pair<std::string, Value>>& options) {
        line_.choice(names, help, target, options);
        const auto is_set = [&](const auto& option) { return option.second == target; };
        return add(names, &target, std::find_if(options.begin(), options.end(), is_set)->first);
    }
    Setting& integer_or_auto(const char* names, const char* help, int& target) {
        line_.custom(names, "N|auto", help, std::to_string(target), [&target](const auto& flag, const auto& value) {
            target = value == "auto" ? kAutoBatch : static_cast<int>(parse_integer(flag, value, 1, INT32_MAX));
        });
        return add(names, &target, std::to_string(target));
    }

  private:
    Setting& add(const std::string& names, const void* member, const std::string& value) {
        return rows.emplace_back(Setting{names.substr(names.rfind(' ') + 1), value, owner_.offset_of(member)});
    }

    CommandLine& line_;
    const TrainFlags& owner_;
};

void fix(Setting& setting, const char* when_absent = nullptr) {
    setting.fixed = true, setting.when_absent = when_absent;
}

// The flags that a checkpoint records. The last name is the long one.
std::vector<Setting> declare_settings(CommandLine& line, TrainFlags& o) {
    using Kind = Setting::Kind;
    SettingTable flags(line, o);
    flags.section("Data");
    flags.patterns("-i --train-data", "training shards; quote a pattern", o.train_data);
    flags.patterns("-j --val-data", "validation shards", o.val_data);
    fix(flags.text("--data-weights", "W,W...", "each --data's share of the rows, as in 3,1", o.data_weights), "size");
    fix(flags.boolean("-a --overfit", "train on the first step's worth of the validation shards, again and again",
                      o.overfit));
    fix(flags.choice<DataOrder>(
            "--data-order", "mixed draws from all shards at once, the others from one at a time", o.data_order,
            {{"mixed", DataOrder::Mixed}, {"global", DataOrder::Global}, {"llmc", DataOrder::Llmc}}),
        "llmc");
    flags.choice<InitScheme>("--init", "a new model's weights; modern starts the projections at zero", o.init,
                             {{"gpt2", InitScheme::Gpt2}, {"modern", InitScheme::Modern}});
    flags.integer("--seed", "of the initial weights, the data order and dropout", o.seed, 0, UINT32_MAX);

    flags.section("Fine-tuning");
    fix(flags.integer("--lora", "train a LoRA adapter of this rank, and freeze the weights; 0: train them", o.lora.rank,
                      0, LoraConfig::kMaxRank),
        "0");
    fix(flags.real("--lora-alpha", "the adapter is multiplied by alpha / rank; 0: twice the rank", o.lora.alpha, 0,
                   1e6),
        "0");
    fix(flags.text("--lora-targets", "LIST", "all, attention, mlp, or some of q,k,v,o,gate,up,down", o.lora_targets),
        "all");
    fix(flags.choice<WeightFormat>(
            "--weights", "how the blocks' frozen matrices are held; int4 is QLoRA", o.lora.frozen_format,
            {{"native", WeightFormat::Native}, {"int8", WeightFormat::Int8}, {"int4", WeightFormat::Int4}}),
        "native");
    fix(flags.boolean("--pack", "keep prompts and completions from seeing their neighbours; --lora implies it", o.pack),
        "0");
    fix(flags.toggle("--dpo", "learn from chosen and rejected replies, by direct preference optimisation", o.dpo), "0");
    flags.real("--dpo-beta", "how closely it holds the model to its reference", o.dpo_beta, 1e-9, 1e6);
    flags.text("--dpo-reference", "MODEL", "that reference, if it is not the model as it began", o.dpo_reference).kind =
        Kind::Path;

    flags.section("Optimisation");
    flags.integer_or_auto("-b --batch-size", "sequences in a micro-batch; auto: the most that fit and divide -d", o.B);
    fix(flags.integer("-t --seq-len", "tokens in a sequence; unless given, at most the model's context", o.T, 1));
    flags.integer("-d --step-tokens", "tokens in a step, a multiple of b x t x ranks; -1: just that", o.step_tokens,
                  -1);
    flags.integer("-x --steps", "steps in all; -1: one pass over the data", o.steps, -1, INT32_MAX - 1);
    fix(flags.choice<Optimizer>("--optimizer", "muon also defaults to -l 0.003 -k trapezoid -q 0 and a warm-up",
                                o.optimizer, {{"adamw", Optimizer::AdamW}, {"muon", Optimizer::Muon}}),
        "adamw");
    flags.real("-l --lr --learning-rate", "AdamW's peak learning rate", o.schedule.peak, 0, kHuge);
    flags.real("--embedding-lr", "AdamW's peak rate for the embeddings; -1: that of -l", o.update.embedding_rate, -1,
               kHuge);
    flags.real("--head-lr", "the same for an untied head", o.update.head_rate, -1, kHuge);
    flags.real("--scalar-lr", "the same for gains and biases", o.update.scalar_rate, -1, kHuge);
    flags.choice<Decay>("-k --schedule", "how the rate falls; constant has no warm-up either", o.schedule.decay,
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
    flags
        .choice<MuonIteration>("--muon-iteration", "polar is Polar Express, on Gram matrices", o.muon_iteration,
                               {{"jordan", MuonIteration::Jordan}, {"polar", MuonIteration::PolarExpress}})
        .when_absent = "jordan";
    flags.real("--grad-clip", "largest gradient norm; 0: no clipping", o.update.clip, 0, kHuge);
    flags.real("-sl --skip-loss-z", "skip an update above this z-score of the loss; 0: never", o.skip_loss_z, 0, kHuge);
    flags.real("-sg --skip-grad-z", "the same for the gradient norm", o.skip_grad_z, 0, kHuge);

    flags.section("Evaluation");
    flags.integer("-v --val-every", "steps between validations; 0: never", o.val_every, 0);
    flags.integer("-m --val-batches", "micro-batches on each rank in a validation; -1: all", o.val_batches, -1);
    flags
        .choice<ValOrder>("--val-order",
                          "which those are: the first, or rows from all over; auto spreads several shards", o.val_order,
                          {{"auto", ValOrder::Auto}, {"first", ValOrder::First}, {"spread", ValOrder::Spread}})
        .when_absent = "auto";
    flags.boolean("-h --hellaswag", "score HellaSwag every -v steps and at the end", o.hellaswag);
    flags
        .text("--hellaswag-file", "FILE", "its examples, unless they are beside the shards; implies -h 1",
              o.hellaswag_file)
        .kind = Kind::Path;
    flags.integer("-s --sample-every", "steps between samples; 0: never", o.sample_every, 0);
    flags.integer("-g --sample-length", "tokens in a sample, counting the opening end-of-text", o.sample_length, 1);
    flags.text("--prompt", "TEXT", "what samples start with", o.prompt);
    flags.real("--temperature", "of samples; 0: the likeliest token", o.sampling.temperature, 0, kHuge);
    flags.integer("--top-k", "draw among this many likeliest tokens; 0: all", o.sampling.top_k, 0);

    flags.section("Memory and speed");
    flags.integer("-r --recompute", "in the backward pass: 0 nothing, 1 GELU, 2 norms too, 3 whole blocks", o.recompute,
                  0, 3);
    flags.boolean("-w --master-weights", "keep fp32 weights beside 16-bit ones", o.master_weights);
    flags.integer("-z --zero-stage", "1 (ZeRO-1): each rank keeps only its share of the optimizer", o.zero_stage, 0, 3);
    flags.toggle("--bf16-gradients", "ranks send and sum gradients in bf16, which is half the bytes", o.bf16_gradients)
        .when_absent = "0";
    flags.toggle("--fp8", "multiply the large matrices in FP8, on a GPU that has it", o.fp8);
    flags
        .choice<Fp8Scope>("--fp8-scope", "wide leaves out the head and attention's projection; a new model gets all",
                          o.fp8_scope, {{"wide", Fp8Scope::Wide}, {"all", Fp8Scope::All}})
        .when_absent = "wide";
    flags.real("--sampled-softmax", "the share of the vocabulary in the first steps' loss; 1: all",
               o.approximations.vocabulary_share, 0, 1);
    flags.integer("--short-window", "what three layers in four see in the first steps; 0: all",
                  o.approximations.short_window, 0, 1 << 24);
    flags.boolean("-f --tf32", "allow TF32 GEMMs in an FP32 CUDA build", o.device.tf32);
    flags.real("--initial-loss-scale", "in an FP16 build, of each target's loss; an overflow halves it",
               o.loss_scaling.initial, LossScale::kLeast, 1e9);
    flags.integer("--loss-scale-window", "steps without an overflow, after which it doubles", o.loss_scaling.window, 1);

    flags.section("Checkpoints and output");
    flags.integer("-n --checkpoint-every", "steps between checkpoints; left out, llmx train saves at the end",
                  o.checkpoint_every, 0);
    flags.integer("-nk --keep-checkpoints", "how many to keep; 0: all", o.checkpoints_kept, 0);
    flags.integer("-nm --keep-every", "never delete one whose step is a multiple of this", o.major_checkpoint_every, 0);
    flags.boolean("--keep-best", "keep the weights with the lowest validation loss, as the run's model", o.keep_best);
    return flags.rows;
}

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

const char* usage_of(TrainProgram program) {
    return program == TrainProgram::LlmxTrain
               ? "usage: llmx train --text FILE --out DIR [FLAGS]\n"
                 "       llmx train --data DIR --model MODEL [FLAGS]\n"
                 "       llmx train --resume DIR\n\n"
                 "Trains or fine-tunes a model. --device cpu|cuda says where."
               : "usage: train_gpt2cu|train_gpt2 [FLAGS]\n\nTrains or fine-tunes a model, with llm.c's flags.";
}

// These come before the settings in the help, and are not recorded: the checkpoint holds what came of them.
void declare_sources(CommandLine& flags, TrainFlags& o, bool llmx, std::vector<std::string>& data_folders) {
    flags.section("What to train on");
    if (llmx) {
        flags.custom("--text", "PATH", "a text file or folder (repeatable); flags left out are then chosen to suit it",
                     "", [&](const auto&, const auto& value) { o.text.push_back(value); });
        flags.custom("--val-text", "PATH",
                     "a text file or folder to validate on (repeatable), so that none is held out", "",
                     [&](const auto&, const auto& value) { o.val_text.push_back(value); });
        flags.on_repeat(CommandLine::Repeat::kAdds, {"--text", "--val-text"});
        flags.custom("--time-budget", "TIME", "how long --text should take, as 90s, 10m or 2h", "3m",
                     [&](const auto& flag, const auto& value) { o.time_budget = parse_seconds(flag, value); });
        declare_reading_flags(flags, o.reading);
        declare_conversation_flags(flags, o.reading);
    }
    flags.custom("--data", "DIR", "a folder from `llmx prepare` (repeatable): sets -i and -j", "",
                 [&](const auto&, const auto& value) {
                     if (!is_directory(value))
                         fail("--data: %s is not a folder; `llmx prepare` makes one from text", value.c_str());
                     data_folders.push_back(value);
                 });
    flags.real("--epochs", "passes over the data, in place of -x", o.epochs, 1e-9, 1e6);
    flags.text("--tokenizer", "NAME", "a path or hub name, if neither the model nor the data brings one",
               o.tokenizer_path);
    flags.text("-e --model", "MODEL", "a file, folder or hub name; or a new one: d12, gpt3:c768, llama:d12", o.model);
    declare_shape_flags(flags, o.shape);
}

// And these come after: they say where and how this process runs.
void declare_process(CommandLine& flags, TrainFlags& o, std::string& resume_folder) {
    flags.text("-o --out", "DIR", "folder for logs and checkpoints", o.out);
    flags.boolean("-y --continue", "go on from the newest whole checkpoint in -o, if there is one", o.resume);
    flags.text("--resume", "DIR", "the same, with the flags that the run in DIR had", resume_folder);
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
}

// The newest readable manifest's settings.
std::map<std::string, std::string> read_saved_settings(const std::string& folder) {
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
    return settings;
}

// Removes all of a flag's values from `saved`, and returns them with their paths as seen from here.
std::vector<std::string> take_values(std::map<std::string, std::string>& saved, const Setting& setting,
                                     const std::string& folder) {
    std::vector<std::string> values;
    while (auto found = saved.extract(numbered(setting.flag, values.size()))) {
        std::string& value = values.emplace_back(found.mapped());
        if (setting.kind != Setting::Kind::Plain && value.rfind("./", 0) == 0) {
            value = join_path(setting.kind == Setting::Kind::Pattern ? glob_literal(folder) : folder, value.substr(2));
        }
    }
    return values;
}

// Gives each flag that was not typed the value that the run in `folder` had.
void inherit_settings(CommandLine& line, const std::vector<Setting>& table, TrainFlags& o, const std::string& folder) {
    std::map<std::string, std::string> saved = read_saved_settings(folder);
    for (const Setting& setting : table) {
        if (setting.when_absent) saved.emplace(setting.flag, setting.when_absent);
        const std::vector<std::string> values = take_values(saved, setting, folder);
        if (values.empty() || !o.sources.emplace(setting.member, TrainFlags::Source::Saved).second) continue;
        for (const std::string& value : values) line.parse({setting.flag + "=" + value});
    }
    if (!saved.empty()) {
        fail("%s was trained with %s, which this llmx does not know; use a newer one", folder.c_str(),
             saved.begin()->first.c_str());
    }
    o.out = folder;
    o.resume = true;
    if (o.text.empty()) return;
    notice("--text is not read again: %s goes on with its own tokens", folder.c_str());
    o.shape.fields.erase("vocab_size");  // it was only a limit
    o.text.clear();
    o.val_text.clear();
}

void note_typed_flags(const CommandLine& line, const std::vector<Setting>& table, TrainFlags& o) {
    const auto note = [&](const std::string& flag, ptrdiff_t member) {
        if (line.given(flag)) o.sources[member] = TrainFlags::Source::Typed;
    };
    for (const Setting& setting : table) note(setting.flag, setting.member);
    note("--data", o.offset_of(&o.train_data));
    note("--data", o.offset_of(&o.val_data));
    note("--epochs", o.offset_of(&o.epochs));
    note("--model", o.offset_of(&o.model));
    note("--gpu", o.offset_of(&o.device.ordinal));
}

std::string shards_in(const std::string& folder, const char* split) {
    return join_path(glob_literal(folder), format("%s_*.bin", split));
}

// Gives the shards of the --data folders to -i and -j, where those are not typed.
void gather_data(const CommandLine& line, const std::vector<std::string>& folders, TrainProgram program,
                 TrainFlags& o) {
    const auto gather = [&](const char* flag, const char* split, std::vector<std::string>& patterns) {
        if (program == TrainProgram::TrainGpt2 && patterns.size() > 1) {
            notice("only the last %s counts, as in llm.c; --data may be repeated", flag);
            patterns = {patterns.back()};
        }
        if (line.given(flag) || folders.empty()) return;
        patterns.clear();
        for (const std::string& folder : folders) patterns.push_back(shards_in(folder, split));
    };
    gather("-i", "train", o.train_data);
    gather("-j", "val", o.val_data);
    if (line.given("-i") && !folders.empty()) notice("-i takes the place of the training shards of --data");
    // In llm.c's order, a short run would see only one of several sources.
    if (o.train_data.size() > 1) o.unless_given(o.data_order, DataOrder::Mixed);
}

// What must hold among the flags, whatever the model and the data.
void check_combination(const TrainFlags& o) {
    const bool adamw =
        o.optimizer == Optimizer::AdamW && ((o.text.empty() && !o.preset().modern) || o.given(o.optimizer));
    const auto needs_muon = [&](const char* flag, const auto& member) {
        if (adamw && o.typed(member)) fail("%s needs --optimizer muon", flag);
    };
    needs_muon("--muon-lr", o.muon.peak);
    needs_muon("--muon-momentum", o.muon.momentum);
    needs_muon("--muon-first-momentum", o.muon.first_momentum);
    needs_muon("--muon-ramp-steps", o.muon.ramp_steps);
    needs_muon("--muon-iteration", o.muon_iteration);
    if (o.lora.rank == 0 && (o.typed(o.lora.alpha) || o.typed(o.lora_targets)))
        fail("--lora-alpha and --lora-targets need --lora RANK");
    if (o.lora.rank == 0 && o.lora.frozen_format != WeightFormat::Native)
        fail("--weights quantises frozen weights, and so needs --lora RANK");
    if (!o.dpo && (o.typed(o.dpo_beta) || o.typed(o.dpo_reference))) fail("--dpo-beta and --dpo-reference need --dpo");
    if (o.typed(o.epochs) && o.typed(o.steps)) fail("-x and --epochs both give the run's length; give one");
    if (o.out.empty() && o.resume) fail("-y 1 needs -o, the folder to resume from");
    if (o.out.empty() && !o.text.empty()) fail("--text needs --out, a folder for the model");
    if (o.out.empty() && !o.val_text.empty()) fail("--val-text needs --out, a folder for its tokens");
    if (o.out.empty() && o.checkpoint_every > 0) notice("no checkpoints will be written: -n needs -o");
    if (o.out.empty() && o.saves_at_end) notice("the model will not be saved: --out names a folder for it");
    if (o.typed(o.zero_stage) && o.zero_stage > 1) {
        notice("-z %d runs as -z 1: weights and gradients are not sharded", o.zero_stage);
    }
    if (o.text.empty() && !o.val_text.empty() && comm::expected_place(o.rendezvous).count > 1) {
        fail("for several ranks, give --val-text to `llmx prepare`, and its shards to -j");
    }
    if (!o.text.empty() && comm::expected_place(o.rendezvous).count > 1) {
        fail("--text plans a run for one device. For several ranks, use `llmx prepare` and then --data");
    }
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

const Preset& TrainFlags::preset() const {
    return shape.preset ? *shape.preset : preset_of_descriptor(is_descriptor(model) ? model : "");
}

std::optional<TrainFlags> parse_train_flags(const std::vector<std::string>& arguments, TrainProgram program) {
    const bool llmx = program == TrainProgram::LlmxTrain;
    TrainFlags o;
    if (llmx) o.data_order = DataOrder::Mixed;
    std::string folder;
    std::vector<std::string> data_folders;
    CommandLine line(usage_of(program));
    declare_sources(line, o, llmx, data_folders);
    const std::vector<Setting> table = declare_settings(line, o);
    declare_process(line, o, folder);
    line.on_repeat(CommandLine::Repeat::kAdds, {"--data", "-i", "-j"});
    if (llmx) {
        line.on_repeat(CommandLine::Repeat::kRefused,
                       {"--model", "--tokenizer", "--resume", "--data-weights", "--hellaswag-file"});
    } else {
        line.override_in_silence();
    }
    if (!line.parse(arguments)) return std::nullopt;
    note_typed_flags(line, table, o);
    notices_muted = comm::expected_place(o.rendezvous).rank != 0;
    gather_data(line, data_folders, program, o);

    if (const char* flag = llmx && o.text.empty() && o.val_text.empty() ? given_reading_flag(line) : nullptr) {
        fail("%s says how to read --text, which is not given", flag);
    }
    if (o.text.empty() && o.val_text.empty() && o.reading.wants_conversations()) {
        fail("--chat-template and --conversations say how to read --text; for --data, give them to `llmx prepare`");
    }
    if (llmx && o.text.empty() && line.given("--time-budget")) {
        fail("--time-budget plans a new --text run; -x sets any other's length, and --max-time stops it early");
    }
    if (!folder.empty() && !o.out.empty() && !same_folder(o.out, folder)) {
        fail("--resume and --out name different folders");
    }
    if (!folder.empty() && o.given(o.model) && !is_descriptor(o.model)) {
        notice("-e %s is not read: %s goes on with its own weights", o.model.c_str(), folder.c_str());
    }
    // What --text chose depended on timing, so it is read back, not chosen again.
    if (!o.text.empty() && o.resume && !checkpoint_steps(o.out).empty()) folder = o.out;
    for (const char* flag : {"--train-data", "--val-data", "--data"}) {
        if (folder.empty() && !o.text.empty() && line.given(flag))
            fail("--text and %s both name the data; give one", flag);
    }
    if (!o.val_text.empty() && line.given("-j")) fail("--val-text and -j both name the validation data; give one");
    if (!folder.empty()) inherit_settings(line, table, o, folder);

    if (o.typed(o.hellaswag_file) && !o.typed(o.hellaswag)) o.hellaswag = true;
    if (o.typed(o.epochs) && !o.typed(o.steps)) o.steps = -1;  // a resumed run's may be extended so
    o.saves_at_end = llmx && !o.typed(o.checkpoint_every);     // in llm.c, -o alone asks only for a log
    o.step_lines = !(llmx && ::isatty(STDOUT_FILENO) && ::isatty(STDERR_FILENO));
    check_combination(o);
    return o;
}

std::vector<Setting> settings_of(const TrainFlags& flags) {
    TrainFlags copy = flags;
    CommandLine unused("");
    std::vector<Setting> settings;
    for (Setting& setting : declare_settings(unused, copy)) {
        if (setting.member == flags.offset_of(&flags.hellaswag_file) && !flags.hellaswag) continue;
        if (setting.member == flags.offset_of(&flags.dpo_reference) && setting.value.empty()) continue;
        if (setting.kind != Setting::Kind::Plain) {
            setting.value = portable_path(setting.value, flags.out, setting.kind == Setting::Kind::Pattern);
        }
        settings.push_back(setting);
    }
    return settings;
}

std::map<std::string, std::string> saved_settings(const TrainFlags& flags) {
    std::map<std::string, std::string> values;
    for (const Setting& setting : settings_of(flags)) values[setting.flag] = setting.value;
    return values;
}

std::vector<double> source_weights(const TrainFlags& flags) {
    std::vector<double> weights;
    if (flags.data_weights == "size") return weights;
    std::istringstream list(flags.data_weights + ",");
    for (std::string item; std::getline(list, item, ',');) {
        weights.push_back(parse_real("--data-weights", item, 1e-12, 1e15));
    }
    if (weights.size() != flags.train_data.size()) {
        fail("--data-weights needs a number for each --data or -i, with commas between: %zu, not %zu",
             flags.train_data.size(), weights.size());
    }
    if (flags.data_order != DataOrder::Mixed || flags.overfit)
        fail("--data-weights needs --data-order mixed, and no -a");
    return weights;
}

void use_prepared_data(TrainFlags& flags, const std::string& folder) {
    flags.train_data = {shards_in(folder, "train")};
    flags.val_data = {shards_in(folder, "val")};
}

}  // namespace llmc
