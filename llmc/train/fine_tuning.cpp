#include "llmc/train/fine_tuning.h"

#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/data/dialogue_encoder.h"
#include "llmc/io/utf8.h"
#include "llmc/model/adapter.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

// A new run moves the files of an earlier one aside, and deletes its own old checkpoints.
void require_outside(const RunPlan& o, const std::string& path, const char* flag) {
    std::error_code absent;
    if (o.out.empty() || is_directory(path) || !fs::equivalent(parent_directory(path), o.out, absent)) return;
    fail("%s goes on needing %s, which a run in that folder would move; choose another --out", flag, path.c_str());
}

std::string absolute_path(const std::string& path) { return fs::absolute(path).lexically_normal().string(); }

}  // namespace

void refuse_shape_flags(const TrainFlags& o) {
    if (o.shape.first_given.empty()) return;
    if (o.shape.preset || o.shape.fields.size() != 1 || !o.shape.has("max_seq_len")) {
        const bool is_context = o.shape.first_given == "--context";
        fail("%s shapes a new model, but -e %s has its own shape",
             is_context ? "a flag besides --context" : o.shape.first_given.c_str(), o.model.c_str());
    }
}

void adopt_config(RunPlan& o, const ModelSource& source) {
    o.config = source.weights.config;
    if (!o.shape.has("max_seq_len")) return;
    if (o.config.positions == Positions::Learned) {
        fail("--context: -e %s has its own shape, with a learned embedding for each of %d positions", o.model.c_str(),
             o.config.max_seq_len);
    }
    o.config.max_seq_len = o.shape.size_or("max_seq_len", 0);
    validate_config(o.config, "--context");
}

void resolve_method(RunPlan& o) {
    const bool lora = o.lora.rank > 0;
    if (!lora && !o.dpo) return;
    const char* const flag = lora ? "--lora" : "--dpo";
    if (o.dpo && o.fp8) fail("--dpo learns from differences that FP8's rounding would drown; leave out --fp8");
    if (o.approximations.vocabulary_share < 1) fail("%s needs the whole softmax; leave out --sampled-softmax", flag);
    if (o.dpo && o.approximations.short_window > 0) fail("--dpo needs the model as it is; leave out --short-window");
    o.unless_given(o.schedule.peak, fine_tuning_rate(o));
    if (!lora) return;
    if (o.optimizer == Optimizer::Muon) fail("--lora trains with AdamW; give --optimizer adamw");
    if (o.lora.alpha == 0) o.lora.alpha = 2 * static_cast<float>(o.lora.rank);
    o.lora.targets = parse_lora_targets("--lora-targets", o.lora_targets);
    o.lora_targets = lora_targets_text(o.lora.targets);
    check_lora_targets(o.config, o.lora.targets, "--lora-targets");
    o.unless_given(o.pack, true);
}

// The usual values: TRL's for DPO, and for LoRA that of the QLoRA paper.
float fine_tuning_rate(const TrainFlags& o) {
    if (o.dpo) return o.lora.rank > 0 ? 1e-5f : 1e-6f;
    return o.lora.rank > 0 ? 2e-4f : 1e-4f;
}

void record_frozen_models(RunPlan& o, const ModelSource& source) {
    if (o.lora.rank > 0) {
        require_outside(o, source.path, "--lora");
        o.lora.base = path_exists(o.model) ? absolute_path(source.path) : o.model;
        if (valid_utf8_length(o.lora.base) < o.lora.base.size())
            fail("--lora: an adapter cannot record the path %s, which is not UTF-8", o.lora.base.c_str());
        o.lora.base_fingerprint = weights_fingerprint(source.weights);
    } else if (o.dpo && o.dpo_reference.empty()) {
        o.dpo_reference = source.path;
    }
}

void open_frozen_models(RunPlan& o) {
    if (o.checkpoint && o.checkpoint->lora.rank > 0) {
        o.lora.base = o.checkpoint->lora.base;
        o.lora.base_fingerprint = o.checkpoint->lora.base_fingerprint;
        o.pretrained = open_base_model(o.out, o.config, o.lora).weights;
    }
    if (o.lora.rank > 0 && o.lora.base.empty() && !o.checkpoint && !o.out.empty())
        fail("--lora saves an adapter for a trained model; name one with --model");
    if (!o.dpo) return;
    if (o.checkpoint && o.dpo_reference.empty() && o.checkpoint->record.settings.count("--dpo-reference") > 0)
        o.dpo_reference = o.checkpoint->record.settings.at("--dpo-reference");
    if (o.dpo_reference.empty()) {
        if (o.lora.rank == 0 && !o.checkpoint) fail("--dpo tunes a trained model; name one with --model");
        return;  // LoRA's frozen weights are the reference
    }
    ModelSource reference = open_model(o.dpo_reference);
    require_outside(o, reference.path, "--dpo");
    if (!fit_context(reference.weights.config, o.config))
        fail("--dpo-reference: %s has another shape than the model", o.dpo_reference.c_str());
    o.dpo_reference = absolute_path(reference.path);
    o.reference = reference.weights;
}

void adopt_chat_format(RunPlan& o, const std::vector<PreparedRecord>& records) {
    const PreparedRecord* first = nullptr;
    for (const PreparedRecord& record : records) {
        if (record.chat_template.empty()) continue;
        if (!first) first = &record;
        if (record.chat_template == first->chat_template) continue;
        fail("the conversations in %s and those in %s were rendered by different chat templates; prepare them with one",
             first->folder.c_str(), record.folder.c_str());
    }
    if (!first || !o.tokenizer) return;
    o.tokenizer = with_chat_template(*o.tokenizer, first->chat_template);
    o.end_of_turn = first->end_of_turn;
}

void check_examples(const RunPlan& o, const Loader& loader) {
    for (const Shard& shard : loader.shards()) {
        const PackedRows::Counts counts = shard.packed ? shard.packed->counts() : PackedRows::Counts();
        if (!o.dpo && counts.preferences > 0)
            fail("%s holds preference pairs; --dpo trains on those", shard.path.c_str());
        if (o.dpo && (counts.preferences == 0 || counts.preferences < counts.examples)) {
            fail("--dpo needs rows with a \"chosen\" and a \"rejected\", and %s was made of others",
                 shard.path.c_str());
        }
    }
}

}  // namespace llmc
