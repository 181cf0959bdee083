// Fills in norm.h's arguments for the usual call: dense (N,C) tensors, with parameters of the same type.
#pragma once

#include "llmc/ops/types.h"

namespace llmc {

template <class Args, class T>
Args dense_norm_arguments(NormKind kind, const T* inp, const T* weight, int64_t N, int C) {
    Args args;
    args.kind = kind;
    args.dtype = args.param_dtype = dtype_of<T>;
    args.C = C;
    args.layout = RowLayout::dense(N, C);
    args.inp = inp;
    args.weight = weight;
    return args;
}

template <class T>
NormForward forward_arguments(NormSpec spec, T* out, float* mean, float* rstd, const T* inp, const T* weight,
                              const T* bias, int64_t N, int C) {
    auto args = dense_norm_arguments<NormForward>(spec.kind, inp, weight, N, C);
    args.eps = spec.eps;
    args.bias = bias;
    args.out = out;
    args.mean = mean;
    args.rstd = rstd;
    return args;
}

// The column sums are fp32, and are added to. The workspace is left to the caller.
template <class T>
NormBackward backward_arguments(NormKind kind, T* dinp, float* dweight, float* dbias, const T* dout, const T* inp,
                                const T* weight, const float* mean, const float* rstd, int64_t N, int C) {
    auto args = dense_norm_arguments<NormBackward>(kind, inp, weight, N, C);
    args.dout = dout;
    args.mean = mean;
    args.rstd = rstd;
    args.dinp = dinp;
    args.dweight = dweight;
    args.dbias = dbias;
    args.accumulate = true;
    return args;
}

}  // namespace llmc
