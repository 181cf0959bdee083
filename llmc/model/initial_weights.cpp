#include "llmc/model/initial_weights.h"

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

#include "llmc/base/rand.h"

namespace llmc {
namespace {

constexpr float kDeviation = 0.02f;

// The draws must be made in order, but most of the time goes on the logarithms and sines, which need not be.
void threaded_normals(float* values, int64_t groups, float deviation) {
    constexpr int64_t kMinShare = 4096;
    const int64_t share = std::max(kMinShare, ceil_div(groups, std::max(1u, std::thread::hardware_concurrency())));
    std::vector<std::future<void>> helpers;
    for (int64_t first = share; first < groups; first += share) {
        helpers.push_back(std::async(std::launch::async, uniforms_to_normals, values + first * kNormalGroup,
                                     std::min(share, groups - first), deviation));
    }
    uniforms_to_normals(values, std::min(share, groups), deviation);
    for (auto& helper : helpers) helper.get();
}

float gpt2_deviation(const ModelConfig& config, const TensorSpec& tensor) {
    if (tensor.role != TensorRole::ResidualMatrix) return kDeviation;
    return kDeviation * (1.0f / std::sqrt(2.0f * static_cast<float>(config.num_layers)));
}

// With zero projections each block starts as the identity, and with a tiny head every token as equally likely. The
// other matrices keep the size of their input, but for the MLP's, whose activation would otherwise enlarge it.
float modern_deviation(const ModelConfig& config, const TensorSpec& tensor) {
    const float keeps_size = 1.0f / std::sqrt(static_cast<float>(tensor.cols));
    switch (tensor.role) {
        case TensorRole::Vocabulary:
            if (tensor.id == HEADW) return 0.001f;
            if (tensor.id == VALUEW) return keeps_size;
            [[fallthrough]];
        case TensorRole::Positions: return config.tied_head ? kDeviation : 1.0f;
        case TensorRole::Matrix:
            return tensor.id != FCW ? keeps_size : keeps_size * (is_gated(config.activation) ? 0.6f : 0.4f);
        case TensorRole::ResidualMatrix:
        case TensorRole::Gain:
        case TensorRole::Bias: break;
    }
    return 0;
}

float deviation_of(InitScheme scheme, const ModelConfig& config, const TensorSpec& tensor) {
    switch (scheme) {
        case InitScheme::Gpt2: break;
        case InitScheme::Modern: return modern_deviation(config, tensor);
    }
    return gpt2_deviation(config, tensor);
}

// Each tensor is filled by copies on the device, which takes no time where eight billion draws would take a minute.
void repeat_draws(Model& model, uint32_t seed, InitScheme scheme) {
    constexpr int64_t kMaxDraws = 4'194'301;  // a prime, so that rows do not repeat
    const ModelConfig& config = model.config;
    const DType dtype = model.params.dtype();
    const auto bytes = static_cast<int64_t>(size_of(dtype));
    Mt19937 rng(seed);
    for (const TensorSpec& tensor : tensor_table(config)) {
        if (tensor.layers == 0 || tensor.role == TensorRole::Bias) continue;
        std::vector<float> values(std::min(kMaxDraws, tensor.size()), 1.0f);
        DeviceVector drawn(dtype, static_cast<int64_t>(values.size()));
        if (tensor.role != TensorRole::Gain)
            fill_normal(values.data(), drawn.size(), deviation_of(scheme, config, tensor), rng, threaded_normals);
        drawn.write(0, values.data(), drawn.size());

        const TensorSpec& held = model.tensors[tensor.id];
        const DeviceVector matrix(dtype, held.layers == 0 ? tensor.layer_size() : 0);  // on its way to being packed
        const int64_t count = (tensor.role == TensorRole::Vocabulary ? config.vocab_size : tensor.rows) * tensor.cols;
        for (int layer = 0; layer < tensor.layers; layer++) {
            char* const to = matrix.empty()
                                 ? model.params.as<char>() + (held.offset + layer * held.layer_size()) * bytes
                                 : matrix.as<char>();
            for (int64_t done = 0, piece = 0; done < count; done += piece) {
                const int64_t from = (layer * count + done) % drawn.size();
                piece = std::min(count - done, drawn.size() - from);
                device::copy(to + done * bytes, drawn.as<char>() + from * bytes, piece * bytes);
            }
            if (!matrix.empty()) model.pack(model.lora.frozen_format, tensor.id, layer, matrix);
        }
    }
}

}  // namespace

void initialize_weights(Model& model, uint32_t seed, InitScheme scheme) {
    const bool is_large = model.params.size() > int64_t{1} << 30;
    if (model.lora.quantised() || (model.lora.rank > 0 && is_large)) return repeat_draws(model, seed, scheme);
    const ModelConfig& config = model.config;
    Mt19937 rng(seed);
    std::vector<float> values;
    // Layer by layer, not in the order of the files: the order in which PyTorch's modules draw.
    for (int layer = 0; layer < config.num_layers; layer++) {
        for (const TensorSpec& tensor : model.tensors) {
            if (layer >= tensor.layers || tensor.role == TensorRole::Bias) continue;
            const int64_t count =
                (tensor.role == TensorRole::Vocabulary ? config.vocab_size : tensor.rows) * tensor.cols;
            if (values.size() < static_cast<size_t>(count)) values.resize(count);
            if (tensor.role == TensorRole::Gain) {
                std::fill_n(values.begin(), count, 1.0f);
            } else if (const float deviation = deviation_of(scheme, config, tensor); deviation > 0) {
                fill_normal(values.data(), count, deviation, rng, threaded_normals);
            } else {
                std::fill_n(values.begin(), count, 0.0f);
            }
            model.params.write(tensor.offset + layer * tensor.layer_size(), values.data(), count);
        }
    }
}

}  // namespace llmc
