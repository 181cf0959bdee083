#include "llmc/train/report.h"

#include <algorithm>

#include "llmc/base/notice.h"
#include "llmc/io/standard_streams.h"

namespace llmc {
namespace {

// With several, each one's share of the rows, and how often the run passes over it.
std::vector<std::string> describe_sources(const Run& run) {
    const RunPlan& o = run.plan;
    std::vector<std::string> lines = o.overfit ? o.val_data : o.train_data;
    if (lines.size() == 1 || o.overfit) return lines;
    const std::vector<double> shares = run.data.train->source_shares();
    const std::vector<int64_t> tokens = run.data.train->source_tokens();
    for (size_t i = 0; i < lines.size(); i++) {
        const double passes = shares[i] * o.steps * static_cast<double>(o.step_tokens) / static_cast<double>(tokens[i]);
        lines[i] += format(": %.3g%%, %.3g passes", 100 * shares[i], passes);
    }
    return lines;
}

std::string settings_table(const Run& run) {
    const RunPlan& o = run.plan;
    const ModelConfig& config = run.model->config;
    const device::Info device = device::info();
    const std::string rule = "+" + std::string(23, '-') + "+" + std::string(52, '-') + "+\n";
    std::string table = rule;
    const auto text = [&](const char* name, const std::string& value) {
        table += format("| %-21s | %-50s |\n", name, printable(value).c_str());
    };
    const auto count = [&](const char* name, int64_t value) { text(name, std::to_string(value)); };
    const auto every = [&](const char* name, bool on, int period, const std::string& detail) {
        text(name, on ? format("every %d steps%s", period, detail.c_str()) : "off");
    };

    text("device", device.name);
    text("precision", name_of(device.precision));
    if (o.ranks.count > 1) {
        text("ranks", format("%d%s, over %s", o.ranks.count, o.ranks.sharded ? " with ZeRO-1" : "",
                             comm::description().c_str()));
        if (o.ranks.bf16_gradients) text("gradients", "sent in bf16");
    }
    text("weights", run.resumed() ? format("step %d of %s", run.first_step(), o.out.c_str())
                                  : o.model + (o.shape.first_given.empty() ? "" : ", with shape flags"));
    count("max_sequence_length T", config.max_seq_len);
    count("vocab_size V", config.vocab_size);
    count("num_layers L", config.num_layers);
    text("num_heads NH", std::to_string(config.num_heads) +
                             (config.num_kv_heads == config.num_heads ? "" : format(" (%d KV)", config.num_kv_heads)));
    count("channels C", config.channels);
    count("num_parameters", parameter_count(tensor_table(config)));
    if (o.lora.rank > 0) {
        text("LoRA", format("rank %d, alpha %g, on %s", o.lora.rank, o.lora.alpha, o.lora_targets.c_str()));
        if (o.lora.quantised()) text("frozen matrices", saved_settings(o).at("--weights"));
        count("trained parameters", run.model->adapter.size());
    }
    if (o.dpo) text("DPO", format("beta %g", o.dpo_beta));
    table += rule;
    for (const std::string& source : describe_sources(run)) text("train data", source);
    count("train tokens", run.data.train->total_tokens());
    if (o.target_share < 1 && !o.dpo)
        text("in completions", format("%.1f%%; the rest are prompts and padding", 100 * o.target_share));
    if (o.data_order != DataOrder::Llmc && !o.overfit) text("data order", name_of(o.data_order));
    text("val data", run.data.val ? list_patterns(o.val_data) : "none");
    if (run.data.val && run.data.val->spreads()) text("val order", "spread");
    text("tokenizer", run.plan.tokenizer ? run.plan.tokenizer->source() : "none");
    count("micro batch size B", o.B);
    count("sequence length T", o.T);
    count("total batch size", o.step_tokens);
    count("train_num_batches", o.steps);
    table += rule;
    text("learning rate", format("%g", o.schedule.peak));
    text("schedule", format("%s, warm-up %d, final fraction %g", saved_settings(o).at("--schedule").c_str(),
                            o.schedule.warmup_steps, o.schedule.final_fraction));
    text("AdamW", format("betas %g %g, decay %g, clip %g", o.update.beta1, o.update.beta2, o.update.weight_decay,
                         o.update.clip));
    if (o.optimizer == Optimizer::Muon) {
        text("Muon", format("rate %g, momentum %g to %g in %d steps", o.muon.peak, o.muon.first_momentum,
                            o.muon.momentum, o.muon.ramp_steps));
    }
    if (o.dropout > 0) text("dropout", format("%g", o.dropout));
    if (const UpdateRule& u = o.update; u.embedding_rate >= 0 || u.head_rate >= 0 || u.scalar_rate >= 0) {
        const auto peak = [&](float own) { return own < 0 ? o.schedule.peak : own; };
        text("own rates", format("embeddings %.3g, head %.3g, scalars %.3g", peak(u.embedding_rate), peak(u.head_rate),
                                 peak(u.scalar_rate)));
    }
    if (const float share = o.approximations.vocabulary_share; share < 1) {
        text("sampled softmax", format("%.0f%% of the vocabulary at first, all at the end", 100 * share));
    }
    if (const int window = o.approximations.short_window; window > 0)
        text("short window", format("%d tokens at first, none at the end", window));
    if (const float scale = run.runner->optimizer().loss_scale.value; scale > 0)
        text("loss scale", format("%g; doubles after %d steps without overflow", scale, o.loss_scaling.window));
    if (o.fp8)
        text("FP8", o.fp8_scope == Fp8Scope::All ? "in all the blocks' matrices and the head"
                                                 : "in the blocks' wide matrices");
    count("recompute", o.recompute);
    every("validation", run.data.val.has_value(), o.val_every, format(", %d batches", o.val_batches));
    text("hellaswag", o.hellaswag ? o.hellaswag_file : "off");
    every("samples", run.sampler.has_value(), o.sample_every, format(", %d tokens", o.sample_length));
    if (run.folder && o.checkpoint_every == 0 && o.saves_at_end) {
        text("checkpoints", "at the end");
    } else {
        every("checkpoints", run.folder && o.checkpoint_every > 0, o.checkpoint_every, "");
    }
    text("output", run.folder ? o.out : "none");
    return table + rule;
}

// The flags that a checkpoint records, and what those leave out.
std::map<std::string, std::string> logged_settings(const Run& run) {
    const ModelConfig& config = run.model->config;
    std::map<std::string, std::string> settings = saved_settings(run.plan);
    if (!run.resumed()) settings["--model"] = run.plan.shape.first_given.empty() ? run.plan.model : "new";
    settings["device"] = device::info().name;
    settings["parameters"] = format_count(parameter_count(tensor_table(config)));
    settings["shape"] = format("%d layers of %d, %d heads, %d token ids", config.num_layers, config.channels,
                               config.num_heads, config.vocab_size);
    return settings;
}

}  // namespace

double flops_per_token(const ModelConfig& config, int T) {
    const double attention = static_cast<double>(config.num_layers) * config.heads().out_width() * T;
    const TensorTable table = tensor_table(config);
    const int64_t looked_up =
        table[VALUEW].size() + (config.tied_head ? 0 : table[WTE].size());  // and never multiplied
    return 6 * (static_cast<double>(parameter_count(table) - looked_up) + attention);
}

double flops_per_token(const RunPlan& o) {
    // Of a parameter's 6, the forward pass is 2, and so is its own gradient, which a frozen one does not have.
    const double all = flops_per_token(o.config, o.T), weight_gradients = flops_per_token(o.config, 0) / 3;
    return all - (o.lora.rank > 0 ? weight_gradients : 0) + (o.dpo ? all / 3 : 0);
}

Report::Report(const Run& run)
    : run_(run),
      peak_flops_(device::info().peak_flops * run.plan.ranks.count),
      progress_("training", run.plan.steps, Progress::Unit::kCount, run.first_step()) {
    if (run.folder) log_.emplace(run.folder->path(), run.first_step(), run.plan.step_tokens, logged_settings(run));
    if (run.plan.profile && comm::leads()) profile_.emplace();
    print(settings_table(run));
}

void Report::print(const std::string& lines) {
    if (!comm::leads()) return;
    if (profile_) profile_->discard();  // whatever runs between steps prints something when it is done
    progress_.clear();
    const bool failed_before = std::ferror(stdout) != 0;
    try {
        llmc::print(lines);
    } catch (const Error& error) {  // the run is worth more than its lines, and run_command fails at its end
        if (!failed_before) notice("%s", error.what());
    }
}

void Report::step(int step, const StepResult& result) {
    if (!comm::leads()) return;
    const RunPlan& o = run_.plan;
    const double raw_speed = static_cast<double>(o.step_tokens) / result.seconds;
    double speed = raw_speed;
    const bool skipped = !result.skipped_for.empty();
    // A skipped step does only part of the work that the profile's rates count on.
    if (profile_) steps_timed_ == 0 || skipped ? profile_->discard() : profile_->end_step();
    if (steps_timed_ == 0) {
        first_seconds_ = result.seconds;
        used_bytes_ = device::used_bytes();
    } else {
        later_seconds_ += result.seconds;
        smoothed_speed_ = 0.95 * smoothed_speed_ + 0.05 * raw_speed;
        speed = smoothed_speed_ / (1 - std::pow(0.95, steps_timed_));
    }
    steps_timed_++;
    const double percent_of_peak = 100 * flops_per_token(o) * raw_speed / peak_flops_;

    const auto [loss, grad_norm] = result.totals;
    if (skipped) print("skipping update due to " + result.skipped_for + "\n");
    if (o.step_lines) {
        print(
            format("step %4d/%d | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %.1f%% bf16 MFU | "
                   "%.0f tok/s\n",
                   step + 1, o.steps, loss, result.loss_z, grad_norm, result.grad_z, result.rate, 1000 * result.seconds,
                   percent_of_peak, speed));
    }
    if (o.telemetry_every > 0 && (step + 1) % o.telemetry_every == 0) print(device::telemetry() + "\n");
    if (log_) log_->train(step, {loss, result.rate, grad_norm, raw_speed, percent_of_peak / 100, skipped});
    progress_.update(step + 1, format("loss %.3f, %.0f tok/s, %.0f%% of peak", loss, speed, percent_of_peak));
}

void Report::validation(int step, float loss) {
    print(format("val loss %f\n", loss));
    if (log_) log_->validation(step, loss);
}

void Report::hellaswag(int step, int correct, int total) {
    const double accuracy = static_cast<double>(correct) / total;
    print(format("HellaSwag: %d/%d = %f\n", correct, total, accuracy));
    if (log_) log_->hellaswag(step, accuracy);
}

void Report::sample(int step, const std::string& text) {
    print("generating:\n---\n" + text + "\n---\n");
    if (log_) log_->sample(step, text);
}

void Report::checkpoint(int step) { print(format("Writing checkpoint at step %d\n", step)); }
void Report::checkpoint_held_up(double seconds) { longest_hold_up_ = std::max(longest_hold_up_, seconds); }

void Report::sync_log() {
    if (log_) log_->sync();
}

void Report::warn(const std::string& text) {
    progress_.clear();
    notice("%s", text.c_str());
}

void Report::finish() {
    if (const std::string best = run_.best ? run_.best->summary() : ""; !best.empty()) warn(best);
    if (steps_timed_ == 0) return;
    const double seconds = steps_timed_ == 1 ? first_seconds_ : later_seconds_ / (steps_timed_ - 1);
    print(format("total average iteration time: %f ms\n", 1000 * seconds));
    if (profile_) print(profile_->table());
    if (longest_hold_up_ > 0)
        warn(format("a periodic checkpoint held training up for at most %.3f s", longest_hold_up_));
    warn(format("device memory in use after the first step: %zu MiB", used_bytes_ >> 20));
}

}  // namespace llmc
