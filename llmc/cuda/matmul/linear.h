// A Linear's two GEMMs with the activations, in floatX or in FP8 as the layer says.
#pragma once

#include "llmc/cuda/common/gemm.h"
#include "llmc/ops.h"

namespace llmc::cuda {

// out (N,OC) = inp (N,C) * weight (OC,C)^T + bias.
template <class Out>
Gemm forward_gemm(Out* out, const floatX* inp, const Linear& linear, int64_t N) {
    Gemm p{out,       dtype_of<Out>, {inp, false}, {linear.weight, false}, dtype_of<floatX>, N,
           linear.OC, linear.C,      linear.bias};
    if (!linear.fp8.weight) return p;
    p.a.fp8 = Fp8Format::E4M3;
    p.b = {linear.fp8.weight, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    p.alpha_beta.alpha = 1.0f / linear.fp8.inp_scale;
    return p;
}

// dinp (N,C) = dout (N,OC) * weight (OC,C). FP8 tensor cores cannot transpose, so they read a transposed copy.
inline Gemm input_gradient_gemm(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    Gemm p{dinp, dtype_of<floatX>, {dout, false}, {linear.weight, true}, dtype_of<floatX>, N, linear.C, linear.OC};
    if (!linear.fp8.weight) return p;
    p.a = {linear.fp8.dout.data, false, Fp8Format::E5M2};
    p.b = {linear.fp8.transposed, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    p.alpha_beta.alpha = 1.0f / linear.fp8.dout.scale;
    return p;
}

// ---- Inference's. Each that returns false has done nothing, and leaves the job to the GEMMs above.

bool skinny_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N);
bool skinny_logits(float* out, const floatX* inp, const Linear& linear, int64_t N);
bool skinny_activation_forward(floatX* act, const floatX* inp, const Linear& up, Activation activation, int64_t N);
// The same layer with any packed matrix unpacked, into the scratch memory.
Linear unpacked(const Linear& linear);

}  // namespace llmc::cuda
