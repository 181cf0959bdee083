#include "llmc/formats/tensor_parts.h"

#include <algorithm>
#include <sstream>

namespace llmc {

ModelFamily family_of(const ModelConfig& config) {
    return config.positions == Positions::Learned ? ModelFamily::Gpt2 : ModelFamily::Llama;
}

std::string beyond_families(const ModelConfig& config) {
    if (config.positions == Positions::Alibi) return "ALiBi positions";
    if (family_of(config) == ModelFamily::Llama) {
        if (config.norm.kind != NormKind::Rms) return "RoPE together with LayerNorm";
        if (config.activation != Activation::SwiGlu) return "RoPE together with GELU";
        return "";
    }
    if (config.norm.kind != NormKind::Layer) return "learned positions together with RMSNorm";
    if (config.activation != Activation::Gelu) return "learned positions together with SwiGLU";
    if (config.num_kv_heads != config.num_heads) return "learned positions together with grouped-query attention";
    if (config.heads().out_width() != config.channels) return "learned positions with heads that do not fill the width";
    return "";
}

std::vector<TensorPart> tensor_parts(const ModelConfig& config, const TensorSpec& spec, const std::string& names,
                                     int layer) {
    const int64_t count = std::count(names.begin(), names.end(), '+') + 1;
    const int64_t kv_rows = int64_t{config.num_kv_heads} * config.head_size;
    std::vector<int64_t> rows(count, spec.rows / count);
    if (count == 3) rows = {config.heads().out_width(), kv_rows, kv_rows};
    if (spec.role == TensorRole::Vocabulary) rows = {config.vocab_size};

    std::vector<TensorPart> parts;
    std::istringstream list(names);
    int64_t first_row = 0;
    for (std::string name; std::getline(list, name, '+'); first_row += parts.back().rows) {
        if (const size_t at = name.find("{}"); at != std::string::npos) name.replace(at, 2, std::to_string(layer));
        const bool is_vector = spec.role == TensorRole::Gain || spec.role == TensorRole::Bias;
        parts.push_back({name, first_row, rows[parts.size()], spec.cols, is_vector});
    }
    return parts;
}

Weights with_zero_biases(const Weights& weights, const ModelConfig& wider) {
    return {wider, weights.dtype,
            [read = weights.read, table = tensor_table(weights.config)](TensorId id, int layer, float* values) {
                if (table[id].layers > 0) return read(id, layer, values);
                std::fill_n(values, table[id].layer_size(), 0.0f);
            }};
}

}  // namespace llmc
