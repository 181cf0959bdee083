// Small seeded models for the inference tests.
#pragma once

#include <random>

#include "llmc/base/noise.h"
#include "llmc/model/weights.h"
#include "llmc/text/tokenizer.h"

namespace llmc::test {

// Values that `dtype` holds exactly, large enough that a model's next token depends on its context.
inline Weights random_weights(const ModelConfig& config, DType dtype, uint32_t seed) {
    return {config, dtype, [=, table = tensor_table(config)](TensorId id, int layer, float* values) {
                const TensorSpec& spec = table[id];
                const int64_t real = (spec.role == TensorRole::Vocabulary ? config.vocab_size : spec.rows) * spec.cols;
                for (int64_t i = 0; i < spec.layer_size(); i++) {
                    const uint32_t bits = hash_noise(seed, spec.offset + layer * spec.layer_size() + i);
                    const float value =
                        static_cast<float>(bits >> 8) * 0x1p-24f - 0.5f + (spec.role == TensorRole::Gain);
                    values[i] =
                        i < real ? with_dtype(dtype, [&](auto tag) { return widen(narrow<decltype(tag)>(value)); }) : 0;
                }
            }};
}

inline Tokenizer byte_tokenizer() {
    Vocabulary vocabulary;
    for (int byte = 0; byte < 256; byte++) vocabulary.tokens.emplace_back(1, static_cast<char>(byte));
    return {vocabulary, "bytes"};
}

inline std::vector<float> all_values(const Weights& weights) {
    std::vector<float> all;
    for_each_layer(weights, [&](TensorId, int, std::vector<float>& values) {
        all.insert(all.end(), values.begin(), values.end());
    });
    return all;
}

// Any mix of the options, valid but seldom a GPT-2 or a Llama.
inline ModelConfig random_config(std::mt19937& random) {
    const auto from = [&](int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); };
    const auto real = [&](float least, float most) {
        return std::uniform_real_distribution<float>(least, most)(random);
    };
    ModelConfig config;
    config.max_seq_len = from(1, 20);
    config.vocab_size = from(2, 40);
    config.padded_vocab_size = static_cast<int>(round_up(config.vocab_size, 8 << from(0, 4)));
    config.num_layers = from(1, 3);
    config.num_kv_heads = from(1, 2);
    config.num_heads = config.num_kv_heads * from(1, 3);
    config.head_size = 8 * from(1, 2);
    config.channels = config.num_heads * 8;
    config.hidden = 8 * from(1, 4);
    config.norm = {static_cast<NormKind>(from(0, 1)), real(1e-7f, 1e-4f)};
    config.activation = static_cast<Activation>(from(0, 1));
    config.positions = static_cast<Positions>(from(0, 2));
    if (config.positions == Positions::Rope) {
        config.rope_theta = real(100, 1e6f);
        config.rope_scaling = {real(2, 32), real(1, 2), real(3, 4), from(8, 64)};
    }
    for (bool* flag : {&config.qkv_bias, &config.attproj_bias, &config.mlp_bias, &config.tied_head}) *flag = from(0, 1);
    return config;
}

}  // namespace llmc::test
