// LayerNorm and RMSNorm on the GPU, forward and backward. Each of the N = B * T rows of C channels is normalized alone:
//
//   LayerNorm   out = (x - mean(x)) * rstd * weight + bias     rstd = 1 / sqrt(variance(x) + eps)
//   RMSNorm     out = x * rstd * weight                        rstd = 1 / sqrt(mean(x^2) + eps)
//
// That is a few operations for each element, so memory sets the speed. The kernels therefore read a row once, as x128
// packs of floatX (vectorised 128-bit accesses), keep it in registers while they sum it in fp32, and write it once.
// dev/cuda/layernorm_forward.cu gets there step by step. The shipped kernels are in llmc/cuda/layernorm:
//
//   forward.cuh       the row in registers; start here
//   few_rows.cuh      the same for decoding, where latency counts
//   backward.cuh      one persistent kernel, and then column_sums.cuh
//   general.cuh       the fallback, for any width and alignment, and RoPE
//   row_group.cuh     sums over the threads that share a row
//   row_math.cuh      the arithmetic, which every kernel shares
//   plan.h            which kernel, in which launch shape: a pure host function
//   launchers.cuh     checks the arguments, plans and launches
//
// Calls go to the current device, allocate nothing, can be recorded in a graph, and throw Error on bad arguments.
#pragma once

#include "llmc/cuda/layernorm/launchers.cuh"
#include "llmc/ops/norm_arguments.h"

namespace llmc::cuda {

// ---- On floatX, as the trainer calls them. Tensors are dense, and a null bias or dbias means that there is none.
// Rows move as x128 if C is a multiple of x128::size and every tensor is aligned to 16 bytes.

static_assert(sizeof(x128) == norm::kPackBytes);

struct NormForwardOptions {
    NormSpec spec;                  // LayerNorm or RMSNorm, and eps. RMSNorm leaves `mean` alone
    bool e4m3_out = false;          // bf16 only: `out` receives (N,C) bytes of FP8 instead, for an FP8 GEMM
    bool reuse_statistics = false;  // read mean and rstd instead of computing them, for activation checkpointing
};

struct NormBackwardOptions {
    NormKind kind = NormKind::Layer;
    const floatX* dresidual = nullptr;  // (N,C), added to dinp: the gradient that bypasses the norm. It may be dinp
    float* dinp_sum = nullptr;          // (C) += dinp's column sums: the bias gradient of the layer that fed the norm
    Fp8Out<e5m2> dinp8 = {};            // bf16 only: (N,C), an FP8 copy of dinp
    int sm_count = 0;                   // the most SMs to count on, where other kernels may hold some; 0: all
};

// sum = inp + residual and out = norm(sum), all (N,C), in one kernel. A separate add would write `sum` only for the
// norm to read it back, so fusing them moves four tensors instead of five. `sum` may be `residual`, and `out` `inp`.
inline void fused_residual_forward(floatX* sum, floatX* out, float* mean, float* rstd, const floatX* inp,
                                   const floatX* residual, const floatX* weight, const floatX* bias, int64_t N, int C,
                                   cudaStream_t stream, const NormForwardOptions& options = {}) {
    NormForward args = forward_arguments(options.spec, out, mean, rstd, inp, weight, bias, N, C);
    args.residual = residual;
    args.sum = sum;
    args.reuse_statistics = options.reuse_statistics;
    if (options.e4m3_out) return norm::forward_to_e4m3<floatX>(args, stream);
    norm::forward<floatX>(args, stream);
}

// out (N,C) = norm(inp (N,C)), with weight and bias (C). mean and rstd (N) are saved for the backward pass, or are
// null.
inline void layernorm_forward(floatX* out, float* mean, float* rstd, const floatX* inp, const floatX* weight,
                              const floatX* bias, int64_t N, int C, cudaStream_t stream,
                              const NormForwardOptions& options = {}) {
    fused_residual_forward(nullptr, out, mean, rstd, inp, nullptr, weight, bias, N, C, stream, options);
}

// In bytes, on the current device. The blocks of layernorm_backward leave their partial column sums there.
inline size_t layernorm_backward_scratch(int64_t N, int C) {
    const auto args = dense_norm_arguments<NormBackward, floatX>(NormKind::Layer, nullptr, nullptr, N, C);
    norm_check::shape(args.layout, C);
    return norm::workspace_bytes(args, norm::current_limits());
}

// With x^ = (inp - mean) * rstd and g = dout * weight:
//
//   dinp (N,C)   = rstd * (g - mean(g) - x^ * mean(g * x^)), with means along each row. RMSNorm has no mean(g)
//   dweight (C) += the column sums of dout * x^
//   dbias (C)   += the column sums of dout
//
// The parameters' gradients are fp32 and are added to, for gradient accumulation. dinp is overwritten; to add to it, as
// llm.c does, pass it as options.dresidual too. `scratch` is aligned to 16 bytes.
inline void layernorm_backward(floatX* dinp, float* dweight, float* dbias, void* scratch, const floatX* dout,
                               const floatX* inp, const floatX* weight, const float* mean, const float* rstd, int64_t N,
                               int C, cudaStream_t stream, const NormBackwardOptions& options = {}) {
    NormBackward args = backward_arguments(options.kind, dinp, dweight, dbias, dout, inp, weight, mean, rstd, N, C);
    args.dresidual = options.dresidual;
    args.dinp_sum = options.dinp_sum;
    args.workspace = scratch;
    norm::Limits limits = norm::current_limits();
    if (options.sm_count > 0) limits.sm_count = std::min(limits.sm_count, options.sm_count);
    if (options.dinp8.data) return norm::backward_with_e5m2<floatX>(args, options.dinp8, stream, limits);
    norm::backward<floatX>(args, stream, limits);
}

// ---- On fp32, bf16 or fp16, chosen at run time, with strides, a scale and RoPE. llmc/norm.h describes the arguments.
// nvcc compiles every kernel that an inline function names, called or not. Define LLMC_NORM_FLOATX_ONLY before
// including this header to leave these out, and with them the kernels of the other two types.

#ifndef LLMC_NORM_FLOATX_ONLY

inline void norm_forward(const NormForward& args, cudaStream_t stream) {
    with_dtype(args.dtype, [&](auto tag) { norm::forward<decltype(tag)>(args, stream); });
}

// In bytes. It depends on the shape, the type and the device, and on no pointer or stride.
inline size_t norm_backward_workspace(const NormBackward& args) {
    norm_check::shape(args.layout, args.C);
    return norm::workspace_bytes(args, norm::current_limits());
}

inline void norm_backward(const NormBackward& args, cudaStream_t stream) {
    with_dtype(args.dtype, [&](auto tag) { norm::backward<decltype(tag)>(args, stream); });
}

#endif

}  // namespace llmc::cuda
