#include "llmc/formats/tensor_parts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/model/config_fields.h"

namespace llmc {

ModelFamily family_of(const ModelConfig& config) {
    return config.positions == Positions::Learned ? ModelFamily::Gpt2 : ModelFamily::Llama;
}

std::string beyond_family(const ModelConfig& config, const ModelConfig& expressible) {
    // The positions choose the family, so they come first, and any other difference is one from their family.
    const std::string positions = inexpressible_part(config, with_fields(config, expressible, {"positions"}));
    const std::string other = inexpressible_part(config, expressible);
    if (!positions.empty() || other.empty()) return positions;
    return (family_of(config) == ModelFamily::Gpt2 ? "learned positions" : "RoPE") + (" together with " + other);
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

std::string part_names(const char* prefix, std::initializer_list<const char*> parts, const char* kind) {
    std::string names;
    for (const char* part : parts) names += format("%s%s%s.%s", names.empty() ? "" : "+", prefix, part, kind);
    return names;
}

ModelConfig in_stock_terms(ModelConfig config) {
    if (config.qk_norm == QkNorm::Fixed) config.qk_norm = QkNorm::Learned;
    if (config.embedding_norm && config.positions != Positions::Learned)
        config.embedding_norm = config.tied_head = false;
    config.document_masks = false, config.document_token = 0;
    return config;
}

Weights restated(const Weights& weights, const ModelConfig& wider) {
    const ModelConfig& own = weights.config;
    if (own.document_masks) notice("the export has no document masks: it is the same model on one document at a time");
    const auto normalise_rows = [own](float* values) {
        for (float* row = values; row < values + int64_t{own.vocab_size} * own.channels; row += own.channels) {
            const double squares = std::inner_product(row, row + own.channels, row, 0.0);
            const auto rstd = static_cast<float>(1 / std::sqrt(squares / own.channels + own.norm.eps));
            std::transform(row, row + own.channels, row, [rstd](float value) { return value * rstd; });
        }
    };
    const bool folds_norm = own.embedding_norm && !wider.embedding_norm;
    return {wider, weights.dtype,
            [=, read = weights.read, table = tensor_table(own)](TensorId id, int layer, float* values) {
                if (table[id].layers > 0 || id == HEADW) {
                    read(table[id].layers > 0 ? id : WTE, layer, values);
                } else {
                    std::fill_n(values, table[id].layer_size(), id == QKNORMW ? kQkGain : 0.0f);
                }
                if (id == WTE && folds_norm) normalise_rows(values);
            }};
}

}  // namespace llmc
