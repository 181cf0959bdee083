// Dropout.
#include "llmc/ops/dropout.h"

#include "llmc/cpu/elementwise.h"
#include "llmc/ops/profile.h"

namespace llmc {

void dropout(floatX* out, float* dbias, const floatX* inp, const DropoutMask& mask, int64_t N, int C) {
    profile::mark_pass("dropout", 2 * N * C);
    cpu::parallel_chunks(N * C, cpu::kTaskElements, [=](int64_t begin, int64_t end) {
        const uint32_t seed = mask.own_seed();
        for (int64_t i = begin; i < end; i++) out[i] = inp[i] * mask.factor(seed, i);
    });
    cpu::add_column_sums(dbias, out, N, C);
}

}  // namespace llmc
