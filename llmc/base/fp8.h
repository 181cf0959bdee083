// The two 8-bit floats, and their exact conversions on the host.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

// Finer steps, for weights and activations.
struct e4m3 {
    static constexpr int kFractionBits = 3, kBias = 7;
    static constexpr float kLargest = 448.0f;
    uint8_t bits;
};

// A wider range, for gradients.
struct e5m2 {
    static constexpr int kFractionBits = 2, kBias = 15;
    static constexpr float kLargest = 57344.0f;
    uint8_t bits;
};

// Rounds to nearest, ties to even. What is too large, infinity too, becomes the largest value. NaN stays NaN.
template <class F>
LLMC_HOST_DEVICE F to_fp8(float x) {
    constexpr int kDropped = 23 - F::kFractionBits;
    constexpr uint32_t kRebias = (127 - F::kBias) << 23, kMinNormal = kRebias + (1 << 23);
    const uint32_t sign = bit_cast<uint32_t>(x) >> 24 & 0x80u;
    if (x != x) return {0x7f};
    const float magnitude = fminf(fabsf(x), F::kLargest);
    const uint32_t u = bit_cast<uint32_t>(magnitude);
    // Subnormals are rounded by adding a number whose last place is their step.
    constexpr uint32_t kRounder = kMinNormal + (kDropped << 23);
    const uint32_t bits = u < kMinNormal ? bit_cast<uint32_t>(magnitude + bit_cast<float>(+kRounder)) - kRounder
                                         : (u - kRebias + (1u << (kDropped - 1)) - 1 + (u >> kDropped & 1)) >> kDropped;
    return {static_cast<uint8_t>(sign | bits)};
}

template <class F, int kFractionBits = F::kFractionBits>
LLMC_HOST_DEVICE float widen(F x) {
    const int exponent = (x.bits & 0x7f) >> kFractionBits, fraction = x.bits & ((1 << kFractionBits) - 1);
    const int steps = exponent == 0 ? 2 * fraction : fraction + (1 << kFractionBits);
    float magnitude = static_cast<float>(steps) * bit_cast<float>((127 + exponent - F::kBias - kFractionBits) << 23);
    if (magnitude > F::kLargest) magnitude = fraction == 0 ? INFINITY : NAN;
    return x.bits & 0x80 ? -magnitude : magnitude;
}

// Where an op leaves to_fp8(scale * value) for each value of a result, laid out as the result is. Null: nowhere.
template <class F>
struct Fp8Out {
    F* data = nullptr;
    float scale = 1.0f;
};

}  // namespace llmc
