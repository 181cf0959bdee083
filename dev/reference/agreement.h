// How far a tensor is from PyTorch's, and how far it may be. docs/testing.md gives the reasons for the limits.
#pragma once

#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// Three views of the error, since each hides what another shows. All are NaN if any element is.
struct Gap {
    double overall = 0;  // the L2 norm of the difference, over that of the reference
    double scale = 0;    // how far the best-fitting multiple of the reference is from 1
    double element = 0;  // the worst one, over its own size plus what is usual in its row and its column

    bool within(const Gap& limit) const {
        return overall <= limit.overall && scale <= limit.scale && element <= limit.element;
    }
};

Gap matrix_gap(const float* got, const float* want, int64_t rows, int64_t cols);
// The worst of a tensor's layers. Both vectors are in the order of the tensor table.
Gap tensor_gap(const std::vector<float>& got, const std::vector<float>& want, const TensorSpec& tensor);

struct Limits {
    Gap logits, gradients, final_gain_gradient;
    double loss, later_loss;  // absolute: before the first update, and after any

    const Gap& gradient(int id) const { return id == LNFW ? final_gain_gradient : gradients; }
};

// Trained weights amplify rounding a hundredfold or more, PyTorch's own included, and so get wider limits.
Limits agreement_limits(DType precision, bool random_weights);

}  // namespace llmc
