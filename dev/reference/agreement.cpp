// See agreement.h.
#include "dev/reference/agreement.h"

#include <algorithm>

namespace llmc {
namespace {

double worse(double a, double b) { return std::isnan(a) || a > b ? a : b; }

}  // namespace

Gap matrix_gap(const float* got, const float* want, int64_t rows, int64_t cols) {
    constexpr double kTiny = 1e-60;  // keeps a reference of zeros from dividing by zero
    std::vector<double> row_squares(rows), col_squares(cols);
    double squares = kTiny, error_squares = 0, error_along = 0;
    for (int64_t r = 0, i = 0; r < rows; r++) {
        for (int64_t c = 0; c < cols; c++, i++) {
            const double value = want[i], error = got[i] - value;
            row_squares[r] += value * value;
            col_squares[c] += value * value;
            error_squares += error * error;
            error_along += error * value;
        }
        squares += row_squares[r];
    }
    Gap gap{std::sqrt(error_squares / squares), std::abs(error_along) / squares};

    const double usual = std::sqrt(squares / (rows * cols));
    std::vector<double> col_usual(cols);
    for (int64_t c = 0; c < cols; c++) col_usual[c] = std::max(usual, std::sqrt(col_squares[c] / rows));
    for (int64_t r = 0, i = 0; r < rows; r++) {
        const double row_weight = std::max(1.0, std::sqrt(row_squares[r] / cols) / usual);
        for (int64_t c = 0; c < cols; c++, i++) {
            const double size = std::abs(want[i]) + row_weight * col_usual[c];
            gap.element = worse(gap.element, std::abs(double{got[i]} - want[i]) / size);
        }
    }
    return gap;
}

Gap tensor_gap(const std::vector<float>& got, const std::vector<float>& want, const TensorSpec& tensor) {
    Gap worst;
    for (int64_t layer = 0; layer < tensor.layers; layer++) {
        const int64_t first = tensor.offset + layer * tensor.layer_size();
        const Gap gap = matrix_gap(&got[first], &want[first], tensor.rows, tensor.cols);
        worst = {worse(worst.overall, gap.overall), worse(worst.scale, gap.scale), worse(worst.element, gap.element)};
    }
    return worst;
}

Limits agreement_limits(DType precision, bool random_weights) {
    if (random_weights) {
        constexpr Gap kFp32{5e-5, 3e-5, 5e-4}, kBf16{0.03, 0.012, 0.2};
        if (precision == DType::FP32) return {{1e-5, 1e-5, 1e-4}, kFp32, kFp32, 3e-5, 2e-4};
        // fp16 has three more bits than bf16, and a GPU's quick tanh is as coarse as its rounding.
        constexpr Gap kFp16{kBf16.overall / 4, kBf16.scale / 4, kBf16.element / 4};
        if (precision == DType::FP16) return {{0.005, 0.001, 0.03}, kFp16, kFp16, 0.0025, 0.005};
        return {{0.02, 0.004, 0.12}, kBf16, kBf16, 0.01, 0.02};
    }
    // Four times PyTorch's own distance from float64, on OpenAI's 124M.
    constexpr Gap kFp32{6e-3, 1.6e-3, 0.04};
    if (precision == DType::FP32) return {{1e-5, 1e-5, 1e-4}, kFp32, kFp32, 1e-4, 1e-3};
    // Twice what rounding that model's weights and activations to bf16 does in PyTorch.
    return {{0.02, 0.004, 0.12}, {0.7, 0.2, 4}, {2, 2, 4}, 0.05, 0.1};
}

}  // namespace llmc
