// The norm ops of ops.h: the functions of llmc/layernorm.cuh, on the trainer's stream and scratch memory.
#define LLMC_NORM_FLOATX_ONLY
#include "llmc/cuda/common/runtime.h"
#include "llmc/layernorm.cuh"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

// The profile is told how many elements each op reads and writes, from which it reports bandwidth.

void layernorm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm", 2 * N * C);
    cuda::layernorm_forward(out, stats.mean, stats.rstd, inp, norm.weight, norm.bias, N, C, cuda::stream(),
                            {norm.spec, norm.e4m3_out});
}

void fused_residual_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                            const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("add + norm", 4 * N * C);
    cuda::fused_residual_forward(sum, out, stats.mean, stats.rstd, inp, residual, norm.weight, norm.bias, N, C,
                                 cuda::stream(), {norm.spec, norm.e4m3_out});
}

void layernorm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm again", 2 * N * C);
    cuda::layernorm_forward(out, stats.mean, stats.rstd, inp, norm.weight, norm.bias, N, C, cuda::stream(),
                            {norm.spec, norm.e4m3_out, /*reuse_statistics=*/true});
}

void layernorm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                        const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                        int C, Fp8Out<e5m2> dinp8) {
    profile::mark_pass("norm backward", (dresidual ? 4 : 3) * N * C);
    void* scratch = cuda::scratch(cuda::layernorm_backward_scratch(N, C));
    cuda::layernorm_backward(
        dinp, dweight, dbias, scratch, dout, inp, norm.weight, stats.mean, stats.rstd, N, C, cuda::stream(),
        {norm.spec.kind, dresidual, dinp_sum, dinp8, cuda::reliable_sms(cuda::device_limits().sm_count)});
}

}  // namespace llmc
