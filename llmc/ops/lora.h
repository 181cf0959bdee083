// The ops that LoRA adds to ops.h, under the same rules. An `adapter` is laid out as its LoraShape says.
#pragma once

#include "llmc/device.h"
#include "llmc/ops.h"
#include "llmc/ops/lora_shape.h"

namespace llmc {

// out (rows,C) = weight + scale * b (rows,rank) * a (rank,C); out may be weight. Element i is rounded with
// round_stochastically(seed, first + i): early in a run most of the update is below bf16's last bit, and rounding to
// nearest would drop it. Where the update is zero, the weight stays as it is.
void add_low_rank(floatX* out, const floatX* weight, const floatX* b, const floatX* a, int rows, int C, int rank,
                  float scale, uint32_t seed, int64_t first = 0);
// dense (OC,R) = scale * the block-diagonal matrix of the Bs.
void expand_lora_b(floatX* dense, const floatX* adapter, const LoraShape& shape);
// Its backward pass: the Bs of dadapter = scale * their blocks of ddense (OC,R), added to what is there if
// `accumulate`.
void expand_lora_b_backward(float* dadapter, const float* ddense, const LoraShape& shape, bool accumulate);

// merged (OC,C) = the weight with its adapter added; merged may be weight.
inline void lora_merge(floatX* merged, const floatX* weight, const floatX* adapter, const LoraShape& shape,
                       uint32_t seed) {
    int64_t done = 0;
    const auto copy_up_to = [&](int64_t end) {
        if (merged != weight && end > done) device::copy(merged + done, weight + done, (end - done) * sizeof(floatX));
    };
    for (int p = 0; p < shape.parts; p++) {
        const auto [first_row, rows] = shape.part[p];
        const int64_t first = int64_t{first_row} * shape.C;
        copy_up_to(first);
        add_low_rank(merged + first, weight + first, adapter + shape.b_offset(p), adapter + shape.a_offset(p), rows,
                     shape.C, shape.rank, shape.scale, seed, first);
        done = first + int64_t{rows} * shape.C;
    }
    copy_up_to(int64_t{shape.OC} * shape.C);
}

// All overwritten.
struct LoraSpare {
    floatX* narrow;  // (N,R)
    floatX* dense;   // (OC,R)
    float* ddense;   // (OC,R)
};

// lora_backward with fewer passes over its operands. False, with nothing done, if the back end has no such kernel. One
// that has FP8 takes every layer that is in FP8.
bool fused_lora_backward(float* dadapter, const floatX* dout, const floatX* inp, const floatX* adapter,
                         const LoraShape& shape, int64_t N, bool accumulate, const Fp8Layer& fp8);

// The adapter's gradient for y = x (W + B A)^T, given dout (N,OC) and inp (N,C). The gradient of W is never formed:
// these four GEMMs each have R, which is tens, where that one has thousands. If the layer is in FP8, `inp` holds e4m3
// and fp8.dout is read; the adapter itself is never rounded to FP8.
inline void lora_backward(float* dadapter, const floatX* dout, const floatX* inp, const floatX* adapter,
                          const LoraShape& shape, const LoraSpare& spare, int64_t N, bool accumulate,
                          const Fp8Layer& fp8 = {}) {
    if (fused_lora_backward(dadapter, dout, inp, adapter, shape, N, accumulate, fp8)) return;
    const int C = shape.C, OC = shape.OC, R = shape.width();
    matmul_forward(spare.narrow, inp, {adapter, nullptr, R, C, {}}, N);         // x A^T
    matmul_backward_weight(spare.ddense, dout, spare.narrow, N, R, OC, false);  // dB = dy^T (x A^T)
    expand_lora_b_backward(dadapter, spare.ddense, shape, accumulate);
    expand_lora_b(spare.dense, adapter, shape);
    matmul_backward_input(spare.narrow, dout, {spare.dense, nullptr, OC, R, {}}, N);  // dy B
    matmul_backward_weight(dadapter, spare.narrow, inp, N, C, R, accumulate);         // dA = (dy B)^T x
}

}  // namespace llmc
