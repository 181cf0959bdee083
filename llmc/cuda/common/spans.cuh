// Vectorised access with a scalar fallback. A Span<W> is W adjacent elements as floats, so one kernel template serves
// both aligned data, by 128-bit loads and stores, and any other (W = 1).
#pragma once

#include <type_traits>

#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

template <int W>
struct Span {
    float values[W];

    LLMC_DEVICE float& operator[](int i) { return values[i]; }
    LLMC_DEVICE float operator[](int i) const { return values[i]; }

    LLMC_DEVICE void operator+=(const Span& other) {
#pragma unroll
        for (int i = 0; i < W; i++) values[i] += other[i];
    }
};

LLMC_DEVICE Span<8> unpack_e4m3x8(uint2 bytes) {
    Span<8> span;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const float2 pair = unpack_e4m3x2((i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8));
        span[i] = pair.x, span[i + 1] = pair.y;
    }
    return span;
}

template <int W, class T>
LLMC_DEVICE Span<W> load_span(const T* address) {
    Span<W> span;
    if constexpr (std::is_same_v<T, e4m3>) {
        span = unpack_e4m3x8(*reinterpret_cast<const uint2*>(address));
    } else if constexpr (std::is_same_v<T, e5m2>) {  // which is the upper byte of an fp16
        const uint2 bytes = *reinterpret_cast<const uint2*>(address);
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const float2 pair = unpack_fp16x2(__byte_perm(i < 4 ? bytes.x : bytes.y, 0, i % 4 == 0 ? 0x1404 : 0x3424));
            span[i] = pair.x, span[i + 1] = pair.y;
        }
    } else if constexpr (W == 1) {
        span[0] = to_float(*address);
    } else {
        constexpr int kSize = Packed128<T>::size;
        static_assert(W % kSize == 0);
#pragma unroll
        for (int start = 0; start < W; start += kSize) {
            const Packed128<T> packed = load128(address + start);
#pragma unroll
            for (int i = 0; i < kSize; i++) span[start + i] = packed[i];
        }
    }
    return span;
}

template <int W, class T>
LLMC_DEVICE void store_span(T* address, const Span<W>& span) {
    if constexpr (sizeof(T) == 1) {
        static_assert(W == 8);
        store_fp8x8(Fp8Out<T>{address}, 0, span);
    } else if constexpr (W == 1) {
        *address = from_float<T>(span[0]);
    } else {
#pragma unroll
        for (int start = 0; start < W; start += Packed128<T>::size) {
            store128(address + start, Packed128<T>::from([&](int i) { return span[start + i]; }));
        }
    }
}

template <int W>
LLMC_DEVICE void add_span(float* address, Span<W> span) {
    span += load_span<W>(address);
    store_span(address, span);
}

// Calls body with W as a constant: a whole packet of T if rows of `width` at these addresses allow it, otherwise 1.
template <class T, class Body, class... Pointers>
void with_span_width(Body body, int64_t width, Pointers... pointers) {
    if (width % Packed128<T>::size == 0 && aligned16(pointers...)) {
        body(std::integral_constant<int, Packed128<T>::size>{});
    } else {
        body(std::integral_constant<int, 1>{});
    }
}

}  // namespace llmc::cuda
