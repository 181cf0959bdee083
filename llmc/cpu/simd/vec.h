// One register of floats in the instruction set being compiled. Arithmetic, comparisons, `?:` and `[]` are the
// compiler's own. -DLLMC_LANES=16 builds the AVX-512 shapes from narrower registers, to test them on any processor.
//
// Files in this folder keep everything in llmc::cpu::LLMC_ISA and instantiate no standard container or algorithm: the
// linker keeps one copy of a shared inline function, and it might be the one built for a wider set.
#pragma once

#ifdef __AVX2__
// GCC 12 warns about the deliberately undefined registers in its own header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "llmc/base/dtype.h"

#ifndef LLMC_ISA
#define LLMC_ISA portable
#endif
#ifndef LLMC_LANES
#if defined(__AVX512F__)
#define LLMC_LANES 16
#elif defined(__AVX2__)
#define LLMC_LANES 8
#else
#define LLMC_LANES 4
#endif
#endif
#if defined(__AVX512F__) && LLMC_LANES == 16
#define LLMC_VEC_AVX512
#elif defined(__AVX2__) && LLMC_LANES == 8
#define LLMC_VEC_AVX2
#endif

#define LLMC_INLINE inline __attribute__((always_inline))

namespace llmc::cpu::LLMC_ISA {

inline constexpr int kLanes = LLMC_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));  // also what a comparison gives: -1 or 0
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T>
LLMC_INLINE constexpr T min(T a, T b) {
    return a < b ? a : b;
}
// Scalars or vectors. b if either is NaN.
template <class T>
LLMC_INLINE constexpr T max(T a, T b) {
    return a > b ? a : b;
}

LLMC_INLINE Vec splat(float x) { return x - Vec{}; }

// 0, 1, 2, ...
LLMC_INLINE IntVec lane_index() {
    static constexpr int32_t kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    IntVec index;
    memcpy(&index, kIndex, sizeof index);
    return index;
}

LLMC_INLINE Vec to_float(IntVec x) { return __builtin_convertvector(x, Vec); }

// The first n lanes of x, then `rest`.
LLMC_INLINE Vec keep_first(Vec x, int n, float rest = 0) { return lane_index() < n ? x : splat(rest); }

