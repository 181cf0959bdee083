#include "llmc/train/run.h"

#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/model/adapter.h"
#include "llmc/model/fp8_scales.h"
#include "llmc/model/gradient_exchange.h"
#include "llmc/model/initial_weights.h"
#include "llmc/train/memory_check.h"
#include "llmc/train/ranks.h"
#include "llmc/train/resume.h"

namespace llmc {
namespace {

// Rank 0 holds the folder before anyone reads a checkpoint from it.
RunPlan resolve_in_folder(const TrainFlags& flags, std::optional<RunFolder>& folder, RunData& data) {
    if (!flags.out.empty() && comm::leads()) folder.emplace(flags.out);
    if (!flags.out.empty()) require_shared_folder(flags.out);
    return resolve(flags, data);
}

// What the trained model is to generate with.
GenerationConfig generation_of(const RunPlan& o) {
    GenerationConfig generation = o.generation;
    // A small model rambles at a temperature of 1, so a new one keeps the settings that --text chose for its samples.
    // GPT-2 stays with the defaults of `generate`, which scripts rely on.
    const bool is_gpt2 = o.shape.preset == nullptr || o.shape.preset == &preset_named("gpt2");
    if (!o.text.empty() && !is_gpt2) {
        generation.set_sampling(o.sampling);
        generation.is_default = true;
    }
    // Prompts and completions teach it to end an answer with end-of-text, so every program must stop there.
    if (o.end_of_turn >= 0) generation.add_stop_token(o.end_of_turn);  // and conversations with their own token
    const bool learns_to_end = o.target_share < 1 && o.tokenizer && o.tokenizer->end_of_text() >= 0;
    if (learns_to_end && !generation.empty()) generation.add_stop_token(o.tokenizer->end_of_text());
    return generation;
}

// Whether the folder's tokenizer need not be written. A trained model's must have its templates and roles too.
bool holds_tokenizer(const std::string& folder, const RunPlan& o, bool is_ours) {
    const std::string path = join_path(folder, "tokenizer.json");
    if (!o.tokenizer || !path_exists(path)) return false;
    const Tokenizer held = Tokenizer::load(path);
    if (o.checkpoint) return held == *o.tokenizer;
    if (held.encoding_fingerprint() != o.tokenizer_fingerprint) return false;
    return (!o.pretrained && !is_ours && o.end_of_turn < 0) || held.config_text() == o.tokenizer->config_text();
}

// The folder is to hold this run's checkpoints, tokenizer and generation settings, and no others. A resumed run leaves
// them as they are, since the user may have edited them.
void claim_folder(const Run& run) {
    const RunPlan& o = run.plan;
    const auto in_folder = [&](const char* name) { return join_path(run.folder->path(), name); };
    const std::string held = in_folder("tokenizer.json"), settings = in_folder(kGenerationConfigFile);
    const bool has_data = path_exists(in_folder("prepared.json"));
    const bool earlier_runs = path_exists(in_folder("main.log")) && !has_data;
    const bool already_held = holds_tokenizer(run.folder->path(), o, earlier_runs);
    if (o.tokenizer && path_exists(held) && !already_held && !earlier_runs &&
        !(has_data && Tokenizer::load(held).encoding_fingerprint() == o.tokenizer_fingerprint)) {
        fail("%s is not this run's tokenizer and would be overwritten; choose another -o", held.c_str());
    }
    const std::string generation = run.resumed() ? "" : generation_of(o).stored_text();
    const bool earlier_settings = !run.resumed() && GenerationConfig::is_stored_at(settings);
    if (!generation.empty() && path_exists(settings) && !earlier_settings) {
        fail("%s was not written by a run and would be overwritten; choose another -o", settings.c_str());
    }
    const bool tokenizer_changes = !already_held && (o.tokenizer || earlier_runs);
    if (tokenizer_changes) run.folder->check_new_tokenizer(o.tokenizer ? &*o.tokenizer : nullptr);
    run.folder->remove_partial_files();
    if (!run.resumed()) run.folder->set_earlier_run_aside(tokenizer_changes);
    if (earlier_settings) std::filesystem::remove(settings);
    if (!generation.empty()) write_file(settings, generation);
    if (already_held) return;
    if (o.tokenizer) return o.tokenizer->save(run.folder->path());
    if (!earlier_runs) return;
    for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) std::filesystem::remove(in_folder(name));
}

// What a validation loss is the loss on.
std::string validation_measure(const Run& run) {
    const RunPlan& o = run.plan;
    return format("%d batches of %d x %d from %" PRId64 " tokens%s", o.val_batches, o.B * o.ranks.count, o.T,
                  run.data.val->total_tokens(), run.data.val->spreads() ? ", spread" : "");
}

// Trained weights are measured once, when they first meet FP8, and the run's checkpoints then carry the scales. All
// ranks measure the same batch. A run that is in FP8 with no scales stays so.
std::vector<Fp8Scales> fp8_scales_for(const Run& run) {
    const RunPlan& o = run.plan;
    if (o.checkpoint) {
        const RunRecord& saved = o.checkpoint->record;
        const auto flag = saved.settings.find("--fp8");
        if (!saved.fp8_scales.empty() || (flag != saved.settings.end() && flag->second == "1")) return saved.fp8_scales;
    }
    if (!o.fp8 || (!o.pretrained && !o.checkpoint)) return {};
    LoaderOptions options{o.overfit ? o.val_data : o.train_data, o.B, o.T, o.config.vocab_size};
    options.pack = o.pack;
    options.spread_rows = o.B;
    Loader data(options);
    data.next();
    const std::vector<Fp8Scales> scales = measure_fp8_scales(*run.runner, o.config, data.inputs(), data.positions());
    if (const std::string left = left_out_of_fp8(scales, o.fp8_scope); !left.empty())
        notice("--fp8 leaves in bf16, since their inputs need more range than FP8 has: %s", left.c_str());
    return scales;
}

}  // namespace

