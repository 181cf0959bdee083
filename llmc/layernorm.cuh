// LayerNorm and RMSNorm on the GPU, forward and backward, in fp32, bf16 and fp16. norm.h describes the arguments.
// Calls go to the current device, allocate nothing, can be recorded in a graph, and throw Error on bad arguments.
//
//   layernorm/plan.h           which kernel, in which launch shape: a pure host function
//   layernorm/row_team.cuh     sums over the threads that share a row
//   layernorm/row_math.cuh     the arithmetic, which every kernel shares
//   layernorm/forward.cuh      the row in registers
//   layernorm/few_rows.cuh     the same for decoding, where latency counts
//   layernorm/backward.cuh     one sweep by persistent blocks, and then column_sums.cuh
//   layernorm/general.cuh      any width and alignment, and RoPE
//   layernorm/launchers.cuh    include this instead to compile one type alone
#pragma once

#include "llmc/cuda/layernorm/launchers.cuh"

namespace llmc::cuda {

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

}  // namespace llmc::cuda