// a * b + c, rounded once wherever the processor can.
LLMC_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(LLMC_VEC_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(LLMC_VEC_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    for (int i = 0; i < kLanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

LLMC_INLINE Vec sqrt(Vec x) {
#if defined(LLMC_VEC_AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(LLMC_VEC_AVX2)
    return _mm256_sqrt_ps(x);
#else
    for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
#endif
}

LLMC_INLINE Vec abs(Vec x) { return Vec(BitsVec(x) & 0x7fffffffu); }

// ---- Across lanes, by halving

template <class Combine>
LLMC_INLINE float reduce(Vec x, Combine combine) {
#if LLMC_LANES == 16
    const auto eight = combine(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                               __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
#elif LLMC_LANES == 8
    const Vec eight = x;
#endif
#if LLMC_LANES == 4
    const Vec four = x;
#else
    const auto four =
        combine(__builtin_shufflevector(eight, eight, 0, 1, 2, 3), __builtin_shufflevector(eight, eight, 4, 5, 6, 7));
#endif
    const auto two = combine(four, __builtin_shufflevector(four, four, 2, 3, 2, 3));
    return combine(two[0], two[1]);
}

LLMC_INLINE float sum(Vec x) {
    return reduce(x, [](auto a, auto b) { return a + b; });
}
LLMC_INLINE float largest(Vec x) {
    return reduce(x, [](auto a, auto b) { return max(a, b); });
}

// ---- Whole vectors, at any alignment. Stores round as `narrow` does.

LLMC_INLINE Vec load(const float* from) {
    Vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

LLMC_INLINE Vec load(const bf16* from) {
    HalfVec bits;
    memcpy(&bits, from, sizeof bits);
#if defined(LLMC_VEC_AVX512)
    return Vec(BitsVec(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(LLMC_VEC_AVX2)
    return Vec(BitsVec(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#else
    return Vec(__builtin_convertvector(bits, BitsVec) << 16);
#endif
}

LLMC_INLINE Vec load(const fp16* from) {
#if defined(LLMC_VEC_AVX512)
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(LLMC_VEC_AVX2)
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
    Vec x{};
    for (int i = 0; i < kLanes; i++) x[i] = widen(from[i]);
    return x;
#endif
}

LLMC_INLINE void store(float* to, Vec x) {
    // Unlike memcpy, this tells the compiler that only floats change.
    typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = x;
}

LLMC_INLINE void store(bf16* to, Vec x) {
    const BitsVec u = BitsVec(x);
    const BitsVec wide = (IntVec(abs(x)) > 0x7f800000 ? u | 0x400000u : u + 0x7fffu + ((u >> 16) & 1u)) >> 16;
#if defined(LLMC_VEC_AVX2)
    const __m128i bits =
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(wide)), _mm256_extracti128_si256(__m256i(wide), 1));
#else
    const HalfVec bits = __builtin_convertvector(wide, HalfVec);
#endif
    memcpy(to, &bits, sizeof bits);
}

LLMC_INLINE void store(fp16* to, Vec x) {
#if defined(LLMC_VEC_AVX512)
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(LLMC_VEC_AVX2)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int i = 0; i < kLanes; i++) to[i] = narrow<fp16>(x[i]);
#endif
}

// x as it would be after a store to T and a load.
template <class T>
LLMC_INLINE Vec rounded(Vec x) {
    T stored[kLanes];
    store(stored, x);
    return load(stored);
}

// ---- The first n lanes, 0 <= n <= kLanes. Nothing past them is touched, and the other lanes load as 0.

template <class T>
LLMC_INLINE Vec load(const T* from, int n) {
    if (__builtin_constant_p(n) && n == kLanes) return load(from);
#if defined(LLMC_VEC_AVX512)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << n) - 1), from);
#endif
    if (n == kLanes) return load(from);
#if defined(LLMC_VEC_AVX2)
    if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(lane_index() < n));
#endif
    T padded[kLanes] = {};
    for (int i = 0; i < n && i < kLanes; i++) padded[i] = from[i];
    return load(padded);
}

template <class T>
LLMC_INLINE void store(T* to, Vec x, int n) {
    if (n == kLanes) return store(to, x);
#if defined(LLMC_VEC_AVX512)
    if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << n) - 1), x);
#elif defined(LLMC_VEC_AVX2)
    if constexpr (sizeof(T) == 4) return _mm256_maskstore_ps(to, __m256i(lane_index() < n), x);
#endif
    T padded[kLanes];
    store(padded, x);
    for (int i = 0; i < n && i < kLanes; i++) to[i] = padded[i];
}

// Calls body(i, n) over [0, count): n is the constant kLanes in all calls but the last.
template <class Body>
__attribute__((flatten)) LLMC_INLINE void for_each_vector(int64_t count, Body body) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
    if (i < count) body(i, static_cast<int>(count - i));
}

// ---- Functions. NaN stays NaN.

// Within 2 units in the last place for -87 <= x <= 88; 0 below that, and exp(88) above.
LLMC_INLINE Vec exp(Vec x) {
    const Vec clamped = min(splat(88.0f), max(splat(-87.0f), x));
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const Vec shifted = fma(clamped, splat(1.44269504f), splat(0x1.8p23f));
    const Vec n = shifted - 0x1.8p23f;
    const Vec r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), clamped));
    Vec series = fma(splat(1.0f / 5040), r, splat(1.0f / 720));
    series = fma(series, r, splat(1.0f / 120));
    series = fma(series, r, splat(1.0f / 24));
    series = fma(series, r, splat(1.0f / 6));
    series = fma(series, r, splat(0.5f));
    series = fma(series, r, splat(1.0f));
    series = fma(series, r, splat(1.0f));
    return x < -87.0f ? Vec{} : series * Vec((BitsVec(shifted) << 23) + 0x3f800000u);
}

// tanh(x) is 2 * sigmoid(2x) - 1.
LLMC_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

}  // namespace llmc::cpu::LLMC_ISA
