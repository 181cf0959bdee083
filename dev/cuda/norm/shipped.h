// The shipped norm kernels, compiled once for all the entries that race them.
#pragma once

#include <cuda_runtime.h>

#include "llmc/norm.h"

namespace llmc::lab {

void shipped_forward(const NormForward& args, cudaStream_t stream);
void shipped_backward(const NormBackward& args, cudaStream_t stream);
size_t shipped_workspace(const NormBackward& args);

// The last step of a backward pass: the workspace, as (partials, 3, C), is summed into dweight and dbias.
void shipped_column_sums(const NormBackward& args, int partials, cudaStream_t stream);

}  // namespace llmc::lab
