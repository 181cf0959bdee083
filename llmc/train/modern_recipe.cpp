#include "llmc/train/modern_recipe.h"

#include <algorithm>
#include <cmath>

#include "llmc/model/fp8_network.h"

namespace llmc {
namespace {

// Three digits, so that the settings table and the manifest show a value that can be typed.
float tidy(double value) {
    const double unit = std::pow(10, std::floor(std::log10(value)) - 2);
    return static_cast<float>(std::round(value / unit) * unit);
}

// The batch is not chosen yet, so a single sequence must suit FP8.
bool gains_by_fp8(const RunPlan& o) { return o.config.channels >= 512 && Fp8Network::obstacle(o.config, o.T).empty(); }

// A model learns its text by heart once it has about four block parameters for each token and sees each eight times.
// There, on three prose texts of 1 to 11 MB, the loss was lowest with a dropout of 0.1, and with a weight decay that
// shrinks the matrices by a factor of about exp(1.3) in each pass. Less risk gets less of both.
void choose_regularisation(RunPlan& o, int64_t data_tokens) {
    const auto tokens = static_cast<double>(data_tokens);
    const double steps_per_pass = tokens / static_cast<double>(o.step_tokens), passes = o.steps / steps_per_pass;
    const double parameters = block_parameters(o.config.num_layers, o.config.channels);
    const double risk = o.overfit ? 0 : std::clamp((passes - 1) / 7 * std::sqrt(parameters / tokens / 4), 0.0, 1.0);
    const double rate = o.optimizer == Optimizer::Muon ? o.muon.peak : o.schedule.peak;
    const double decay = rate > 0 ? 1.3 * risk / (rate * steps_per_pass) : 0;
    o.unless_given(o.update.weight_decay, tidy(std::clamp(decay, 0.02, 3.0)));
    o.unless_given(o.dropout, risk > 0.25 ? tidy(0.1 * risk) : 0);
}

}  // namespace

double block_parameters(int layers, int channels) { return 12.0 * layers * channels * channels; }

double modern_step_tokens(double run_tokens, double data_tokens) {
    // A text that is repeated does better with more steps than with larger ones, as measured on prose of 1 and 4 MB.
    run_tokens = std::min(run_tokens, 2.5 * data_tokens);
    // A short run needs enough steps. In a long one, the best batch grows as measured for nanochat.
    return std::min(std::pow(run_tokens, 0.75) / 20, 524288 * std::pow(run_tokens / 1.2e9, 0.383));
}

int64_t modern_micro_batch_tokens() { return device::info().backend == "cpu" ? 4096 : 65536; }

void choose_modern_methods(RunPlan& o) {
    if (!o.given(o.T)) o.T = std::min(o.T, o.config.max_seq_len);
    o.unless_given(o.optimizer, Optimizer::Muon);
    o.unless_given(o.muon_iteration, MuonIteration::PolarExpress);
    o.unless_given(o.init, InitScheme::Modern);
    o.unless_given(o.data_order, DataOrder::Mixed);
    o.unless_given(o.recompute, 0);
    o.unless_given(o.fp8, gains_by_fp8(o));
    o.unless_given(o.fp8_scope, Fp8Scope::All);
    o.unless_given(o.approximations.vocabulary_share,
                   o.config.vocab_size >= std::max(4096, 24 * o.config.channels) ? 0.2f : 1);
    o.unless_given(o.approximations.short_window, o.T >= 1024 ? o.T / 8 : 0);
}

void choose_modern_batch(RunPlan& o, int64_t data_tokens) {
    if (o.given(o.B) && o.B != kAutoBatch) return;  // as in llm.c, a step is then one micro-batch unless -d says more
    const auto row_on_each_rank = static_cast<double>(int64_t{o.T} * o.ranks.count);
    const auto tokens = static_cast<double>(data_tokens);
    const double rows = modern_step_tokens(o.epochs * tokens, tokens) / row_on_each_rank;
    o.B = kAutoBatch;
    o.unless_given(o.step_tokens, row_on_each_rank * std::exp2(std::round(std::log2(std::max(rows, 1.0)))));
}

void choose_modern_schedule(RunPlan& o, int64_t data_tokens) {
    const ModelConfig& config = o.config;
    const double by_batch = std::pow(static_cast<double>(o.step_tokens) / 65536, 0.17);
    const double by_width = std::sqrt(768.0 / config.channels);
    const bool muon = o.optimizer == Optimizer::Muon;
    o.unless_given(o.muon.peak, tidy(0.015 * by_batch));
    o.unless_given(o.schedule.peak, tidy((muon ? 0.005 : 0.0015 * by_width) * by_batch));
    // Only an embedding that starts at a deviation of 1 bears such a rate.
    if (!config.tied_head && o.init == InitScheme::Modern)
        o.unless_given(o.update.embedding_rate, tidy(0.2 * by_batch));
    if (!config.tied_head) o.unless_given(o.update.head_rate, tidy(0.005 * by_batch * by_width));
    o.unless_given(o.update.beta1, 0.8f);
    o.unless_given(o.update.eps, 1e-10f);
    o.unless_given(o.update.clip, 0);
    choose_regularisation(o, data_tokens);

    o.unless_given(o.schedule.decay, Decay::Trapezoid);
    o.unless_given(o.schedule.decay_share, 0.65f);
    o.unless_given(o.schedule.final_fraction, 0.05f);
    o.unless_given(o.schedule.warmup_steps, std::clamp(o.steps / 20, 1, 40));
    o.unless_given(o.muon.ramp_steps, std::clamp(o.steps / 3 * 2, 1, 300));
    if (!o.text.empty()) return;  // recipe.cpp has chosen the rest

    // Ten validations, which cost about 2% of the training and take a million tokens at most.
    o.unless_given(o.val_every, ceil_div(o.steps, 10));
    const int64_t batch = int64_t{o.B} * o.T * o.ranks.count;
    o.unless_given(o.val_batches, ceil_div(std::clamp<int64_t>(o.steps * o.step_tokens / 200, 1, 1 << 20), batch));
    o.unless_given(o.sample_every, ceil_div(o.steps, 5));
}

}  // namespace llmc
