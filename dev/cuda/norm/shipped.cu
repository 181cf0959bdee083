// The shipped norm kernels, included and not copied. They are slow to compile, so the programs share this one object.
#include "dev/cuda/norm/entries.h"
#include "llmc/layernorm.cuh"

namespace llmc::lab {

void shipped_forward(const NormForward& args, cudaStream_t stream) { cuda::norm_forward(args, stream); }
void shipped_backward(const NormBackward& args, cudaStream_t stream) { cuda::norm_backward(args, stream); }
size_t shipped_workspace(const NormBackward& args) { return cuda::norm_backward_workspace(args); }

void shipped_column_sums(const NormBackward& args, int partials, cudaStream_t stream) {
    with_dtype(args.dtype, [&](auto tag) { cuda::norm::launch_column_sums<decltype(tag)>(args, partials, stream); });
}

}  // namespace llmc::lab
