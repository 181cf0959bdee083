// The norm ops of ops.h, for floatX.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/layernorm/launchers.cuh"
#include "llmc/ops/norm_arguments.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

// Templates, so that only builds in bf16 compile the FP8 kernels.
template <class E>
void forward(const NormForward& a, bool e4m3_out) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (e4m3_out) return cuda::norm::forward_to_e4m3<E>(a, cuda::stream());
    }
    cuda::norm::forward<E>(a, cuda::stream());
}

template <class E>
void backward(const NormBackward& a, Fp8Out<e5m2> dinp8) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (dinp8.data) return cuda::norm::backward_with_e5m2<E>(a, dinp8, cuda::stream());
    }
    cuda::norm::backward<E>(a, cuda::stream());
}

}  // namespace

void layernorm_forward(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm", 2 * N * C);
    forward<floatX>(forward_arguments(out, stats, inp, norm, N, C), norm.e4m3_out);
}

void fused_residual_forward(floatX* sum, floatX* out, NormStats stats, const floatX* inp, const floatX* residual,
                            const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("add + norm", 4 * N * C);
    NormForward a = forward_arguments(out, stats, inp, norm, N, C);
    a.residual = residual;
    a.sum = sum;
    forward<floatX>(a, norm.e4m3_out);
}

void layernorm_recompute(floatX* out, NormStats stats, const floatX* inp, const NormWeights& norm, int64_t N, int C) {
    profile::mark_pass("norm again", 2 * N * C);
    NormForward a = forward_arguments(out, stats, inp, norm, N, C);
    a.reuse_statistics = true;
    forward<floatX>(a, norm.e4m3_out);
}

void layernorm_backward(floatX* dinp, float* dweight, float* dbias, float* dinp_sum, const floatX* dout,
                        const floatX* dresidual, const floatX* inp, NormStats stats, const NormWeights& norm, int64_t N,
                        int C, Fp8Out<e5m2> dinp8) {
    profile::mark_pass("norm backward", (dresidual ? 4 : 3) * N * C);
    NormBackward a = backward_arguments(dinp, dweight, dbias, dinp_sum, dout, dresidual, inp, stats, norm, N, C);
    a.workspace = cuda::scratch(cuda::norm::workspace_bytes(a, cuda::norm::current_limits()));
    backward<floatX>(a, dinp8);
}

}  // namespace llmc
