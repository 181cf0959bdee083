// The attention ops for floatX.
#include "llmc/attention.cuh"
#include "llmc/cuda/runtime.h"
#include "llmc/ops.h"

namespace llmc {
namespace {

bool tensor_cores() { return dtype_of<floatX> != DType::FP32 || cuda::tf32_allowed(); }

}  // namespace

void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T) {
    cuda::rope(qkv, table, positions, heads, B, T, 1.0f, cuda::stream());
}

void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T) {
    cuda::attention_forward<floatX>({qkv, out, lse, heads, B, T}, tensor_cores(), cuda::stream());
}

void attention_backward(floatX* dqkv, float* dbias, const floatX* dout, const floatX* qkv, const floatX* out,
                        const float* lse, const float* rope_table, const Heads& heads, int B, int T) {
    cuda::Attention<floatX> job(qkv, const_cast<floatX*>(out), const_cast<float*>(lse), heads, B, T);
    job.dout = dout;
    job.dqkv = dqkv;
    void* workspace = cuda::scratch(cuda::attention_backward_workspace(heads, B, T));
    cuda::attention_backward(job, dbias, rope_table, tensor_cores(), workspace, cuda::stream());
}

}  // namespace llmc
