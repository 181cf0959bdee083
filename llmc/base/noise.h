// Small random sources that give the same numbers on the host and in kernels.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

// xorshift64*, llm.c's generator for sampling and for rounding seeds. The state must not be 0.
LLMC_HOST_DEVICE uint32_t random_u32(uint64_t& state) {
    state ^= state >> 12;
    state ^= state << 25;
    state ^= state >> 27;
    return static_cast<uint32_t>((state * 0x2545F4914F6CDD1DULL) >> 32);
}

// Uniform in [0, 1), in steps of 2^-24.
LLMC_HOST_DEVICE float random_coin(uint64_t& state) { return static_cast<float>(random_u32(state) >> 8) * 0x1p-24f; }

// 32 well-mixed bits that depend on the seed and the index alone, not on which thread asks.
LLMC_HOST_DEVICE uint32_t hash_noise(uint32_t seed, int64_t index) {
    uint32_t x = (static_cast<uint32_t>(index) + static_cast<uint32_t>(index >> 32) * 0x632BE5ABu) * 0x9E3779B1u ^ seed;
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

// Rounds away from zero with probability (the dropped bits) / (the last place), so that small updates survive on
// average.
template <class T>
LLMC_HOST_DEVICE T round_stochastically(float x, uint32_t seed, int64_t index) {
    if constexpr (dtype_of<T> == DType::BF16) {
        return {static_cast<uint16_t>((bit_cast<uint32_t>(x) + (hash_noise(seed, index) & 0xffffu)) >> 16)};
    } else if constexpr (dtype_of<T> == DType::FP16) {
        const float magnitude = fabsf(x);
        if (!(magnitude < 65504.0f)) return narrow<T>(x);
        // A subnormal number has the last place of those from 2^-14 on, so it is rounded there, and then moved back.
        const bool subnormal = magnitude < 0x1p-14f;
        const uint32_t bits = bit_cast<uint32_t>(subnormal ? magnitude + 0x1p-14f : magnitude);
        const uint32_t kept = (bits + (hash_noise(seed, index) & 0x1fffu)) >> 13, rebias = (subnormal ? 113 : 112)
                                                                                           << 10;
        return {static_cast<uint16_t>((bit_cast<uint32_t>(x) >> 16 & 0x8000u) | (kept - rebias))};
    } else {
        return narrow<T>(x);
    }
}

}  // namespace llmc
