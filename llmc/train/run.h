// Everything that the training loop works on, set up from the flags or from a checkpoint.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "llmc/data/loader.h"
#include "llmc/formats/eval_file.h"
#include "llmc/store/best_model.h"
#include "llmc/store/run_folder.h"
#include "llmc/train/options.h"
#include "llmc/train/outliers.h"
#include "llmc/train/sampler.h"

namespace llmc {

struct Run {
    // Checks all that can be checked before it allocates, and changes no earlier run's files until it cannot fail.
    explicit Run(TrainOptions requested);

    TrainOptions options;  // with every "-1: choose" settled
    int first_step = 0;
    bool resumed = false;

    std::unique_ptr<Model> model;
    std::unique_ptr<Runner> runner;
    std::optional<Tokenizer> tokenizer;
    std::optional<Loader> train_data;
    OutlierWindow losses, grad_norms;

    // These are absent or empty when the flags turn them off. The last three are rank 0's alone.
    std::optional<Loader> val_data;
    std::vector<EvalExample> hellaswag;
    std::optional<Sampler> sampler;
    std::optional<RunFolder> folder;
    std::optional<BestModel> best;

    RunRecord record() const;
};

// The loop, in train_gpt2.cu, on as many ranks as were started. Returns the exit code.
int train(const TrainOptions& options);

// Where the device has no FP8: refuses a typed --fp8, and drops one that a resumed run brought from another device.
void settle_fp8(TrainOptions& options);

}  // namespace llmc
