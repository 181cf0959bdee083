#include "llmc/model/weights.h"

#include <cmath>

#include "llmc/base/error.h"

namespace llmc {

Weights weights_of(const Model& model) {
    return {model.config, model.params.dtype(), [&model](TensorId id, int layer, float* values) {
                const TensorSpec& spec = model.tensors[id];
                model.params.read(spec.offset + layer * spec.layer_size(), values, spec.layer_size());
            }};
}

Weights stored_as(Weights weights, DType dtype) {
    weights.dtype = dtype;
    if (!weights.has_adapter || dtype != DType::BF16) return weights;
    weights.read = [read = weights.read, table = tensor_table(weights.config)](TensorId id, int layer, float* values) {
        read(id, layer, values);
        const int64_t size = table[id].is_block_matrix() ? table[id].layer_size() : 0;
        const uint32_t seed = merge_seed(id, layer);
        for (int64_t i = 0; i < size; i++) {
            if (std::isfinite(values[i])) values[i] = widen(round_stochastically<bf16>(values[i], seed, i));
        }
    };
    return weights;
}

void load_weights(Model& model, const Weights& weights) {
    for_each_layer(stored_as(weights, model.params.dtype()), [&](TensorId id, int layer, std::vector<float>& values) {
        const TensorSpec& spec = model.tensors[id];
        model.params.write(spec.offset + layer * spec.layer_size(), values.data(), spec.layer_size());
    });
}

Weights requiring_finite(Weights weights, const std::string& path) {
    weights.read = [read = weights.read, table = tensor_table(weights.config), path](TensorId id, int layer,
                                                                                     float* values) {
        read(id, layer, values);
        const int64_t size = table[id].layer_size();
        int64_t bad = 0;
        for (int64_t i = 0; i < size; i++) bad += !std::isfinite(values[i]);
        if (bad == 0) return;
        fail(
            "the weights in %s are damaged: %s%s has values that are not finite (NaN or infinite), %s of %s. Get the "
            "model again, or if its training diverged, use an earlier checkpoint",
            path.c_str(), table[id].name, table[id].layers > 1 ? format(" of layer %d", layer).c_str() : "",
            std::to_string(bad).c_str(), std::to_string(size).c_str());
    };
    return weights;
}

void for_each_layer(const Weights& weights, const std::function<void(TensorId, int, std::vector<float>&)>& visit) {
    const TensorTable table = tensor_table(weights.config);
    std::vector<float> values;
    for (int index = 0; index < NUM_TENSORS; index++) {
        const auto id = static_cast<TensorId>(index);
        for (int layer = 0; layer < table[id].layers; layer++) {
            values.resize(table[id].layer_size());
            weights.read(id, layer, values.data());
            visit(id, layer, values);
        }
    }
}

}  // namespace llmc
