// Everything that the training loop works on, set up from a plan.
#pragma once

#include <memory>
#include <optional>

#include "llmc/store/best_model.h"
#include "llmc/store/run_folder.h"
#include "llmc/train/outliers.h"
#include "llmc/train/plan.h"
#include "llmc/train/sampler.h"

namespace llmc {

struct Run {
    // Checks all that can be checked before it allocates, and changes no earlier run's files until it cannot fail.
    explicit Run(const TrainFlags& flags);

    std::optional<RunFolder> folder;  // rank 0's alone, like `sampler` and `best`
    RunData data;
    const RunPlan plan;
    InUse shards_in_use;

    std::unique_ptr<Model> model, reference;  // the second is plan.reference
    std::unique_ptr<Runner> runner;
    OutlierWindow losses, grad_norms;
    std::vector<Fp8Scales> fp8_scales;  // empty for a model that has been in FP8 from its start
    std::optional<Sampler> sampler;
    std::optional<BestModel> best;

    bool resumed() const { return plan.checkpoint.has_value(); }
    int first_step() const { return resumed() ? plan.checkpoint->step : 0; }
    RunRecord record() const;
};

// The loop, in train_gpt2.cu, on as many ranks as were started. Returns the exit code.
int train(const TrainFlags& flags);

}  // namespace llmc
