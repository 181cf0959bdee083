// The fixed numbers behind rotary positions and ALiBi.
#pragma once

#include <cmath>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// Radians per position for pair i of a head. In fp32 throughout, as the models were trained.
inline float rope_frequency(const ModelConfig& config, int i) {
    const int turned = config.key_shift ? config.head_size / 2 : config.head_size;  // columns
    if (2 * i >= turned) return 0;
    const float frequency = 1.0f / std::pow(config.rope_theta, static_cast<float>(2 * i) / turned);
    const RopeScaling& scaling = config.rope_scaling;
    const float turns = scaling.original_seq_len / (2 * static_cast<float>(M_PI) / frequency);
    if (scaling.factor == 1.0f || turns >= scaling.high_freq_factor) return frequency;
    if (turns <= scaling.low_freq_factor) return frequency / scaling.factor;
    const float kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor);
    return (1 - kept) * frequency / scaling.factor + kept * frequency;
}

// (maxT,HS): each position's cosines, then its sines.
inline std::vector<float> rope_table(const ModelConfig& config) {
    const int64_t HS = config.head_size;
    std::vector<float> table(config.max_seq_len * HS);
    for (int i = 0; i < HS / 2; i++) {
        const float frequency = rope_frequency(config, i);
        for (int t = 0; t < config.max_seq_len; t++) {
            table[t * HS + i] = std::cos(t * frequency);
            table[t * HS + HS / 2 + i] = std::sin(t * frequency);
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
