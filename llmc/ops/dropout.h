// Dropout, whose masks are drawn again instead of kept. The rules of ops.h hold.
#pragma once

#include "llmc/base/floatx.h"
#include "llmc/base/noise.h"

namespace llmc {

struct DropoutMask {
    float rate;            // the share of values that become 0; below 1
    const uint32_t* seed;  // in device memory, so that a replayed graph draws a new mask
    int site;              // tells apart the masks of one pass

    LLMC_HOST_DEVICE uint32_t own_seed() const { return hash_noise(*seed, site); }
    // What value `index` is multiplied by.
    LLMC_HOST_DEVICE float factor(uint32_t own, int64_t index) const {
        return static_cast<float>(hash_noise(own, index) >> 8) * 0x1p-24f < rate ? 0.0f : 1.0f / (1.0f - rate);
    }
};

// out (N,C) = inp * mask; out may be inp. With the same mask it is its own backward pass, for which it adds the column
// sums of out to dbias.
void dropout(floatX* out, float* dbias, const floatX* inp, const DropoutMask& mask, int64_t N, int C);

}  // namespace llmc
