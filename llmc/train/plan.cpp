#include "llmc/train/plan.h"

#include <algorithm>
#include <cinttypes>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/base/notice.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/infer/multiple_choice.h"
#include "llmc/ops/fp8.h"
#include "llmc/store/hub_names.h"
#include "llmc/store/model_source.h"
#include "llmc/store/run_folder.h"
#include "llmc/train/fine_tuning.h"
#include "llmc/train/memory_check.h"
#include "llmc/train/modern_recipe.h"
#include "llmc/train/pairing.h"
#include "llmc/train/resume.h"

namespace llmc {
namespace {

void open_named_model(RunPlan& o) {
    refuse_shape_flags(o);
    if (!o.given(o.model) && !path_exists(o.model)) {
        if (!path_exists("gpt2_124M.bin")) {
            fail("-e: the default, %s, is not here. Try -e d12 for a new model, or -e openai-community/gpt2",
                 o.model.c_str());
        }
        o.model = "gpt2_124M.bin";
    }
    const ModelSource source = open_model(o.model);
    // Beside a lone file, a tokenizer is only a guess, which must not overrule the flag or the model's own size.
    const bool guessed = !is_directory(source.path) && !is_directory(o.model);
    std::string own = guessed && !o.tokenizer_path.empty() ? "" : source.tokenizer_path;
    if (guessed && !own.empty() && !tokenizer_fits(Tokenizer::load(own), source.weights.config, true)) own = "";
    o.tokenizer = agreed_tokenizer(o, own);
    if (o.tokenizer) o.tokenizer = paired_with(source, *o.tokenizer);
    o.tokenizer_fingerprint = source.tokenizer_fingerprint;
    o.generation = source.generation;
    o.pretrained = source.weights;
    adopt_config(o, source);
    o.pretrained->config = o.config;
    o.shape.first_given.clear();  // the model is not a new one
    record_frozen_models(o, source);
}

// The config and the tokenizer: of a checkpoint, of a named model, or of a new one.
void resolve_model(RunPlan& o) {
    if (!o.given(o.model) && !o.shape.first_given.empty()) o.model = "d12";
    o.tokenizer_path = locate_tokenizer(o.tokenizer_path);
    if (o.resume) o.checkpoint = newest_whole_checkpoint(o.out);
    if (o.checkpoint) {
        const std::string own = join_path(o.out, "tokenizer.json");
        o.tokenizer = agreed_tokenizer(o, path_exists(own) ? own : "");
        o.tokenizer_fingerprint = o.checkpoint->record.tokenizer_fingerprint;
        o.config = o.checkpoint->config;
    } else if (is_descriptor(o.model)) {
        o.tokenizer = agreed_tokenizer(o, "");
        if (o.tokenizer) o.tokenizer = o.tokenizer->with_same_ids_in_transformers();
        o.config = new_model_config(o, o.tokenizer ? o.tokenizer->vocab_size() : kGpt2VocabSize);
        o.unless_given(o.fp8_scope, Fp8Scope::All);  // trained weights may have outliers that a new model lacks
    } else {
        open_named_model(o);
    }
    if (!o.tokenizer) o.tokenizer = llmc_tokenizer(o.config);
    if (o.tokenizer && !tokenizer_fits(*o.tokenizer, o.config, o.pretrained.has_value()) &&
        !(o.checkpoint && tokenizer_fits(*o.tokenizer, o.config, true))) {
        fail("the tokenizer %s has %d tokens, and the model's vocabulary %d: they do not belong together",
             o.tokenizer->source().c_str(), o.tokenizer->vocab_size(), o.config.vocab_size);
    }
    if (!o.tokenizer) return;
    require_fingerprint(o.checkpoint ? o.out : o.model, o.tokenizer_fingerprint, *o.tokenizer);
    o.tokenizer_fingerprint = o.tokenizer->encoding_fingerprint();
}

LoaderOptions loader_options(const char* flag, const std::vector<std::string>& patterns, const RunPlan& o) {
    for (const std::string& pattern : patterns) {
        if (matching_files(pattern).empty()) {
            fail("%s: no file matches %s; `llmx prepare` makes token shards from text", flag, pattern.c_str());
        }
        if (is_directory(pattern)) fail("%s: %s is a folder; give it to --data", flag, pattern.c_str());
    }
    LoaderOptions options{patterns,    o.B,          o.T, o.config.vocab_size, false, static_cast<uint32_t>(o.seed),
                          o.ranks.own, o.ranks.count};
    options.pack = o.pack;
    return options;
}

int64_t training_tokens(const RunPlan& o) {
    int64_t tokens = 0;
    for (const std::string& pattern : o.overfit ? o.val_data : o.train_data) {
        for (const std::string& path : matching_files(pattern))
            tokens += is_directory(path) ? 0 : ShardReader(path).size();
    }
    return tokens;
}

// One shard of one text is read from its start, and so are llm.c's several in the orders that came before the mixed
// one.
bool spreads_validation(const RunPlan& o) {
    if (o.val_order != ValOrder::Auto) return o.val_order == ValOrder::Spread;
    if (o.overfit) return false;
    const std::vector<std::string> shards = matching_files(o.val_data[0]);
    if (o.val_data.size() > 1 || (o.data_order == DataOrder::Mixed && shards.size() > 1)) return true;
    const std::string folder = shards.empty() ? "" : prepared_folder_of(shards[0]);
    return !folder.empty() && read_prepared_record(folder).val_parts > 1;
}

// A resumed run keeps the micro-batch that it had, since free memory varies.
void resolve_auto_batch(RunPlan& o) {
    if (o.B != kAutoBatch) return;
    int64_t most_tokens = INT64_MAX;
    if (o.preset().modern) most_tokens = modern_micro_batch_tokens();
    if (o.checkpoint && o.checkpoint->record.settings.count("--batch-size") > 0) {
        most_tokens = parse_integer("-b", o.checkpoint->record.settings.at("--batch-size"), 1, INT32_MAX) * o.T;
    }
    const auto fit_in_largest_shard = [&](const std::vector<std::string>& patterns) {
        int64_t tokens = 0;
        for (const std::string& pattern : patterns) {
            for (const std::string& path : matching_files(pattern)) tokens = std::max(tokens, ShardReader(path).size());
        }
        most_tokens = std::min(most_tokens, (tokens - 1) / o.ranks.count);
    };
    if (o.overfit || o.data_order != DataOrder::Mixed) fit_in_largest_shard(o.overfit ? o.val_data : o.train_data);
    if (o.val_every > 0 && o.val_batches != 0 && !spreads_validation(o)) fit_in_largest_shard(o.val_data);
    o.B = choose_micro_batch(o, most_tokens, device::free_bytes());
    for (const int64_t B : comm::gather(o.B)) o.B = std::min(o.B, static_cast<int>(B));
    resolve_batch(o);
}

Loader open_training_data(const RunPlan& o) {
    LoaderOptions options = o.overfit ? loader_options("-j", o.val_data, o) : loader_options("-i", o.train_data, o);
    options.shuffle = !o.overfit;
    options.order = o.data_order;
    options.weights = source_weights(o);
    return Loader(options);
}

// Where each source of training has its own of validation, they get the same shares. One may have no validation.
Loader open_validation_data(const RunPlan& o, const Loader& train) {
    const std::vector<double> shares = train.source_shares();
    std::vector<std::string> patterns, missing;
    std::vector<double> weights;
    for (size_t source = 0; source < o.val_data.size(); source++) {
        const bool found = !matching_files(o.val_data[source]).empty();
        (found ? patterns : missing).push_back(o.val_data[source]);
        if (found && shares.size() == o.val_data.size()) weights.push_back(shares[source]);
    }
    if (patterns.empty())
        fail("-j: no file matches %s; -v 0 trains without validation", list_patterns(missing).c_str());
    if (!missing.empty()) notice("no file matches %s, so validation goes without", list_patterns(missing).c_str());
    LoaderOptions options = loader_options("-j", patterns, o);
    if (spreads_validation(o)) {
        options.weights = weights;
        options.spread_rows = o.val_batches == -1 ? INT64_MAX : int64_t{o.val_batches} * o.B * o.ranks.count;
    }
    return Loader(options);
}

// A spread ends in a padded batch. llm.c's order leaves out what does not fill one.
int batches_in_all(const Loader& val, const RunPlan& o) {
    int64_t rows = 0;
    for (const Shard& shard : val.shards()) rows += shard.rows;
    const int64_t batch_rows = int64_t{o.B} * o.ranks.count;
    const int64_t all = val.spreads() ? ceil_div(rows, batch_rows) : val.total_tokens() / batch_rows / o.T;
    return static_cast<int>(std::min<int64_t>(all, INT32_MAX));
}

void open_loaders(RunPlan& o, RunData& data) {
    o.document_start = check_data_origins(o, o.tokenizer, o.checkpoint.has_value());
    if (o.config.document_masks && !o.checkpoint && !o.pretrained && !o.shape.has("document_token")) {
        if (o.document_start < 0)
            fail("--document-masks: nothing tells which token opens a document; give --document-token");
        o.config.document_token = o.document_start;
    }
    data.train = open_training_data(o);
    check_shards_fit(*data.train, o.config, o.pretrained && o.tokenizer_path.empty());
    check_examples(o, *data.train);
    adopt_chat_format(o, prepared_records(o));
    o.target_share = data.train->target_share();
    o.packed = data.train->positions() != nullptr;
    if (o.steps == -1) {
        const auto tokens =
            static_cast<int64_t>(std::min(o.epochs * static_cast<double>(data.train->total_tokens()), 1e18));
        if (tokens < o.step_tokens) fail("the data's %" PRId64 " tokens are less than one step; lower -d", tokens);
        o.steps = static_cast<int>(std::min<int64_t>(tokens / o.step_tokens, INT32_MAX - 1));
    }
    if (o.preset().modern) choose_modern_schedule(o, data.train->total_tokens());
    if (o.val_every == 0 || o.val_batches == 0) return;
    data.val = open_validation_data(o, *data.train);
    check_examples(o, *data.val);
    o.packed |= data.val->positions() != nullptr;
    const int all = batches_in_all(*data.val, o);
    const bool padded = data.val->spreads() || data.val->target_share() < 1;
    if (o.val_batches == -1 || (padded && o.val_batches > all)) o.val_batches = all;
}

// Where `llmx prepare` writes it, with the shards' own tokenizer, and failing that where llm.c keeps it.
void find_hellaswag(RunPlan& o, const std::string& shard) {
    const std::string beside = std::filesystem::path(shard).replace_filename("hellaswag_val.bin").string();
    if (path_exists(beside)) o.hellaswag_file = beside;
    if (path_exists(o.hellaswag_file)) return;
    notice("skipping HellaSwag: neither %s nor %s is there; `llmx prepare --hellaswag` writes it", beside.c_str(),
           o.hellaswag_file.c_str());
    o.hellaswag = false;
}

std::vector<EvalExample> open_hellaswag(RunPlan& o, const std::string& shard) {
    if (o.hellaswag && !o.given(o.hellaswag_file)) find_hellaswag(o, shard);
    if (!o.hellaswag) return {};
    std::vector<EvalExample> examples = read_eval_file(o.hellaswag_file, o.config.vocab_size);
    if (longest_row(examples) > o.T) {
        notice("HellaSwag needs -t %d; at %d, long examples lose their first tokens", longest_row(examples), o.T);
    }
    return examples;
}

// Muon's runs have their own defaults for the rates and the schedule.
void resolve_optimizer(RunPlan& o) {
    const bool fine_tuning = !is_descriptor(o.model);
    if (o.optimizer != Optimizer::Muon || o.preset().modern) return;
    // For a new model, a recipe that suits GPT-2 124M. Trained weights keep AdamW's own default, and Muon's in step.
    if (!o.given(o.schedule.peak) && !fine_tuning) o.schedule.peak = 0.003f;
    if (!o.given(o.muon.peak) && fine_tuning) o.muon.peak = 0.001f;
    if (!o.given(o.schedule.decay)) o.schedule.decay = Decay::Trapezoid;
    if (!o.given(o.schedule.final_fraction)) o.schedule.final_fraction = 0;
    if (!o.given(o.schedule.warmup_steps)) o.schedule.warmup_steps = std::min(o.steps / 20, 250);
}

}  // namespace

RunPlan resolve(const TrainFlags& flags, RunData& data) {
    RunPlan plan{flags};
    plan.ranks = {comm::place().rank, comm::place().count, flags.zero_stage > 0, /*interleaved=*/true,
                  flags.bf16_gradients};
    // Each step reads only what those before it have resolved.
    resolve_fp8(plan);
    resolve_model(plan);
    if (plan.preset().modern) choose_modern_methods(plan);
    if (plan.preset().modern && plan.text.empty()) choose_modern_batch(plan, training_tokens(plan));
    if (plan.checkpoint) follow_saved_run(plan);
    resolve_method(plan);
    open_frozen_models(plan);
    resolve_batch(plan);
    resolve_auto_batch(plan);
    // --text has done this already, and several ranks might not agree on it.
    if (plan.lora.rank > 0 && plan.text.empty() && plan.ranks.count == 1) fit_micro_batch(plan, device::free_bytes());
    open_loaders(plan, data);  // and with them the number of steps
    resolve_optimizer(plan);
    if (plan.keep_best && (plan.out.empty() || !data.val)) {
        notice("no best model will be kept: --keep-best needs -o and validation");
        plan.keep_best = false;
    }
    data.hellaswag = open_hellaswag(plan, data.train->shards().front().path);
    return plan;
}

ModelConfig new_model_config(const TrainFlags& flags, int vocab_size) {
    ModelConfig base = config_from_descriptor(flags.given(flags.model) ? flags.model : "d12");
    base.vocab_size = vocab_size;
    ShapeFlags shape = flags.shape;
    shape.preset = &flags.preset();
    return apply_shape_flags(base, shape);
}

void resolve_fp8(RunPlan& o) {
    const std::string reason = o.fp8 ? why_no_fp8() : "";
    if (reason.empty()) return;
    if (!o.inherited(o.fp8)) fail("--fp8: %s", reason.c_str());
    notice("going on without --fp8: %s", reason.c_str());
    o.fp8 = false;
}

void resolve_batch(RunPlan& o) {
    if (!o.given(o.T)) o.T = std::min(o.T, o.config.max_seq_len);
    if (o.T > o.config.max_seq_len) fail("-t %d is longer than the model's context of %d", o.T, o.config.max_seq_len);
    const bool automatic = o.B == kAutoBatch;
    if (automatic && o.step_tokens == -1) fail("-b auto needs -d, the tokens in a step");
    if (int64_t{o.B} * o.T >= INT32_MAX) fail("-b %d x -t %d is more tokens than a shard can hold", o.B, o.T);
    const int64_t unit = int64_t{automatic ? 1 : o.B} * o.T * o.ranks.count;
    if (o.step_tokens == -1) o.step_tokens = unit;
    if (o.step_tokens < unit || o.step_tokens % unit != 0 || o.step_tokens / unit > INT32_MAX) {
        fail("-d counts tokens and must be a multiple of %s%s, %" PRId64 "; it is %" PRId64,
             automatic ? "-t" : "-b x -t", o.ranks.count > 1 ? format(" x %d ranks", o.ranks.count).c_str() : "", unit,
             o.step_tokens);
    }
}

BatchPlan RunPlan::batch_plan() const {
    BatchPlan batch;
    batch.B = B, batch.T = T, batch.micro_batches = micro_batches();
    batch.training = true;
    batch.recompute = recompute;
    batch.master_weights = master_weights;
    batch.loss_scaling = loss_scaling;
    batch.optimizer = optimizer;
    batch.ranks = ranks;
    batch.dropout = dropout;
    batch.target_share = target_share;
    batch.fp8 = fp8, batch.fp8_scope = fp8_scope;
    batch.muon_iteration = muon_iteration;
    batch.sampled_softmax = approximations.vocabulary_share < 1;
    batch.lora = lora, batch.packed = packed, batch.dpo_beta = dpo ? dpo_beta : 0;
    return batch;
}

uint32_t RunPlan::dropout_seed(int step, int micro_batch) const {
    return hash_noise(hash_noise(static_cast<uint32_t>(seed), step), int64_t{micro_batch} * ranks.count + ranks.own);
}

UpdateRule RunPlan::rule_at(int step) const {
    const auto from_peak = [&](float peak) {
        Schedule own = schedule;
        own.peak = peak;
        return own.rate(step, steps);
    };
    UpdateRule rule = update;
    rule.step = step + 1;
    rule.learning_rate = schedule.rate(step, steps);
    rule.muon_rate = from_peak(muon.peak);
    for (float* rate : {&rule.embedding_rate, &rule.head_rate, &rule.scalar_rate}) {
        if (*rate >= 0) *rate = from_peak(*rate);
    }
    rule.muon_momentum = muon.momentum_at(step);
    return rule;
}

}  // namespace llmc
