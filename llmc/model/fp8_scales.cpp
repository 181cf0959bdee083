#include "llmc/model/fp8_scales.h"

#include <algorithm>
#include <cmath>

#include "llmc/base/error.h"
#include "llmc/base/fp8.h"

namespace llmc {
namespace {

// Massive activations come on a sequence's first tokens, so a batch's first rows show them.
constexpr int64_t kMeasuredRows = 1024;
// For other text, and for what training changes. With e4m3 simulated in PyTorch on SmolLM2-135M-Instruct, this and the
// next two gave a KL divergence from fp32 of 0.023, against 0.045 with no scales.
constexpr float kHeadroom = 4;
// A scale brings the typical value to between 2^-3 and twice that. It goes no higher, to leave the most room above.
// Values too small to be normal then add 3% to the variance of rounding, and at kLeastTypical about 45%.
constexpr int kTypicalExponent = -3;
constexpr float kLeastTypical = 0x1p-5f;

struct Range {
    float largest = 0;  // the absolute maximum (amax)
    float typical = 0;  // the median of the rows' root mean squares

    bool fits(float scale) const {
        return largest * scale * kHeadroom <= e4m3::kLargest && typical * scale >= kLeastTypical;
    }
};

Range range_of(const void* input, int64_t rows, int64_t columns) {
    const DType dtype = device::info().precision;
    const size_t row_bytes = columns * size_of(dtype);
    std::vector<char> stored(rows * row_bytes);
    device::download(stored.data(), input, stored.size());
    std::vector<float> row(columns), sizes(rows);
    Range range;
    for (int64_t n = 0; n < rows; n++) {
        convert(row.data(), DType::FP32, &stored[n * row_bytes], dtype, columns);
        float squares = 0;
        for (const float value : row)
            squares += value * value, range.largest = std::max(range.largest, std::abs(value));
        if (!std::isfinite(squares)) return {};  // which fits no scale
        sizes[n] = std::sqrt(squares / static_cast<float>(columns));
    }
    std::nth_element(sizes.begin(), sizes.begin() + rows / 2, sizes.end());
    range.typical = sizes[rows / 2];
    return range;
}

// Fp8Scales::mlp, from the ranges of the MLP's input and of its activation.
float mlp_scale(const Range& input, const Range& act, Activation activation) {
    if (!input.fits(1) || act.typical < 0x1p-40f) return 0;
    const float fixed = fp8_scale_of(activation);
    const float own =
        is_invertible(activation) ? 1 : std::ldexp(1.0f, kTypicalExponent - std::ilogb(act.typical * fixed));
    return act.fits(own * fixed) ? own : 0;
}

}  // namespace

std::vector<Fp8Scales> measure_fp8_scales(Runner& runner, const ModelConfig& config, const int* inputs,
                                          const int* positions) {
    const TensorTable table = tensor_table(config);
    const int64_t rows = std::min(kMeasuredRows, int64_t{runner.plan().B} * runner.plan().T);
    std::vector<std::array<Range, NUM_TENSORS>> ranges(config.num_layers);
    runner.visit_matrix_inputs(inputs, positions, [&](int layer, TensorId id, const void* input) {
        ranges[layer][id] = range_of(input, rows, table[id].cols);
    });
    std::vector<Fp8Scales> scales;
    scales.reserve(ranges.size());
    for (const auto& of : ranges)
        scales.push_back({of[QKVW].fits(1), of[ATTPROJW].fits(1), mlp_scale(of[FCW], of[FCPROJW], config.activation)});
    return scales;
}

std::string left_out_of_fp8(const std::vector<Fp8Scales>& scales, Fp8Scope scope) {
    std::string text;
    const auto list = [&](const char* part, auto is_left_out) {
        std::string layers;
        int count = 0;
        for (size_t l = 0; l < scales.size(); l++) {
            if (is_left_out(scales[l])) layers += format(count++ == 0 ? "%zu" : ", %zu", l);
        }
        if (count > 0)
            text += format("%s%s of layer%s %s", text.empty() ? "" : "; ", part, count > 1 ? "s" : "", layers.c_str());
    };
    list("QKV", [](const Fp8Scales& block) { return !block.qkv; });
    list("attention's projection", [&](const Fp8Scales& block) { return scope == Fp8Scope::All && !block.attproj; });
    list("the MLP", [](const Fp8Scales& block) { return block.mlp == 0; });
    return text;
}

}  // namespace llmc
