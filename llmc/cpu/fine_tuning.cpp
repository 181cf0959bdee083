// The ops of LoRA and DPO.
#include <algorithm>
#include <vector>

#include "llmc/cpu/elementwise.h"
#include "llmc/cpu/gemm.h"
#include "llmc/ops/dpo.h"
#include "llmc/ops/lora.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

void add_low_rank(floatX* out, const floatX* weight, const floatX* b, const floatX* a, int rows, int C, int rank,
                  float scale, uint32_t, int64_t) {
    profile::mark_pass("LoRA merge", int64_t{2} * rows * C);
    std::vector<float> scaled(a, a + int64_t{rank} * C);
    for (float& value : scaled) value *= scale;
    if (out != weight) parallel_rows(rows, C, [&](int64_t row) { std::copy_n(weight + row * C, C, out + row * C); });
    run_gemm({out, {b, false}, {scaled.data(), false}, rows, C, rank, nullptr, true});
}

void expand_lora_b(floatX* dense, const floatX* adapter, const LoraShape& shape) {
    const int R = shape.width();
    profile::mark_pass("LoRA's B", int64_t{2} * shape.OC * R);
    parallel_rows(shape.OC, R, [&](int64_t row) {
        for (int column = 0; column < R; column += shape.rank) {
            const int64_t place = shape.place_of(static_cast<int>(row), column);
            for (int k = 0; k < shape.rank; k++)
                dense[row * R + column + k] = place < 0 ? 0 : shape.scale * adapter[place + k];
        }
    });
}

void expand_lora_b_backward(float* dadapter, const float* ddense, const LoraShape& shape, bool accumulate) {
    const int R = shape.width();
    profile::mark_pass<float>("LoRA's B backward", int64_t{2} * shape.OC * R);
    parallel_rows(shape.OC, R, [&](int64_t row) {
        for (int column = 0; column < R; column += shape.rank) {
            const int64_t place = shape.place_of(static_cast<int>(row), column);
            for (int k = 0; k < shape.rank && place >= 0; k++)
                dadapter[place + k] =
                    shape.scale * ddense[row * R + column + k] + (accumulate ? dadapter[place + k] : 0);
        }
    });
}

bool fused_lora_backward(float*, const floatX*, const floatX*, const floatX*, const LoraShape&, int64_t, bool,
                         const Fp8Layer&) {
    return false;
}

void dpo_loss(const DpoLoss& job) {
    profile::mark({"DPO loss"});
    for (int index = 0; index < job.count; index++) job.compute_pair(index);
}

void weigh_rows(floatX* values, const float* weights, int64_t N, int C) {
    profile::mark_pass("weigh rows", 2 * N * C);
    parallel_rows(N, C, [&](int64_t n) { LLMC_FOR_ISA(scale_by)(values + n * C, weights[n], C); });
}

}  // namespace llmc
