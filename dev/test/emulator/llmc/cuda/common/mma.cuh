// Replaces llmc/cuda/common/mma.cuh in the emulator.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

// dot(x, y) multiplies what one word of a and one of b hold.
template <class Dot>
void emulate_mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Dot dot) {
    struct Operands {
        uint32_t a[4], b[2];
    };
    const Operands mine = {{a[0], a[1], a[2], a[3]}, {b0, b1}};
    const emulator::Offer* lanes = emulator::warp_exchange(&mine, sizeof mine);
    const auto of_lane = [&](int lane) { return reinterpret_cast<const Operands*>(lanes[lane].bytes); };
    const int g = emulator::current->lane / 4, c = 2 * (emulator::current->lane % 4);
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 8; k++) {
            const uint32_t x = of_lane(4 * g + k % 4)->a[i / 2 + 2 * (k / 4)];
            const uint32_t y = of_lane(4 * (c + i % 2) + k % 4)->b[k / 4];
            d[i] += dot(x, y);
        }
    }
}

inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulate_mma(d, a, b0, b1, [](uint32_t x, uint32_t y) {
        return __uint_as_float(x << 16) * __uint_as_float(y << 16) +
               __uint_as_float(x & 0xffff0000u) * __uint_as_float(y & 0xffff0000u);
    });
}

inline void mma_fp16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulate_mma(d, a, b0, b1, [](uint32_t x, uint32_t y) {
        const float2 u = unpack_fp16x2(x), v = unpack_fp16x2(y);
        return u.x * v.x + u.y * v.y;
    });
}

template <class E>
void mma_16bit(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(sizeof(E) == 2);
    if constexpr (dtype_of<E> == DType::BF16) {
        mma_bf16(d, a, b0, b1);
    } else {
        mma_fp16(d, a, b0, b1);
    }
}

inline void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulate_mma(d, a, b0, b1,
                [](uint32_t x, uint32_t y) { return __uint_as_float(x & ~0x1fffu) * __uint_as_float(y & ~0x1fffu); });
}

inline void load_matrices(uint32_t (&out)[4], const void* shared_row) {
    const emulator::Offer* rows =
        emulator::warp_exchange(emulator::checked_alignment(static_cast<const uint4*>(shared_row)), 16);
    const int lane = emulator::current->lane;
    for (int i = 0; i < 4; i++) std::memcpy(&out[i], rows[8 * i + lane / 4].bytes + 4 * (lane % 4), 4);
}

inline void load_matrices_transposed(uint32_t (&out)[4], const void* shared_row) {
    const emulator::Offer* rows =
        emulator::warp_exchange(emulator::checked_alignment(static_cast<const uint4*>(shared_row)), 16);
    const int g = emulator::current->lane / 4, c = 2 * (emulator::current->lane % 4);
    for (int i = 0; i < 4; i++) {
        uint16_t pair[2];
        for (int j = 0; j < 2; j++) std::memcpy(&pair[j], rows[8 * i + c + j].bytes + 2 * g, 2);
        out[i] = pair[0] | uint32_t{pair[1]} << 16;
    }
}

}  // namespace llmc::cuda
