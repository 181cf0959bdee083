#include "llmc/model/weights.h"

#include <algorithm>
#include <cmath>

#include "llmc/base/error.h"

namespace llmc {
namespace {

Weights held_by(const Model& model, const Weights& weights) {
    const DType dtype = model.params.dtype();
    return stored_as(requiring_range(weights, dtype, "this model needs a build in BF16 or FP32, or the CPU"), dtype);
}

// One layer of a tensor goes into the model's `params`, or is packed in `format` if they leave it out. It then passes
// through `matrix`, which starts empty and may serve all of the tensor's layers.
void write_layer(Model& model, WeightFormat format, TensorId id, int layer, const std::vector<float>& values,
                 DeviceVector& matrix) {
    const TensorSpec& spec = model.tensors[id];
    const int64_t size = spec.layer_size();
    if (spec.layers > 0) return model.params.write(spec.offset + layer * size, values.data(), size);
    if (matrix.empty()) matrix = DeviceVector(model.params.dtype(), size);
    matrix.write(0, values.data(), size);
    model.pack(format, id, layer, matrix);
}

}  // namespace

Weights weights_of(const Model& model) {
    return {model.config, model.params.dtype(), [&model](TensorId id, int layer, float* values) {
                const TensorSpec& spec = model.tensors[id];
                model.params.read(spec.offset + layer * spec.layer_size(), values, spec.layer_size());
            }};
}

Weights stored_as(Weights weights, DType dtype) {
    weights.dtype = dtype;
    if (!weights.has_adapter || dtype == DType::FP32) return weights;
    weights.read = [read = weights.read, table = tensor_table(weights.config), dtype](TensorId id, int layer,
                                                                                      float* values) {
        read(id, layer, values);
        const int64_t size = table[id].is_block_matrix() ? table[id].layer_size() : 0;
        const uint32_t seed = merge_seed(id, layer);
        for (int64_t i = 0; i < size; i++) {
            if (!std::isfinite(values[i])) continue;
            values[i] = dtype == DType::BF16 ? widen(round_stochastically<bf16>(values[i], seed, i))
                                             : widen(round_stochastically<fp16>(values[i], seed, i));
        }
    };
    return weights;
}

void load_weights(Model& model, const Weights& weights) {
    for_each_layer(held_by(model, weights), [&](TensorId id, int layer, std::vector<float>& values) {
        DeviceVector matrix;
        write_layer(model, model.lora.frozen_format, id, layer, values, matrix);
    });
}

std::unique_ptr<Model> load_packed(const Weights& weights, WeightFormat format) {
    auto model = std::make_unique<Model>(weights.config, LoraConfig{},
                                         Model::packs(format) ? MatrixStorage::PackedOnly : MatrixStorage::InParams);
    const Weights stored = held_by(*model, weights);
    // The vocabulary's tensors are the largest, so they pass through while memory is emptiest.
    TensorTable table = tensor_table(weights.config);
    std::stable_partition(table.begin(), table.end(), [](auto& spec) { return spec.role == TensorRole::Vocabulary; });
    for (const TensorSpec& spec : table) {
        std::vector<float> values(spec.layers > 0 ? spec.layer_size() : 0);
        DeviceVector matrix;
        for (int layer = 0; layer < spec.layers; layer++) {
            stored.read(spec.id, layer, values.data());
            write_layer(*model, format, spec.id, layer, values, matrix);
        }
    }
    model->pack(format);  // a tied head
    return model;
}

int64_t bytes_added_by_packing(const ModelConfig& config, WeightFormat format, int pass_rows) {
    if (!Model::packs(format)) return 0;
    const auto native = static_cast<double>(size_of(device::info().precision));
    const TensorTable table = tensor_table(config);
    // The head is as large as the embeddings, which stay as they are.
    double bytes = static_cast<double>(table[WTE].size()) * bytes_per_weight(head_format(format), native);
    if (pass_rows > kMostRowsPacked && packing().unpacks)
        bytes += static_cast<double>(std::max(table[QKVW].layer_size(), table[FCW].layer_size())) * native;
    for (const TensorSpec& spec : table) {
        if (spec.is_packed()) bytes -= static_cast<double>(spec.size()) * native;
        if (spec.is_block_matrix()) bytes += static_cast<double>(spec.size()) * bytes_per_weight(format, native);
    }
    return static_cast<int64_t>(bytes);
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

Weights requiring_range(Weights weights, DType dtype, const char* remedy) {
    if (dtype != DType::FP16 || weights.dtype == DType::FP16) return weights;
    weights.read = [read = weights.read, table = tensor_table(weights.config), remedy](TensorId id, int layer,
                                                                                       float* values) {
        read(id, layer, values);
        constexpr float kRoundsToInfinity = 65520;
        for (int64_t i = 0; i < table[id].layer_size(); i++) {
            if (std::abs(values[i]) >= kRoundsToInfinity)
                fail("fp16 cannot hold the value %g of %s; %s", values[i], table[id].name, remedy);
        }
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
