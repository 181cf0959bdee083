#include "llmc/train/run.h"

#include <algorithm>
#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/io/command_line.h"
#include "llmc/io/notice.h"
#include "llmc/model/config.h"
#include "llmc/model/gradient_exchange.h"
#include "llmc/model/initial_weights.h"
#include "llmc/ops/fp8.h"
#include "llmc/store/model_source.h"
#include "llmc/train/memory_check.h"
#include "llmc/train/pairing.h"
#include "llmc/train/ranks.h"
#include "llmc/train/resume.h"

namespace llmc {
namespace {

// Where the weights come from: a checkpoint, a named model, or neither for a new one.
struct Origin {
    ModelConfig config;
    std::optional<Manifest> checkpoint;
    std::optional<Weights> weights;
};

Origin open_named_model(Run& run) {
    TrainOptions& o = run.options;
    if (!o.shape.first_given.empty()) {
        fail("%s shapes a new model, but -e %s has its own shape", o.shape.first_given.c_str(), o.model.c_str());
    }
    if (!o.given("--model") && !path_exists(o.model)) {
        if (!path_exists("gpt2_124M.bin")) {
            fail("-e: the default, %s, is not here. Try -e d12 for a new model, or -e openai-community/gpt2",
                 o.model.c_str());
        }
        o.model = "gpt2_124M.bin";
    }
    const ModelSource source = open_model(o.model);
    // Beside a lone file, a tokenizer is only a guess, which must not overrule the flag or the model's own size.
    const bool guessed = !is_directory(source.path) && !is_directory(o.model);
    std::string own = guessed && !o.tokenizer.empty() ? "" : source.tokenizer_path;
    if (guessed && !own.empty() && !tokenizer_fits(Tokenizer::load(own), source.weights.config, true)) own = "";
    run.tokenizer = agreed_tokenizer(o, own);
    return {source.weights.config, std::nullopt, source.weights};
}

Origin find_origin(Run& run) {
    TrainOptions& o = run.options;
    if (!o.given("--model") && !o.shape.first_given.empty()) o.model = "d12";
    if (std::optional<Manifest> checkpoint = o.resume ? newest_whole_checkpoint(o.out) : std::nullopt) {
        const std::string own = join_path(o.out, "tokenizer.json");
        run.tokenizer = agreed_tokenizer(o, path_exists(own) ? own : "");
        return {checkpoint->config, checkpoint, std::nullopt};
    }
    if (!is_descriptor(o.model)) return open_named_model(run);
    ModelConfig base = config_from_descriptor(o.model);
    run.tokenizer = agreed_tokenizer(o, "");
    if (run.tokenizer) base.vocab_size = run.tokenizer->vocab_size();
    return {apply_shape_flags(base, o.shape), std::nullopt, std::nullopt};
}

Loader open_data(const char* flag, const std::string& pattern, const TrainOptions& o, int vocab_size, bool shuffle) {
    if (matching_files(pattern).empty()) {
        fail("%s: no file matches %s; `llmx prepare` makes token shards from text", flag, pattern.c_str());
    }
    if (is_directory(pattern)) fail("%s: %s is a folder; give it to --data", flag, pattern.c_str());
    return Loader({pattern, o.B, o.T, vocab_size, shuffle, static_cast<uint32_t>(o.seed), o.ranks.own, o.ranks.count,
                   shuffle && o.data_order == DataOrder::Global});
}

// A resumed run keeps the micro-batch that it had, since free memory varies.
void settle_auto_batch(TrainOptions& o, const Origin& origin) {
    if (o.B != kAutoBatch) return;
    int64_t most_tokens = INT64_MAX;
    if (origin.checkpoint && origin.checkpoint->record.settings.count("--batch-size") > 0) {
        most_tokens = parse_integer("-b", origin.checkpoint->record.settings.at("--batch-size"), 1, INT32_MAX) * o.T;
    }
    const auto fit_in_largest_shard = [&](const std::string& pattern) {
        int64_t tokens = 0;
        for (const std::string& path : matching_files(pattern)) tokens = std::max(tokens, ShardReader(path).size());
        most_tokens = std::min(most_tokens, (tokens - 1) / o.ranks.count);
    };
    fit_in_largest_shard(o.overfit ? o.val_data : o.train_data);
    if (o.val_every > 0 && o.val_batches != 0) fit_in_largest_shard(o.val_data);
    device::open(o.device);
    choose_micro_batch(origin.config, o, most_tokens, device::free_bytes());
    for (const int64_t B : comm::gather(o.B)) o.B = std::min(o.B, static_cast<int>(B));
    settle_batch(o, origin.config);
}

void open_loaders(Run& run, const Origin& origin) {
    TrainOptions& o = run.options;
    const int V = origin.config.vocab_size;
    run.train_data = o.overfit ? open_data("-j", o.val_data, o, V, false) : open_data("-i", o.train_data, o, V, true);
    check_shard_fits(*run.train_data, origin.config, origin.weights && o.tokenizer.empty());
    o.target_share = run.train_data->target_share();
    if (o.steps == -1) {
        const int64_t tokens = run.train_data->total_tokens();
        if (tokens < o.step_tokens) fail("the data's %" PRId64 " tokens are less than one step; lower -d", tokens);
        o.steps = static_cast<int>(std::min<int64_t>(tokens / o.step_tokens, INT32_MAX - 1));
    }
    if (o.val_every == 0 || o.val_batches == 0) return;
    if (matching_files(o.val_data).empty())
        fail("-j: no file matches %s; -v 0 trains without validation", o.val_data.c_str());
    run.val_data = open_data("-j", o.val_data, o, V, false);
    const auto all =
        static_cast<int>(std::min<int64_t>(run.val_data->total_tokens() / o.ranks.count / o.B / o.T, INT32_MAX));
    if (o.val_batches == -1 || (run.val_data->target_share() < 1 && o.val_batches > all)) o.val_batches = all;
}

// Where `llmx prepare` writes it, with the shards' own tokenizer, and failing that where llm.c keeps it.
void find_hellaswag(TrainOptions& o, const std::string& shard) {
    const std::string beside = std::filesystem::path(shard).replace_filename("hellaswag_val.bin").string();
    if (path_exists(beside)) o.hellaswag_file = beside;
    if (path_exists(o.hellaswag_file)) return;
    notice("skipping HellaSwag: neither %s nor %s is there; `llmx prepare --hellaswag` writes it", beside.c_str(),
           o.hellaswag_file.c_str());
    o.hellaswag = false;
}

std::vector<EvalExample> open_hellaswag(TrainOptions& o, const ModelConfig& config, const std::string& shard) {
    if (o.hellaswag && !o.given("--hellaswag-file")) find_hellaswag(o, shard);
    if (!o.hellaswag) return {};
    std::vector<EvalExample> examples = read_eval_file(o.hellaswag_file, config.vocab_size);
    if (longest_row(examples) > o.T) {
        notice("HellaSwag needs -t %d; at %d, long examples lose their first tokens", longest_row(examples), o.T);
    }
    return examples;
}

void build_model(Run& run, const Origin& origin) {
    const TrainOptions& o = run.options;
    device::open(o.device);
    check_memory(origin.config, o, device::free_bytes());
    run.model = std::make_unique<Model>(origin.config);
    if (origin.weights) load_weights(*run.model, *origin.weights);
    if (!origin.weights && !origin.checkpoint) initialize_weights(*run.model, static_cast<uint32_t>(o.seed));
    run.runner = std::make_unique<Runner>(*run.model, o.batch_plan());
    if (o.sample_every > 0 && comm::leads()) run.sampler.emplace(*run.model, o, run.tokenizer);
}

// The folder is to hold this run's checkpoints and tokenizer, and no others.
void claim_folder(const Run& run) {
    const auto in_folder = [&](const char* name) { return join_path(run.folder->path(), name); };
    const std::string held = in_folder("tokenizer.json");
    const bool already_held = run.tokenizer && path_exists(held) && Tokenizer::load(held) == *run.tokenizer;
    const bool earlier_runs = path_exists(in_folder("main.log")) && !path_exists(in_folder("prepared.json"));
    if (run.tokenizer && path_exists(held) && !already_held && !earlier_runs) {
        fail("%s is not this run's tokenizer and would be overwritten; choose another -o", held.c_str());
    }
    run.folder->remove_partial_files();
    if (!run.resumed) run.folder->set_earlier_run_aside();
    if (already_held) return;
    if (run.tokenizer) return run.tokenizer->save(run.folder->path());
    if (!earlier_runs) return;
    for (const char* name : {"tokenizer.json", "tokenizer_config.json"}) std::filesystem::remove(in_folder(name));
}

// What a validation loss is the loss on.
std::string validation_measure(const Run& run) {
    const TrainOptions& o = run.options;
    return format("%d batches of %d x %d from %" PRId64 " tokens", o.val_batches, o.B * o.ranks.count, o.T,
                  run.val_data->total_tokens());
}

}  // namespace

void settle_fp8(TrainOptions& o) {
    if (!o.fp8) return;
    device::open(o.device);
    const std::string obstacle = why_no_fp8();
    if (obstacle.empty()) return;
    if (!o.inherited("--fp8")) fail("--fp8: %s", obstacle.c_str());
    notice("going on without --fp8: %s", obstacle.c_str());
    o.fp8 = false;
}

Run::Run(TrainOptions requested) : options(std::move(requested)) {
    settle_fp8(options);
    if (!options.out.empty() && comm::leads()) folder.emplace(options.out);
    if (!options.out.empty()) require_shared_folder(options.out);
    const Origin origin = find_origin(*this);
    if (!tokenizer) tokenizer = llmc_tokenizer(origin.config);
    if (tokenizer && !tokenizer_fits(*tokenizer, origin.config, origin.weights.has_value())) {
        fail("the tokenizer %s has %d tokens, and the model's vocabulary %d: they do not belong together",
             tokenizer->source().c_str(), tokenizer->vocab_size(), origin.config.vocab_size);
    }
    if (origin.checkpoint) follow_saved_run(options, *origin.checkpoint);
    settle_batch(options, origin.config);
    settle_auto_batch(options, origin);
    open_loaders(*this, origin);
    settle_optimizer(options, !is_descriptor(options.model));
    if (options.keep_best && (options.out.empty() || !val_data)) {
        notice("no best model will be kept: --keep-best needs -o and validation");
        options.keep_best = false;
    }
    hellaswag = open_hellaswag(options, origin.config, train_data->shards().front().path);
    require_same_run(*this, origin.config);
    if (origin.checkpoint) compare_with_saved(*this, *origin.checkpoint);

    build_model(*this, origin);
    if (origin.checkpoint) resume(*this, *origin.checkpoint);
    require_equal_replicas(*model, "their nodes must hold the same model file, and the same build");
    if (!resumed && !origin.weights && origin.config.positions == Positions::Learned &&
        options.T < origin.config.max_seq_len) {
        notice("-t %d leaves the rest of the model's %d positions untrained; --context shortens it", options.T,
               origin.config.max_seq_len);
    }
    if (sampler && !tokenizer) notice("samples will be token ids: no tokenizer was found, and --tokenizer names one");
    if (folder) claim_folder(*this);
    if (options.keep_best && folder) best.emplace(options.out, validation_measure(*this));
}

RunRecord Run::record() const {
    RunRecord record{saved_settings(options), {}, losses.recent, grad_norms.recent};
    for (const Loader::Shard& shard : train_data->shards()) {
        record.shard_tokens.push_back(shard.tokens);
        record.shard_samples.push_back(shard.sample);
    }
    return record;
}

}  // namespace llmc
