#include "llmc/infer/logits_processors.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <functional>
#include <numeric>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"

namespace llmc {
namespace {

void penalise(std::vector<float>& logits, const LogitsProcessors& processors, const std::vector<int>& context,
              const std::map<int, int>& times_drawn) {
    for (const auto& [id, bias] : processors.logit_bias) logits[id] += bias;
    std::vector<bool> seen(logits.size());
    for (const int id : context) {
        if (seen[id]) continue;
        seen[id] = true;
        logits[id] =
            logits[id] < 0 ? logits[id] * processors.repetition_penalty : logits[id] / processors.repetition_penalty;
    }
    for (const auto& [id, times] : times_drawn) {
        logits[id] -= processors.presence_penalty + processors.frequency_penalty * static_cast<float>(times);
    }
}

// The least of the unnormalised probabilities that top-k and then top-p keep.
double least_kept(const std::vector<double>& weights, const SamplingRule& rule) {
    const bool has_top_k = rule.top_k > 0 && static_cast<size_t>(rule.top_k) < weights.size();
    if (!has_top_k && rule.top_p >= 1) return 0;
    std::vector<double> kept = weights;
    const auto drop_below = [&](double least) {
        kept.erase(std::remove_if(kept.begin(), kept.end(), [&](double weight) { return weight < least; }), kept.end());
    };
    double least = 0;
    if (has_top_k) {
        std::nth_element(kept.begin(), kept.begin() + (rule.top_k - 1), kept.end(), std::greater<>());
        drop_below(least = kept[rule.top_k - 1]);
    }
    if (rule.top_p >= 1) return least;
    const double mass = std::accumulate(kept.begin(), kept.end(), 0.0);
    drop_below((1 - rule.top_p) * mass / static_cast<double>(2 * kept.size()));  // too light to matter, even together
    std::make_heap(kept.begin(), kept.end());
    for (double held = 0; !kept.empty() && held < rule.top_p * mass; kept.pop_back()) {
        std::pop_heap(kept.begin(), kept.end());
        held += least = kept.back();
    }
    return least;
}

}  // namespace

bool LogitsProcessors::are_neutral() const {
    return logit_bias.empty() && repetition_penalty == 1 && presence_penalty == 0 && frequency_penalty == 0 &&
           min_p == 0;
}

void LogitsProcessors::check(int vocab_size) const {
    for (const ProcessorField& field : kProcessorFields) {
        const float value = this->*field.member;
        if (value >= static_cast<float>(field.least) && value <= static_cast<float>(field.most)) continue;
        fail("%s must be from %g to %g", field.name, field.least, field.most);
    }
    for (const auto& [id, bias] : logit_bias) {
        if (id < 0 || id >= vocab_size) fail("a logit bias has the id %d; the model has %d tokens", id, vocab_size);
        if (!(std::abs(bias) <= kMaxLogitBias))
            fail("a logit bias must be from %g to %g", -kMaxLogitBias, kMaxLogitBias);
    }
}

bool LogitsProcessors::read(std::string_view name, const Json& value, int vocab_size) {
    const auto within = [](const Json& number, double least, double most) {
        if (number.number() < least || number.number() > most) number.refuse(format("expected %g to %g", least, most));
        return static_cast<float>(number.number());
    };
    for (const ProcessorField& field : kProcessorFields) {
        if (name != field.name) continue;
        this->*field.member = within(value, field.least, field.most);
        return true;
    }
    if (name != "logit_bias") return false;
    logit_bias.clear();
    for (const Json& bias : value.members()) {
        if (bias.is_null()) continue;  // as in a table's row, which has the keys of all rows
        const std::string& key = bias.key();
        int id = -1;
        if (std::from_chars(key.data(), key.data() + key.size(), id).ptr != key.data() + key.size() || id < 0 ||
            id >= vocab_size) {
            bias.refuse(format("its key must be a token id, from 0 to %d", vocab_size - 1));
        }
        logit_bias[id] = within(bias, -kMaxLogitBias, kMaxLogitBias);
    }
    return true;
}

int draw_on_host(std::vector<float> logits, const LogitsProcessors& processors, SamplingRule& rule,
                 const std::vector<int>& context, const std::map<int, int>& times_drawn) {
    penalise(logits, processors, context, times_drawn);
    const int V = static_cast<int>(logits.size());
    const int likeliest = static_cast<int>(std::max_element(logits.begin(), logits.end()) - logits.begin());
    if (rule.temperature == 0) return likeliest;

    const float coin = random_coin(rule.rng);
    std::vector<double> weights(V);  // the likeliest has 1
    for (int id = 0; id < V; id++) weights[id] = std::exp((double{logits[id]} - logits[likeliest]) / rule.temperature);
    if (!std::isfinite(std::accumulate(weights.begin(), weights.end(), 0.0))) return likeliest;  // the model overflowed
    const double least = std::max<double>(least_kept(weights, rule), processors.min_p);
    for (double& weight : weights) weight = weight >= least ? weight : 0;
    std::partial_sum(weights.begin(), weights.end(), weights.begin());
    return static_cast<int>(std::upper_bound(weights.begin(), weights.end(), coin * weights.back()) - weights.begin());
}

}  // namespace llmc
