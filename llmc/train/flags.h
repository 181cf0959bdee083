// The trainer's flags: llm.c's, each with a long name, and those that it lacks. They are parsed once and not changed
// afterwards; plan.h resolves what they leave open.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llmc/comm.h"
#include "llmc/data/reading.h"
#include "llmc/formats/state_file.h"
#include "llmc/gpt2.h"
#include "llmc/model/initial_weights.h"
#include "llmc/model/shape_flags.h"
#include "llmc/train/schedule.h"

namespace llmc {

inline constexpr int kAutoBatch = 0;

enum class ValOrder { Auto, First, Spread };

struct TrainFlags {
    // Data
    std::vector<std::string> train_data{"dev/data/tinyshakespeare/tiny_shakespeare_train.bin"};  // a glob a source
    std::vector<std::string> val_data{"dev/data/tinyshakespeare/tiny_shakespeare_val.bin"};
    std::string data_weights = "size";  // as typed; source_weights reads it
    std::string tokenizer_path;
    bool overfit = false;
    DataOrder data_order = DataOrder::Llmc;
    ValOrder val_order = ValOrder::Auto;
    std::vector<std::string> text;  // `llmx train` alone
    std::vector<std::string> val_text;
    ReadingOptions reading;    // of those two
    double time_budget = 180;  // seconds, for `text`

    // Model
    std::string model = "gpt2_124M_bf16.bin";
    ShapeFlags shape;
    InitScheme init = InitScheme::Gpt2;
    int64_t seed = 42;

    // Fine-tuning
    LoraConfig lora;  // its rank, alpha and frozen format; fine_tuning.h completes it
    std::string lora_targets = "all";
    bool pack = false, dpo = false;
    float dpo_beta = 0.1f;
    std::string dpo_reference;

    // Optimisation
    int B = 4, T = 1024;       // B may be kAutoBatch
    int64_t step_tokens = -1;  // of all ranks; -1: one micro-batch on each
    int steps = -1;            // -1: as many as `epochs` take
    float epochs = 1;
    Optimizer optimizer = Optimizer::AdamW;
    Schedule schedule;
    MuonSchedule muon;
    MuonIteration muon_iteration = MuonIteration::Jordan;
    UpdateRule update;  // its rates are the peaks; rule_at fills in what changes from step to step
    float dropout = 0;
    float skip_loss_z = 0, skip_grad_z = 0;

    // Evaluation
    int val_every = 20, val_batches = 20;
    bool hellaswag = false;
    std::string hellaswag_file = "dev/data/hellaswag/hellaswag_val.bin";
    int sample_every = 20, sample_length = 64;
    std::string prompt;
    SamplingRule sampling;

    // Output
    std::string out;
    int checkpoint_every = 0, checkpoints_kept = 0, major_checkpoint_every = 0;
    bool keep_best = false, resume = false;
    bool saves_at_end = false;  // even if checkpoint_every is 0
    double max_time = 0;        // seconds; 0: no limit
    int telemetry_every = -1;
    bool profile = false;
    bool step_lines = true;  // off where a progress bar takes their place

    // Device
    int recompute = 1;
    bool master_weights = true;
    LossScaleRule loss_scaling;
    bool fp8 = false;
    Fp8Scope fp8_scope = Fp8Scope::Wide;
    ApproximationSchedule approximations;
    device::Options device;

    // Ranks
    comm::Options rendezvous;
    int zero_stage = 0;
    bool bf16_gradients = false;

    // The architecture that --arch or a descriptor in -e names; GPT-2 if neither does.
    const Preset& preset() const;

    // Whether a member's flag was given, as in flags.given(flags.T). An inherited one came from --resume alone, and may
    // yield to the machine, as a typed one may not.
    template <class Member>
    bool given(const Member& member) const {
        return sources.count(offset_of(&member)) > 0;
    }
    template <class Member>
    bool inherited(const Member& member) const {
        return given(member) && sources.at(offset_of(&member)) == Source::Saved;
    }
    template <class Member>
    bool typed(const Member& member) const {
        return given(member) && !inherited(member);
    }
    template <class Member, class Value>
    void unless_given(Member& member, Value value) {
        if (!given(member)) member = static_cast<Member>(value);
    }

    enum class Source { Typed, Saved };
    std::map<ptrdiff_t, Source> sources;
    ptrdiff_t offset_of(const void* member) const {
        return static_cast<const char*>(member) - reinterpret_cast<const char*>(this);
    }
};

enum class TrainProgram { TrainGpt2, LlmxTrain };

// Nothing, with the help printed, for --help. `--resume DIR` takes each flag that was not typed from the run there.
std::optional<TrainFlags> parse_train_flags(const std::vector<std::string>& arguments, TrainProgram program);

// A flag that decides what a run computes or prints, so that its checkpoints record it.
struct Setting {
    std::string flag, value;  // the long name, and the value as it would be typed; a repeat is "--train-data 2"
    ptrdiff_t member = 0;
    bool fixed = false;                 // a resumed run may not change it
    const char* when_absent = nullptr;  // its value in a manifest from before the flag existed
    enum class Kind { Plain, Path, Pattern } kind = Kind::Plain;
};
// Paths inside the output folder are relative to it, so that it can be moved; the others are absolute.
std::vector<Setting> settings_of(const TrainFlags& flags);
std::map<std::string, std::string> saved_settings(const TrainFlags& flags);  // the same, by flag

// The numbers of --data-weights, one for each of train_data. None if the sources count by their sizes.
std::vector<double> source_weights(const TrainFlags& flags);

// Points the data flags at a folder that `llmx prepare` wrote.
void use_prepared_data(TrainFlags& flags, const std::string& folder);

}  // namespace llmc
