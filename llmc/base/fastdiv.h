// Division by a run-time constant as one multiply and one shift.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

// For divisors in [1, 2^31] and numerators below 2^31.
struct FastDiv {
    uint32_t divisor = 1, multiplier = 1, shift = 0;

    FastDiv() = default;
    explicit FastDiv(uint32_t d) : divisor(d) {
        while ((uint64_t{1} << shift) < d) shift++;
        multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - d) << 32) / d + 1);
    }

    LLMC_HOST_DEVICE uint32_t quotient(uint32_t n) const {
        return (static_cast<uint32_t>((uint64_t{n} * multiplier) >> 32) + n) >> shift;
    }
    LLMC_HOST_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * divisor; }
};

}  // namespace llmc
