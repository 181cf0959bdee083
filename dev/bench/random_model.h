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

// One run of random values, of a prime length so that no two rows are alike, is repeated on the device. Gains are 1.
inline void randomise(Model& model) {
    DeviceVector& params = model.params;
    std::vector<float> run(std::min<int64_t>(params.size(), 1000003));
    uint64_t rng = 1337;
    for (float& value : run) value = 0.07f * (random_coin(rng) - 0.5f);
    params.write(0, run.data(), run.size());
    const size_t bytes = params.size() * size_of(params.dtype());
    for (size_t done = run.size() * size_of(params.dtype()); done < bytes; done *= 2) {
        device::copy(params.as<char>() + done, params.as<char>(), std::min(done, bytes - done));
    }
    for (const TensorSpec& tensor : model.tensors) {
        if (tensor.role != TensorRole::Gain) continue;
        params.write(tensor.offset, std::vector<float>(tensor.size(), 1.0f).data(), tensor.size());
    }
}

// What one step reads of the weights: all but the embedding tables, of which a tied head is one.
inline double weight_bytes_per_step(const Model& model) {
    const int64_t unread = model.tensors[WPE].size() + model.tensors[HEADW].size();
    return static_cast<double>((model.params.size() - unread) * size_of(model.params.dtype()));
}

}  // namespace llmc::bench
