// The trainer's flags: llm.c's, each with a long name, and those that it lacks.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "llmc/comm.h"
#include "llmc/data/reading.h"
#include "llmc/gpt2.h"
#include "llmc/model/shape_flags.h"
#include "llmc/train/schedule.h"

namespace llmc {

inline constexpr int kAutoBatch = 0;
inline constexpr const char* kPathFlags[] = {"--train-data", "--val-data", "--hellaswag-file"};

enum class DataOrder { Llmc, Global };

struct TrainOptions {
    // Data
    std::string train_data = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin";
    std::string val_data = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin";
    std::string tokenizer;
    bool overfit = false;
    DataOrder data_order = DataOrder::Llmc;
    std::vector<std::string> text;  // `llmx train` alone
    ReadingOptions reading;         // of `text`
    double time_budget = 180;       // seconds, for `text`
    float target_share = 1;         // BatchPlan's; known once the data is open

    // Model
    std::string model = "gpt2_124M_bf16.bin";
    ShapeFlags shape;
    int64_t seed = 42;

    // Optimisation
    int B = 4, T = 1024;       // B is kAutoBatch until the device is known
    int64_t step_tokens = -1;  // of all ranks; -1: one micro-batch on each
    int steps = -1;            // -1: one epoch
    Optimizer optimizer = Optimizer::AdamW;
    Schedule schedule;
    MuonSchedule muon;
    UpdateRule update;  // rule_at fills in what changes from step to step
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
    bool fp8 = false;
    device::Options device;

    // Ranks
    comm::Options rendezvous;
    int zero_stage = 0;
    Ranks ranks;  // known once they have met

    std::set<std::string> given_flags;  // by long name
    bool given(const std::string& long_name) const { return given_flags.count(long_name) > 0; }
    // Those of them that only --resume gave. They may yield to the machine, as typed ones may not.
    std::set<std::string> inherited_flags;
    bool inherited(const std::string& long_name) const { return inherited_flags.count(long_name) > 0; }

    int micro_batches() const { return step_tokens < 0 ? 1 : static_cast<int>(step_tokens / ranks.count / B / T); }
    BatchPlan batch_plan() const {
        return {B, T, true, recompute, master_weights, micro_batches(), optimizer, ranks, dropout, target_share, fp8};
    }
    // Follows from the step alone, so that a resumed run draws the masks that an unbroken one does.
    uint32_t dropout_seed(int step, int micro_batch) const;
    UpdateRule rule_at(int step) const;
};

enum class TrainProgram { kTrainGpt2, kLlmxTrain };

// Nothing, with the help printed, for --help. `--resume DIR` puts the run's saved settings before the other arguments.
std::optional<TrainOptions> parse_train_options(const std::vector<std::string>& arguments, TrainProgram program);

// The flags that decide what a run computes and prints, as `--resume` would type them. Paths inside the output folder
// are relative to it, so that it can be moved; the others are absolute.
std::map<std::string, std::string> saved_settings(const TrainOptions& options);

// Gives -t and -d their values where those depend on the model, and refuses a batch that does not add up.
void settle_batch(TrainOptions& options, const ModelConfig& config);

// Gives Muon's runs their own defaults for the rates and the schedule. -x must be settled.
void settle_optimizer(TrainOptions& options, bool fine_tuning);

// Points the data flags at a folder that `llmx prepare` wrote.
void use_prepared_data(TrainOptions& options, const std::string& folder);

}  // namespace llmc
