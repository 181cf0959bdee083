// The ops that FP8 training adds to ops.h. Wherever FP8 is used, B * T and every width are multiples of 16, pointers of
// 16 bytes, and all scales but the weights' are powers of two. A floatX array that "holds e4m3" has it in its first
// half. It is unscaled, unless it is the output of an activation: that is multiplied by its traits' scale, and by its
// layer's act_scale. GEMMs in FP8 keep fewer bits of their sums than fp32 has: about 14, on Hopper.
#pragma once

#include <string>

#include "llmc/ops.h"

namespace llmc {

// Why this back end and device cannot train in FP8; empty if they can.
std::string why_no_fp8();

inline constexpr int kUnscaleStride = 4;  // between the layers' unscales: cuBLASLt wants each on 16 bytes

// For each of `layers` matrices (OC,C): rounded = to_fp8(weights / unscale), and its transpose, so that a weight is
// about rounded * unscale. The largest weight sets each matrix's unscale, which is its dequantisation scale.
// That is a power of two, times *dither if that is given: a factor on the device, from 1 to 2, that bf16 holds exactly.
void round_to_e4m3(e4m3* rounded, e4m3* transposed, float* unscales, const floatX* weights, int layers, int OC, int C,
                   const float* dither = nullptr);

// For a gradient whose own op cannot write FP8.
void cast_gradient(Fp8Out<e5m2> to, const floatX* from, int64_t count);

}  // namespace llmc
