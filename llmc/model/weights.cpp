#include "llmc/model/weights.h"

namespace llmc {

Weights weights_of(const Model& model) {
    return {model.config, model.params.dtype(), [&model](TensorId id, int layer, float* values) {
                const TensorSpec& spec = model.tensors[id];
                model.params.read(spec.offset + layer * spec.layer_size(), values, spec.layer_size());
            }};
}

void load_weights(Model& model, const Weights& weights) {
    for_each_layer(weights, [&](TensorId id, int layer, std::vector<float>& values) {
        const TensorSpec& spec = model.tensors[id];
        model.params.write(spec.offset + layer * spec.layer_size(), values.data(), spec.layer_size());
    });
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
