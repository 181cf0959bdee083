// Where a branch (attention or the MLP) joins the residual stream: its output projection, dropout and the add.
// Which kernel does the add, and which sums the bias's gradient, depends on the back end and on dropout. These few
// compositions of ops.h's ops decide that, so that train_gpt2.cu need not.
#pragma once

#include "llmc/ops/dropout.h"
#include "llmc/ops/fp8.h"

namespace llmc {

struct Branch {
    const Linear& projection;
    DropoutMask dropout;
    floatX* spare;           // (N,C), overwritten
    float* dbias = nullptr;  // (C), for the backward pass
};

// The stream, (N,C). If `branch` is set, then sum = before + branch is still to be added: the next norm does that as it
// reads its input, which saves a pass over memory. In decoding the projection waits too, since all three may be one op.
struct Residual {
    floatX* sum;
    const floatX *before = nullptr, *branch = nullptr;
    const Linear* projection = nullptr;  // if set, `branch` is still its input
    floatX* spare = nullptr;             // and this is room for its output
};

// sum = before + dropout(inp * weight^T + bias). Hand the result to layernorm_forward before anything reads `sum`.
inline Residual residual_forward(floatX* sum, const floatX* before, const floatX* inp, const Branch& branch,
                                 int64_t N) {
    const bool drops = branch.dropout.rate > 0;
    if (branch.projection.read_only) return {sum, before, inp, &branch.projection, branch.spare};
    if (!drops && matmul_residual_forward(sum, inp, before, branch.projection, N)) return {sum};
    matmul_forward(branch.spare, inp, branch.projection, N);
    if (drops) dropout(branch.spare, nullptr, branch.spare, branch.dropout, N, branch.projection.OC);
    return {sum, before, branch.spare};
}

inline void layernorm_forward(floatX* out, NormStats stats, const Residual& x, const NormWeights& norm, int64_t N,
                              int C) {
    const floatX* branch = x.branch;
    if (x.projection) {
        if (matmul_residual_norm_forward(x.sum, out, x.branch, x.before, *x.projection, norm, N)) return;
        branch = matmul_residual_forward(x.sum, x.branch, x.before, *x.projection, N) ? nullptr : x.spare;
        if (branch) matmul_forward(x.spare, x.branch, *x.projection, N);
    }
    if (branch == nullptr) return layernorm_forward(out, stats, x.sum, norm, N, C);
    fused_residual_forward(x.sum, out, stats, branch, x.before, norm, N, C);
}

// For a norm whose input `joined` was the last to add to; null for the first norm. Without dropout, dinp is that
// branch's gradient too, so the norm also sums its columns for the bias, and makes any FP8 copy, while it holds the
// rows.
inline void layernorm_backward(floatX* dinp, float* dweight, float* dbias, const floatX* dout, const floatX* dresidual,
                               const floatX* inp, NormStats stats, const NormWeights& norm, const Branch* joined,
                               int64_t N, int C) {
    const bool same = joined != nullptr && joined->dropout.rate == 0;
    layernorm_backward(dinp, dweight, dbias, same ? joined->dbias : nullptr, dout, dresidual, inp, stats, norm, N, C,
                       same ? joined->projection.fp8.dout : Fp8Out<e5m2>{});
}

// The gradient of the branch's projection, (N,C), given the stream's from that call.
inline const floatX* residual_backward(const floatX* dresidual, const Branch& branch, int64_t N) {
    if (branch.dropout.rate == 0) return dresidual;
    const Linear& projection = branch.projection;
    dropout(branch.spare, branch.dbias, dresidual, branch.dropout, N, projection.OC);
    if (projection.fp8.weight) cast_gradient(projection.fp8.dout, branch.spare, N * projection.OC);
    return branch.spare;
}

}  // namespace llmc
