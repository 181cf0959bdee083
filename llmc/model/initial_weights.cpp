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

}  // namespace

void initialize_weights(Model& model, uint32_t seed) {
    const ModelConfig& config = model.config;
    const float residual_deviation = kDeviation * (1.0f / std::sqrt(2.0f * static_cast<float>(config.num_layers)));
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
            } else {
                const float deviation = tensor.role == TensorRole::ResidualMatrix ? residual_deviation : kDeviation;
                fill_normal(values.data(), count, deviation, rng, threaded_normals);
            }
            model.params.write(tensor.offset + layer * tensor.layer_size(), values.data(), count);
        }
    }
}

}  // namespace llmc