Run::Run(const TrainFlags& flags) : plan(resolve_in_folder(flags, folder, data)) {
    for (const std::optional<Loader>* loader : {&data.train, &data.val}) {
        if (!*loader) continue;
        for (const Shard& shard : (*loader)->shards()) shards_in_use.add_file(shard.path);
    }
    require_same_run(*this);
    if (resumed()) compare_with_saved(*this);
    check_memory(plan, device::free_bytes());

    const bool is_new = !plan.pretrained && !resumed();
    model = std::make_unique<Model>(plan.config, plan.lora);
    if (plan.pretrained) load_weights(*model, *plan.pretrained);
    if (is_new) initialize_weights(*model, static_cast<uint32_t>(plan.seed), plan.init);
    if (plan.lora.rank > 0) initialize_adapter(*model, static_cast<uint32_t>(plan.seed));
    if (plan.reference) {
        reference = std::make_unique<Model>(plan.config);
        load_weights(*reference, *plan.reference);
    }
    runner = std::make_unique<Runner>(*model, plan.batch_plan(), reference.get());
    if (plan.sample_every > 0 && comm::leads()) {
        const auto make_sampler = [&] { sampler.emplace(*model, plan, plan.tokenizer); };
        plan.lora.quantised() ? runner->with_adapter_merged(make_sampler) : make_sampler();
    }
    if (resumed()) resume(*this);
    fp8_scales = fp8_scales_for(*this);
    if (!fp8_scales.empty()) runner->set_fp8_scales(fp8_scales);
    require_equal_replicas(*model, "their nodes must hold the same model file, and the same build");

    if (is_new && plan.config.positions == Positions::Learned && plan.T < plan.config.max_seq_len) {
        notice("-t %d leaves the rest of the model's %d positions untrained; --context shortens it", plan.T,
               plan.config.max_seq_len);
    }
    if (sampler && !plan.tokenizer)
        notice("samples will be token ids: no tokenizer was found, and --tokenizer names one");
    if (folder) claim_folder(*this);
    if (plan.keep_best && folder) best.emplace(plan.out, validation_measure(*this), plan.tokenizer_fingerprint);
}

RunRecord Run::record() const {
    RunRecord record{saved_settings(plan), {}, losses.recent, grad_norms.recent};
    record.tokenizer_fingerprint = plan.tokenizer_fingerprint;
    record.fp8_scales = fp8_scales;
    for (const Loader::Shard& shard : data.train->shards()) {
        record.shard_tokens.push_back(shard.tokens);
        record.shard_samples.push_back(shard.sample);
    }
    return record;
}

}  // namespace llmc
