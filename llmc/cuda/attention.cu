// The attention ops for floatX.
#include "llmc/attention.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/ops/fp8.h"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

cuda::AttentionKernels best_kernels() {
    const bool exact = dtype_of<floatX> == DType::FP32 && !cuda::tf32_allowed();
    return exact ? cuda::AttentionKernels::Simt : cuda::AttentionKernels::Sm90;
}

}  // namespace

void rope_forward(floatX* qkv, const float* table, const int* positions, const Heads& heads, int B, int T) {
    profile::mark_pass("rotary positions", int64_t{2} * B * T * (heads.NH + heads.NKV) * heads.HS);
    cuda::rope(qkv, table, positions, heads, B, T, 1.0f, cuda::stream());
}

void attention_forward(floatX* out, float* lse, const floatX* qkv, const Heads& heads, int B, int T) {
    profile::mark_attention("attention", 2, heads, B, T);
    cuda::attention_forward<floatX>({qkv, out, lse, heads, B, T}, best_kernels(), cuda::stream());
}

void attention_backward(floatX* dqkv, float* dbias, const floatX* dout, const floatX* qkv, const floatX* out,
                        const float* lse, const float* rope_table, const Heads& heads, int B, int T,
                        Fp8Out<e5m2> dqkv8) {
    profile::mark_attention("attention backward", 5, heads, B, T);
    cuda::Attention<floatX> job(qkv, const_cast<floatX*>(out), const_cast<float*>(lse), heads, B, T);
    job.dout = dout;
    job.dqkv = dqkv;
    void* workspace = cuda::scratch(cuda::AttentionWorkspace(heads, B, T).bytes);
    const bool in_fp8 =
        cuda::attention_backward(job, dbias, rope_table, best_kernels(), workspace, cuda::stream(), dqkv8);
    if (dqkv8.data && !in_fp8) cast_gradient(dqkv8, dqkv, int64_t{B} * T * heads.qkv_width());
}

}  // namespace llmc
