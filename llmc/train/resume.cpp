#include "llmc/train/resume.h"

#include <cinttypes>

#include "llmc/io/notice.h"
#include "llmc/model/config.h"
#include "llmc/store/checkpoint.h"

namespace llmc {
namespace {

std::string saved_setting(const Manifest& checkpoint, const std::string& flag, const std::string& fallback) {
    const auto found = checkpoint.record.settings.find(flag);
    return found == checkpoint.record.settings.end() ? fallback : found->second;
}

[[noreturn]] void refuse(const TrainOptions& o, const std::string& change) {
    fail("cannot resume %s: %s. To start anew from its weights, use -e %s", o.out.c_str(), change.c_str(),
         o.out.c_str());
}

Family family_of(const ModelConfig& config) {
    return config.norm.kind == NormKind::Layer ? Family::Gpt2 : Family::Llama;
}

void compare_shape(const TrainOptions& o, const ModelConfig& saved) {
    ShapeFlags shape = o.shape;
    if (o.given("--model") && is_descriptor(o.model)) {
        const ModelConfig named = config_from_descriptor(o.model);
        shape.layers = shape.layers.value_or(named.num_layers);
        shape.channels = shape.channels.value_or(named.channels);
        shape.family = shape.family.value_or(family_of(named));
    }
    const auto compare = [&](const char* flag, const auto& given, auto value) {
        if (given && *given != value) refuse(o, format("its model does not have this %s", flag));
    };
    compare("--layers", shape.layers, saved.num_layers);
    compare("--channels", shape.channels, saved.channels);
    compare("--heads", shape.heads, saved.num_heads);
    compare("--kv-heads", shape.kv_heads, saved.num_kv_heads);
    compare("--head-size", shape.head_size, saved.head_size);
    compare("--hidden", shape.hidden, saved.hidden);
    compare("--context", shape.context, saved.max_seq_len);
    compare("--norm", shape.norm, saved.norm.kind);
    compare("--norm-eps", shape.norm_eps, saved.norm.eps);
    compare("--mlp", shape.activation, saved.activation);
    compare("--positions", shape.positions, saved.positions);
    compare("--rope-theta", shape.rope_theta, saved.rope_theta);
    compare("--bias", shape.bias, saved.mlp_bias);
    compare("--qkv-bias", shape.qkv_bias, saved.qkv_bias);
    compare("--tied-head", shape.tied_head, saved.tied_head);
    if (!shape.norm) compare("--arch", shape.family, family_of(saved));
    compare("--vocab-size", shape.vocab_size, saved.vocab_size);
}

void compare_settings(const TrainOptions& o, const RunRecord& now, const Manifest& checkpoint) {
    const bool seed_orders_data = o.data_order == DataOrder::Global && !o.overfit;
    for (const auto& [flag, value] : now.settings) {
        // A manifest from before a flag existed stands for the behaviour of that time.
        const std::string unrecorded = flag == "--optimizer" ? "adamw" : flag == "--data-order" ? "llmc" : value;
        const std::string before = saved_setting(checkpoint, flag, unrecorded);
        if (before == value) continue;
        const std::string change = format("%s was %s and is now %s", flag.c_str(), before.c_str(), value.c_str());
        if (flag == "--seq-len" || flag == "--overfit" || flag == "--optimizer" || flag == "--data-order" ||
            (flag == "--seed" && seed_orders_data)) {
            refuse(o, change);
        }
        notice("%s", change.c_str());
    }
}

// Shards are paired in the order of their names, so they may move but not change.
void compare_data(const Run& run, const RunRecord& now, const RunRecord& saved) {
    const TrainOptions& o = run.options;
    const std::string changed =
        format("the shards of %s are not those it was trained on", (o.overfit ? o.val_data : o.train_data).c_str());
    if (saved.shard_tokens.empty()) return;
    if (saved.shard_tokens.size() != now.shard_tokens.size()) {
        refuse(o, changed + format(": there were %zu, and %zu are in use now", saved.shard_tokens.size(),
                                   now.shard_tokens.size()));
    }
    for (size_t i = 0; i < now.shard_tokens.size(); i++) {
        const bool sampled = i < saved.shard_samples.size();
        if (saved.shard_tokens[i] != now.shard_tokens[i] ||
            (sampled && saved.shard_samples[i] != now.shard_samples[i])) {
            refuse(o, changed + ": " + run.train_data->shards()[i].path + " has changed");
        }
    }
}

void resume_data(Run& run, const Manifest& checkpoint) {
    const TrainOptions& o = run.options;
    const std::string B = std::to_string(o.B);
    const bool same_batches = checkpoint.ranks == o.ranks.count && saved_setting(checkpoint, "--batch-size", B) == B;
    if (o.data_order == DataOrder::Global && !o.overfit) {
        restore_loader(o.out, checkpoint.step, *run.model, 0, *run.train_data);
    } else if (same_batches) {
        restore_loader(o.out, checkpoint.step, *run.model, o.ranks.own, *run.train_data);
    } else if (!o.overfit) {
        run.train_data->skip(int64_t{checkpoint.step} * o.micro_batches());
        notice(
            "llm.c's data order depends on -b and the ranks, so in this epoch some text will repeat and some be "
            "left out; a run started with --data-order global is spared that");
    }
}

}  // namespace

void follow_saved_run(TrainOptions& o, const Manifest& checkpoint) {
    // Or a run that a signal once saved would end with only that older checkpoint.
    o.saves_at_end = !o.given("--checkpoint-every") || o.inherited("--checkpoint-every");
    if (!o.given("--data-order")) {
        o.data_order = saved_setting(checkpoint, "--data-order", "") == "global" ? DataOrder::Global : DataOrder::Llmc;
    }
    const int64_t row_on_each_rank = int64_t{o.T} * o.ranks.count;
    if (!o.inherited("--batch-size") || o.B == kAutoBatch) return;
    if (o.step_tokens <= 0 || o.step_tokens % row_on_each_rank != 0) return;
    while (o.step_tokens / row_on_each_rank % o.B != 0) o.B--;
}

void compare_with_saved(const Run& run, const Manifest& checkpoint) {
    const TrainOptions& o = run.options;
    if (checkpoint.step > o.steps) fail("%s is at step %d, past -x %d", o.out.c_str(), checkpoint.step, o.steps);
    const RunRecord now = run.record();
    compare_shape(o, checkpoint.config);
    compare_settings(o, now, checkpoint);
    compare_data(run, now, checkpoint.record);
    if (checkpoint.ranks != o.ranks.count) notice("the ranks were %d and are now %d", checkpoint.ranks, o.ranks.count);
}

void resume(Run& run, const Manifest& checkpoint) {
    load_checkpoint(run.options.out, checkpoint.step, *run.model, *run.runner);
    resume_data(run, checkpoint);
    run.losses.recent = checkpoint.record.recent_losses;
    run.grad_norms.recent = checkpoint.record.recent_norms;
    run.first_step = checkpoint.step;
    run.resumed = true;
    notice("resuming %s from step %d", run.options.out.c_str(), checkpoint.step);
}

}  // namespace llmc
