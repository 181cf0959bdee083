// Replaces llmc/cuda/common/row_ptx.cuh in the emulator.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

inline uint32_t add_fp16x2(uint32_t a, uint32_t b) {
    const float2 x = unpack_fp16x2(a), y = unpack_fp16x2(b);
    return pack_fp16x2(x.x + y.x, x.y + y.y);
}

inline uint4 load16_once(const void* global) { return __ldg(static_cast<const uint4*>(global)); }

// A real read, so that AddressSanitizer checks the address.
inline void prefetch_l2(const void* global) { static_cast<void>(*static_cast<const volatile char*>(global)); }
inline void prefetch_l2(const void* global, int bytes) {
    const uint4* first = emulator::checked_alignment(static_cast<const uint4*>(global));
    prefetch_l2(first);
    prefetch_l2(first + (bytes - 1) / 16);
}

enum class Eviction { Normal, First, Last };
inline void prefetch_l2_hinted(const void* global, int bytes, Eviction) { prefetch_l2(global, bytes); }
inline void copy16_async_hinted(void* shared, const void* global, Eviction) { copy16_async(shared, global); }

inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) ^ bits; }

template <class E>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [&](int shift) {
        const auto value = [shift](uint32_t word) { return widen(E{static_cast<uint16_t>(word >> shift)}); };
        return uint32_t{narrow<E>(fmaf(value(a), value(b), value(c))).bits} << shift;
    };
    return half(0) | half(16);
}

}  // namespace llmc::cuda
