// The embedding ops and dropout, for floatX.
#include "llmc/cuda/common/runtime.h"
#include "llmc/dropout.cuh"
#include "llmc/encoder.cuh"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

void encoder_forward(floatX* out, const int* tokens, const int* positions, const floatX* wte, const floatX* wpe, int B,
                     int T, int C) {
    profile::mark_pass("embedding", int64_t{2} * B * T * C);
    cuda::encoder_forward(out, tokens, positions, wte, wpe, B, T, C, cuda::stream());
}

void encoder_backward(float* dwte, float* dwpe, const floatX* dout, const int* tokens, int B, int T, int C, int) {
    profile::mark_pass("embedding backward", int64_t{B} * T * C);
    void* workspace = cuda::scratch(cuda::encoder_backward_workspace(int64_t{B} * T, C));
    cuda::encoder_backward(dwte, dwpe, dout, tokens, B, T, C, workspace, cuda::stream());
}

void dropout(floatX* out, float* dbias, const floatX* inp, const DropoutMask& mask, int64_t N, int C) {
    profile::mark_pass("dropout", 2 * N * C);
    cuda::dropout(out, dbias, inp, mask, N, C, cuda::scratch(cuda::column_sums_workspace(N, C)), cuda::stream());
}

}  // namespace llmc
