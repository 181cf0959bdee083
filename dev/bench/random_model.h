// Published model shapes with random weights, made in well under a second, for the decoding benchmarks.
#pragma once

#include <map>
#include <string>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/gpt2.h"

namespace llmc::bench {

inline ModelConfig gpt2_shape(int layers, int heads) {
    return {1024, 50257,       50304, layers,           64 * heads,         heads, heads,
            64,   256 * heads, {},    Activation::Gelu, Positions::Learned, 0,     {}};
}

inline ModelConfig llama_shape(int vocabulary, int layers, int heads, int kv_heads, int head_size, int hidden) {
    return {8192,   vocabulary,      vocabulary,         layers,          heads * head_size, heads, kv_heads, head_size,
            hidden, {NormKind::Rms}, Activation::SwiGlu, Positions::Rope, 10000.0f,          {},    false,    false,
            false};
}

inline ModelConfig shape_named(const std::string& name) {
    const std::map<std::string, ModelConfig> shapes = {
        {"124M", gpt2_shape(12, 12)},
        {"355M", gpt2_shape(24, 16)},
        {"774M", gpt2_shape(36, 20)},
        {"1558M", gpt2_shape(48, 25)},
        {"smollm-135M", llama_shape(49152, 30, 9, 3, 64, 1536)},
        {"llama-1B", llama_shape(128256, 16, 32, 8, 64, 8192)},
        {"llama-8B", llama_shape(128256, 32, 32, 8, 128, 14336)},
    };
    if (shapes.count(name) > 0) return shapes.at(name);
    std::string known;
    for (const auto& shape : shapes) known += " " + shape.first;
    fail("there is no model shape '%s'; choose from%s", name.c_str(), known.c_str());
}

// One run of random values, of a prime length so that no two rows are alike, is repeated on the device.
inline void randomise(DeviceVector& params) {
    std::vector<float> run(std::min<int64_t>(params.size(), 1000003));
    uint64_t rng = 1337;
    for (float& value : run) value = 0.07f * (random_coin(rng) - 0.5f);
    params.write(0, run.data(), run.size());
    const size_t bytes = params.size() * size_of(params.dtype());
    for (size_t done = run.size() * size_of(params.dtype()); done < bytes; done *= 2) {
        device::copy(params.as<char>() + done, params.as<char>(), std::min(done, bytes - done));
    }
}

// Gains are 1.
inline void randomise(Model& model) {
    randomise(model.params);
    for (const TensorSpec& tensor : model.tensors) {
        if (tensor.role != TensorRole::Gain) continue;
        model.params.write(tensor.offset, std::vector<float>(tensor.size(), 1.0f).data(), tensor.size());
    }
}

// A quantised one is made a matrix at a time, as load_packed would.
inline std::unique_ptr<Model> random_model(const ModelConfig& config, WeightFormat format) {
    const bool packs = Model::packs(format);
    auto model =
        std::make_unique<Model>(config, LoraConfig{}, packs ? MatrixStorage::PackedOnly : MatrixStorage::InParams);
    randomise(*model);
    for (const TensorSpec& tensor : tensor_table(config)) {
        if (!packs || !tensor.is_packed() || tensor.layers == 0) continue;
        DeviceVector matrix(model->params.dtype(), tensor.layer_size());
        randomise(matrix);
        for (int layer = 0; layer < tensor.layers; layer++) model->pack(format, tensor.id, layer, matrix);
    }
    model->pack(format);
    return model;
}

// What one step reads of the weights: the blocks' matrices and the head.
inline double weight_bytes_per_step(const ModelConfig& config, WeightFormat format) {
    const auto native = static_cast<double>(size_of(device::info().precision));
    const TensorTable table = tensor_table(config);
    double bytes = static_cast<double>(table[WTE].size()) * bytes_per_weight(head_format(format), native);
    for (const TensorSpec& tensor : table) {
        if (tensor.is_block_matrix()) bytes += static_cast<double>(tensor.size()) * bytes_per_weight(format, native);
    }
    return bytes;
}

inline double cache_bytes_per_position(const ModelConfig& config) {
    return 2.0 * config.num_layers * config.num_kv_heads * config.head_size * size_of(device::info().precision);
}

}  // namespace llmc::bench
