// The arguments of the LayerNorm and RMSNorm family, the same for the GPU (layernorm.cuh) and the CPU (cpu/norm.h).
// A tensor is N = layout.count() rows of C elements. Inputs may be strided; outputs are dense. Null means absent.
//
// One order of rounding holds on every path:
//   x   = round(inp + residual), which is what `sum` receives
//   x^  = (x - mean) * rstd, with the mean first and the variance from centred squares, all in fp32
//   out = round(rope((x^ * weight + bias) * scale)), rounded once
#pragma once

#include "llmc/base/dtype.h"
#include "llmc/base/rows.h"

namespace llmc {

enum class NormKind { Layer, Rms };  // Rms takes the mean as 0 and neither reads nor writes `mean`

// Rotates the pair (i, i + C/2) of each row by its position's angle i. C must be even.
struct NormRope {
    const float* table = nullptr;    // (positions, C): the C/2 cosines, then the C/2 sines
    const int* positions = nullptr;  // one per token; null: the token's index
    int64_t rows_per_token = 1;      // the heads: row n belongs to token n / rows_per_token
};

struct NormForward {
    NormKind kind = NormKind::Layer;
    DType dtype = DType::FP32;        // of inp, residual, sum and out
    DType param_dtype = DType::FP32;  // of weight and bias: dtype or FP32
    int64_t C = 0;
    float eps = 1e-5f;
    float scale = 1.0f;

    const void* inp = nullptr;
    RowLayout layout;
    const void* residual = nullptr;  // dense
    const void* weight = nullptr;    // (C)
    const void* bias = nullptr;      // (C)
    NormRope rope;

    void* out = nullptr;  // may be a dense inp
    void* sum = nullptr;  // only with residual; may be residual or a dense inp, but not out
    float* mean = nullptr;
    float* rstd = nullptr;
    bool reuse_statistics = false;  // read mean and rstd instead of computing them: the same bits in out
};

// The gradients of out = (x^ * weight + bias) * scale. Column sums are taken in a fixed order.
struct NormBackward {
    NormKind kind = NormKind::Layer;
    DType dtype = DType::FP32;        // of dout, inp, dresidual and dinp
    DType param_dtype = DType::FP32;  // of weight: dtype or FP32
    DType grad_dtype = DType::FP32;   // of dweight, dbias and dinp_sum: dtype or FP32
    int64_t C = 0;
    float scale = 1.0f;

    const void* dout = nullptr;  // dense
    const void* inp = nullptr;   // x, which is `sum` if the forward pass added a residual
    RowLayout layout;
    const void* weight = nullptr;
    const float* mean = nullptr;
    const float* rstd = nullptr;
    const void* dresidual = nullptr;  // dense; added to dinp before it is rounded

    void* dinp = nullptr;  // may be dresidual or dout
    void* dweight = nullptr;
    void* dbias = nullptr;
    void* dinp_sum = nullptr;  // (C) column sums of dinp: the bias gradient of the projection that fed this norm
    bool accumulate = false;   // add to the three column sums instead of overwriting them

    void* workspace = nullptr;  // the back end's norm_backward_workspace(*this) bytes, aligned to 16
};

}  // namespace llmc
