// What --lora, --dpo, --context and data of conversations add to the resolving of a plan.
#pragma once

#include "llmc/data/prepared_folder.h"
#include "llmc/store/model_source.h"
#include "llmc/train/plan.h"

namespace llmc {

// A trained model takes no shape flag but --context, whose length then replaces the one in its config.
void refuse_shape_flags(const TrainFlags& flags);
void adopt_config(RunPlan& plan, const ModelSource& source);

// Completes plan.lora and the flags that follow from it, and refuses those that LoRA or DPO cannot go with.
void resolve_method(RunPlan& plan);
// AdamW's peak for the method, where no flag gives it.
float fine_tuning_rate(const TrainFlags& flags);

// Notes where a resumed run will find the weights that are not trained: LoRA's base, and DPO's reference.
void record_frozen_models(RunPlan& plan, const ModelSource& source);
// Opens those that `pretrained` is not already.
void open_frozen_models(RunPlan& plan);

// Gives the run's tokenizer the template that rendered its conversations, and notes the token that ends their replies.
void adopt_chat_format(RunPlan& plan, const std::vector<PreparedRecord>& records);
// Refuses preference pairs without --dpo, and anything else with it.
void check_examples(const RunPlan& plan, const Loader& loader);

}  // namespace llmc
