// The norms of ops.h, as calls to the CPU family.
#include "llmc/cpu/norm.h"
#include "llmc/cpu/threads.h"
#include "llmc/ops.h"
#include "llmc/profile.h"

namespace llmc {
namespace {

NormForward forward_arguments(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N,
                              int C) {
    NormForward args;
    args.kind = norm.spec.kind;
    args.eps = norm.spec.eps;
    args.dtype = args.param_dtype = dtype_of<floatX>;
    args.C = C;
    args.layout = RowLayout::dense(N, C);
    args.inp = inp;
    args.weight = norm.weight;
    args.bias = norm.bias;
    args.out = out;
    args.mean = stats.mean;
    args.rstd = stats.rstd;
    return args;
}

}  // namespace

void norm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm", 2 * N * C);
    cpu::norm_forward(forward_arguments(out, stats, inp, norm, N, C));
}

void residual_norm_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                           const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("add + norm", 4 * N * C);
    NormForward args = forward_arguments(out, stats, inp, norm, N, C);
    args.residual = residual;
    args.sum = sum;
    cpu::norm_forward(args);
}

void norm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm again", 2 * N * C);
    NormForward args = forward_arguments(out, stats, inp, norm, N, C);
    args.reuse_statistics = true;
    cpu::norm_forward(args);
}

void norm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                   const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                   int C, Fp8Out<e5m2>) {
    profile::mark_pass("norm backward", (dresidual ? 4 : 3) * N * C);
    NormBackward args;
    args.kind = norm.spec.kind;
    args.dtype = args.param_dtype = dtype_of<floatX>;
    args.C = C;
    args.layout = RowLayout::dense(N, C);
    args.dout = dout;
    args.inp = inp;
    args.weight = norm.weight;
    args.mean = stats.mean;
    args.rstd = stats.rstd;
    args.dresidual = dresidual;
    args.dinp = dinp;
    args.dweight = dweight;
    args.dbias = dbias;
    args.dinp_sum = dinp_sum;
    args.accumulate = true;
    args.workspace = cpu::thread_scratch(cpu::norm_backward_workspace(args));  // the kernels ask for none themselves
    cpu::norm_backward(args);
}

}  // namespace llmc
