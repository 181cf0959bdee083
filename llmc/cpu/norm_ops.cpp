// The norms of ops.h, as calls to the CPU family.
#include "llmc/cpu/norm.h"
#include "llmc/cpu/threads.h"
#include "llmc/ops.h"
#include "llmc/ops/norm_arguments.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

NormForward arguments(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    return forward_arguments(norm.spec, out, stats.mean, stats.rstd, inp, norm.weight, norm.bias, N, C);
}

}  // namespace

void layernorm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm", 2 * N * C);
    cpu::norm_forward(arguments(out, stats, inp, norm, N, C));
}

void fused_residual_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                            const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("add + norm", 4 * N * C);
    NormForward args = arguments(out, stats, inp, norm, N, C);
    args.residual = residual;
    args.sum = sum;
    cpu::norm_forward(args);
}

void layernorm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm again", 2 * N * C);
    NormForward args = arguments(out, stats, inp, norm, N, C);
    args.reuse_statistics = true;
    cpu::norm_forward(args);
}

void layernorm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                        const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                        int C, Fp8Out<e5m2>) {
    profile::mark_pass("norm backward", (dresidual ? 4 : 3) * N * C);
    NormBackward args =
        backward_arguments(norm.spec.kind, dinp, dweight, dbias, dout, inp, norm.weight, stats.mean, stats.rstd, N, C);
    args.dresidual = dresidual;
    args.dinp_sum = dinp_sum;
    args.workspace = cpu::thread_scratch(cpu::norm_backward_workspace(args));  // the kernels ask for none themselves
    cpu::norm_backward(args);
}

}  // namespace llmc
