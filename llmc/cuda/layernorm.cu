// The norm ops of ops.h, for floatX.
#include "llmc/cuda/runtime.h"
#include "llmc/layernorm/launchers.cuh"
#include "llmc/ops.h"
#include "llmc/profile.h"

namespace llmc {
namespace {

NormForward forward_arguments(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N,
                              int C) {
    NormForward a;
    a.kind = norm.spec.kind;
    a.eps = norm.spec.eps;
    a.dtype = a.param_dtype = dtype_of<floatX>;
    a.C = C;
    a.layout = RowLayout::dense(N, C);
    a.inp = inp;
    a.weight = norm.weight;
    a.bias = norm.bias;
    a.out = out;
    a.mean = stats.mean;
    a.rstd = stats.rstd;
    return a;
}

}  // namespace

void norm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm", 2 * N * C);
    cuda::norm::forward<floatX>(forward_arguments(out, stats, inp, norm, N, C), cuda::stream());
}

void residual_norm_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                           const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("add + norm", 4 * N * C);
    NormForward a = forward_arguments(out, stats, inp, norm, N, C);
    a.residual = residual;
    a.sum = sum;
    cuda::norm::forward<floatX>(a, cuda::stream());
}

void norm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm again", 2 * N * C);
    NormForward a = forward_arguments(out, stats, inp, norm, N, C);
    a.reuse_statistics = true;
    cuda::norm::forward<floatX>(a, cuda::stream());
}

void norm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                   const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                   int C) {
    profile::mark_pass("norm backward", (dresidual ? 4 : 3) * N * C);
    NormBackward a;
    a.kind = norm.spec.kind;
    a.dtype = a.param_dtype = dtype_of<floatX>;
    a.C = C;
    a.layout = RowLayout::dense(N, C);
    a.dout = dout;
    a.inp = inp;
    a.weight = norm.weight;
    a.mean = stats.mean;
    a.rstd = stats.rstd;
    a.dresidual = dresidual;
    a.dinp = dinp;
    a.dweight = dweight;
    a.dbias = dbias;
    a.dinp_sum = dinp_sum;
    a.accumulate = true;
    a.workspace = cuda::scratch(cuda::norm::workspace_bytes(a, cuda::norm::current_limits()));
    cuda::norm::backward<floatX>(a, cuda::stream());
}

}  // namespace llmc
