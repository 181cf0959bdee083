// The fixed numbers behind rotary positions and ALiBi.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// The bounds of YaRN's blend that its paper chose, and that files mean if they name none.
constexpr float kYarnLowTurns = 1, kYarnHighTurns = 32;

// How much of pair i's frequency YaRN keeps, of `columns` that turn. Its blend is linear in the pair's number, where
// Llama 3's is linear in the turns.
inline float yarn_kept_share(const ModelConfig& config, int columns, int i) {
    const RopeScaling& scaling = config.rope_scaling;
    const auto pair_that_turns = [&](double turns) {
        return columns * std::log(scaling.original_seq_len / (2 * M_PI * turns)) /
               (2 * std::log(double{config.rope_theta}));
    };
    const double fast = pair_that_turns(scaling.high_freq_factor), slow = pair_that_turns(scaling.low_freq_factor);
    const double first = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
    const double last = std::min(scaling.truncate ? std::ceil(slow) : slow, columns - 1.0);
    return static_cast<float>(1 - std::clamp((i - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0));
}

// Radians per position for pair i of a head. In fp32 throughout, as the models were trained.
inline float rope_frequency(const ModelConfig& config, int i) {
    const int turned = config.key_shift ? config.head_size / 2 : config.head_size;  // columns
    if (2 * i >= turned) return 0;
    const float frequency = 1.0f / std::pow(config.rope_theta, static_cast<float>(2 * i) / turned);
    const RopeScaling& scaling = config.rope_scaling;
    if (scaling.factor == 1.0f) return frequency;
    const float turns = scaling.original_seq_len / (2 * static_cast<float>(M_PI) / frequency);
    float kept = 0;
    switch (scaling.type) {
        case RopeType::Linear: break;
        case RopeType::Yarn: kept = yarn_kept_share(config, turned, i); break;
        case RopeType::Llama3:
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
    }
    if (kept >= 1) return frequency;
    if (kept <= 0) return frequency / scaling.factor;
    return (1 - kept) * frequency / scaling.factor + kept * frequency;
}

// Slower turns flatten attention, and YaRN sharpens it again by lengthening queries and keys.
inline double yarn_attention_factor(double factor, double strength = 1) {
    return factor <= 1 ? 1 : 1 + strength * std::log(factor) / 10;
}

// What RoPE multiplies the length of a query or key by.
inline float rope_magnitude(const ModelConfig& config) {
    const RopeScaling& scaling = config.rope_scaling;
    if (config.positions != Positions::Rope || scaling.type != RopeType::Yarn || scaling.factor == 1.0f) return 1;
    if (scaling.attention_factor > 0) return scaling.attention_factor;
    return static_cast<float>(yarn_attention_factor(scaling.factor));
}

// (maxT,HS): each position's cosines, then its sines, times the magnitude.
inline std::vector<float> rope_table(const ModelConfig& config) {
    const int64_t HS = config.head_size;
    const float magnitude = rope_magnitude(config);
    std::vector<float> table(config.max_seq_len * HS);
    for (int i = 0; i < HS / 2; i++) {
        const float frequency = rope_frequency(config, i);
        for (int t = 0; t < config.max_seq_len; t++) {
            table[t * HS + i] = magnitude * std::cos(t * frequency);
            table[t * HS + HS / 2 + i] = magnitude * std::sin(t * frequency);
        }
    }
    return table;
}

// (HS/2)
inline std::vector<float> rope_frequencies(const ModelConfig& config) {
    std::vector<float> frequencies(config.head_size / 2);
    for (int i = 0; i < config.head_size / 2; i++) frequencies[i] = rope_frequency(config, i);
    return frequencies;
}

// (NH): a geometric series down to 2^-8 for the largest power of two of heads; the rest take the steps in between.
inline std::vector<float> alibi_slopes(int NH) {
    int regular = 1;
    while (2 * regular <= NH) regular *= 2;
    std::vector<float> slopes(NH);
    for (int h = 0; h < NH; h++) {
        const double step = h < regular ? h + 1 : h - regular + 0.5;
        slopes[h] = static_cast<float>(std::exp2(-8 * step / regular));
    }
    return slopes;
}

}  // namespace llmc
