// What a run will do: its flags, resolved once against the model, the data, the device and any checkpoint.
#pragma once

#include <optional>
#include <vector>

#include "llmc/data/loader.h"
#include "llmc/formats/eval_file.h"
#include "llmc/formats/generation_config.h"
#include "llmc/model/weights.h"
#include "llmc/store/manifest.h"
#include "llmc/text/tokenizer.h"
#include "llmc/train/flags.h"

namespace llmc {

// No value here is left to choose: none is `auto` or -1.
struct RunPlan : TrainFlags {
    ModelConfig config{};
    // Where the weights come from. With neither, the model is new.
    std::optional<Manifest> checkpoint{};
    std::optional<Weights> pretrained{};  // with LoRA, a resumed run has both
    std::optional<Weights> reference{};   // DPO's, unless that is LoRA's frozen weights
    std::optional<Tokenizer> tokenizer{};
    std::string tokenizer_fingerprint{};  // it outlives a tokenizer that is not at hand
    GenerationConfig generation{};        // of `pretrained`
    Ranks ranks{};
    float target_share = 1;   // BatchPlan's
    int document_start = -1;  // the id that opens every document in the data; -1 if nothing tells
    int end_of_turn = -1;     // the id that ends the replies in its conversations
    bool packed = false;      // BatchPlan's

    int micro_batches() const { return static_cast<int>(step_tokens / ranks.count / B / T); }  // gradient accumulation
    BatchPlan batch_plan() const;
    // Follows from the step alone, so that a resumed run draws the masks that an unbroken one does.
    uint32_t dropout_seed(int step, int micro_batch) const;
    UpdateRule rule_at(int step) const;
    Approximation approximation_at(int step) const { return approximations.at(step, steps); }
};

struct RunData {
    std::optional<Loader> train, val;    // `val` is absent when the flags turn it off
    std::vector<EvalExample> hellaswag;  // and this empty
};

// Opens the data, and checks all that can be checked without allocating. The device must be open; all ranks call it.
RunPlan resolve(const TrainFlags& flags, RunData& data);

// ---- Three of its steps, which `llmx train --text` also takes on a draft

// The config that the flags give a new model with this vocabulary.
ModelConfig new_model_config(const TrainFlags& flags, int vocab_size);
// Where the device has no FP8: refuses a typed --fp8, and drops one that a resumed run brought from another device.
void resolve_fp8(RunPlan& plan);
// Gives -t and -d their values where those depend on the model, and refuses a batch that does not add up.
void resolve_batch(RunPlan& plan);

}  // namespace llmc
