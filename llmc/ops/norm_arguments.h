// The norm ops of ops.h as the arguments that every back end's norm family takes.
#pragma once

#include "llmc/norm.h"
#include "llmc/ops.h"

namespace llmc {

template <class Args>
Args dense_norm_arguments(NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    Args args;
    args.kind = norm.spec.kind;
    args.dtype = args.param_dtype = dtype_of<floatX>;
    args.C = C;
    args.layout = RowLayout::dense(N, C);
    args.inp = inp;
    args.weight = norm.weight;
    args.mean = stats.mean;
    args.rstd = stats.rstd;
    return args;
}

inline NormForward forward_arguments(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm,
                                     int64_t N, int C) {
    auto args = dense_norm_arguments<NormForward>(stats, inp, norm, N, C);
    args.eps = norm.spec.eps;
    args.bias = norm.bias;
    args.out = out;
    return args;
}

// All but the workspace.
inline NormBackward backward_arguments(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                                       const floatX* dresidual, const floatX* inp, NormStats stats,
                                       const NormWeights& norm, int64_t N, int C) {
    auto args = dense_norm_arguments<NormBackward>(stats, inp, norm, N, C);
    args.dout = dout;
    args.dresidual = dresidual;
    args.dinp = dinp;
    args.dweight = dweight;
    args.dbias = dbias;
    args.dinp_sum = dinp_sum;
    args.accumulate = true;
    return args;
}

}  // namespace llmc
