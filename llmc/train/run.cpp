#include "llmc/train/run.h"

#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/io/notice.h"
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

// The folder is to hold this run's checkpoints and tokenizer, and no others.
void claim_folder(const Run& run) {
    const auto in_folder = [&](const char* name) { return join_path(run.folder->path(), name); };
    const std::string held = in_folder("tokenizer.json");
    const bool already_held = run.plan.tokenizer && path_exists(held) && Tokenizer::load(held) == *run.plan.tokenizer;
    const bool earlier_runs = path_exists(in_folder("main.log")) && !path_exists(in_folder("prepared.json"));
    if (run.plan.tokenizer && path_exists(held) && !already_held && !earlier_runs) {
        fail("%s is not this run's tokenizer and would be overwritten; choose another -o", held.c_str());
    }
    run.folder->remove_partial_files();
    if (!run.resumed()) run.folder->set_earlier_run_aside();
    if (already_held) return;
    if (run.plan.tokenizer) return run.plan.tokenizer->save(run.folder->path());
    if (!earlier_runs) return;
    for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) std::filesystem::remove(in_folder(name));
}

// What a validation loss is the loss on.
std::string validation_measure(const Run& run) {
    const RunPlan& o = run.plan;
    return format("%d batches of %d x %d from %" PRId64 " tokens%s", o.val_batches, o.B * o.ranks.count, o.T,
                  run.data.val->total_tokens(), run.data.val->spreads() ? ", spread" : "");
}

}  // namespace

Run::Run(const TrainFlags& flags) : plan(resolve_in_folder(flags, folder, data)) {
    require_same_run(*this);
    if (resumed()) compare_with_saved(*this);
    check_memory(plan, device::free_bytes());

    const bool is_new = !plan.pretrained && !resumed();
    model = std::make_unique<Model>(plan.config);
    if (plan.pretrained) load_weights(*model, *plan.pretrained);
    if (is_new) initialize_weights(*model, static_cast<uint32_t>(plan.seed));
    runner = std::make_unique<Runner>(*model, plan.batch_plan());
    if (plan.sample_every > 0 && comm::leads()) sampler.emplace(*model, plan, plan.tokenizer);
    if (resumed()) resume(*this);
    require_equal_replicas(*model, "their nodes must hold the same model file, and the same build");

    if (is_new && plan.config.positions == Positions::Learned && plan.T < plan.config.max_seq_len) {
        notice("-t %d leaves the rest of the model's %d positions untrained; --context shortens it", plan.T,
               plan.config.max_seq_len);
    }
    if (sampler && !plan.tokenizer)
        notice("samples will be token ids: no tokenizer was found, and --tokenizer names one");
    if (folder) claim_folder(*this);
    if (plan.keep_best && folder) best.emplace(plan.out, validation_measure(*this));
}

RunRecord Run::record() const {
    RunRecord record{saved_settings(plan), {}, losses.recent, grad_norms.recent};
    for (const Loader::Shard& shard : data.train->shards()) {
        record.shard_tokens.push_back(shard.tokens);
        record.shard_samples.push_back(shard.sample);
    }
    return record;
}

}  // namespace llmc
