// The element types, and their exact conversions on the host. Kernels use the same types (see cuda_utils.cuh).
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define LLMC_HOST_DEVICE __host__ __device__ __forceinline__
#else
// Always inlined, so that no copy built for one instruction set is shared with code built for another.
#define LLMC_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace llmc {

struct bf16 {
    uint16_t bits;
};
struct fp16 {
    uint16_t bits;
};

enum class DType { FP32, BF16, FP16 };

template <class T>
inline constexpr DType dtype_of = DType::FP32;
template <>
inline constexpr DType dtype_of<bf16> = DType::BF16;
template <>
inline constexpr DType dtype_of<fp16> = DType::FP16;

LLMC_HOST_DEVICE constexpr size_t size_of(DType type) { return type == DType::FP32 ? 4 : 2; }
constexpr const char* name_of(DType type) {
    return type == DType::FP32 ? "FP32" : type == DType::BF16 ? "BF16" : "FP16";
}

LLMC_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LLMC_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
LLMC_HOST_DEVICE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

LLMC_HOST_DEVICE float widen(float x) { return x; }
LLMC_HOST_DEVICE float widen(bf16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
LLMC_HOST_DEVICE float widen(fp16 x) {
    const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16, rest = uint32_t{x.bits & 0x7fffu} << 13;
    if (rest >= 0x0f800000u) return bit_cast<float>(sign | 0x7f800000u | rest);
    const float small = static_cast<float>(x.bits & 0x3ffu) * 0x1p-24f;
    return bit_cast<float>(sign | (rest < 0x00800000u ? bit_cast<uint32_t>(small) : rest + 0x38000000u));
}

// Rounds to nearest, ties to even. NaN stays NaN.
template <class T>
LLMC_HOST_DEVICE T narrow(float x);

template <>
LLMC_HOST_DEVICE float narrow<float>(float x) {
    return x;
}

template <>
LLMC_HOST_DEVICE bf16 narrow<bf16>(float x) {
    const uint32_t u = bit_cast<uint32_t>(x);
    if ((u & 0x7fffffffu) > 0x7f800000u) return {static_cast<uint16_t>((u >> 16) | 0x40u)};
    return {static_cast<uint16_t>((u + 0x7fffu + ((u >> 16) & 1u)) >> 16)};
}

template <>
LLMC_HOST_DEVICE fp16 narrow<fp16>(float x) {
    const uint32_t u = bit_cast<uint32_t>(x), sign = (u >> 16) & 0x8000u, magnitude = u & 0x7fffffffu;
    uint32_t bits;
    if (magnitude >= 0x47800000u) {
        bits = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    } else if (magnitude < 0x38800000u) {  // subnormal: adding 0.5 makes the hardware round at 2^-24
        bits = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
    } else {
        bits = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
    }
    return {static_cast<uint16_t>(sign | bits)};
}

// Calls body with a value of the C++ type that `type` names.
template <class Body>
auto with_dtype(DType type, Body&& body) {
    if (type == DType::BF16) return body(bf16{});
    if (type == DType::FP16) return body(fp16{});
    return body(float{});
}

// Host arrays, aligned for their types and not overlapping.
inline void convert(void* to, DType to_type, const void* from, DType from_type, size_t count) {
    with_dtype(to_type, [&](auto to_tag) {
        with_dtype(from_type, [&](auto from_tag) {
            using To = decltype(to_tag);
            const auto* source = static_cast<const decltype(from_tag)*>(from);
            for (size_t i = 0; i < count; i++) static_cast<To*>(to)[i] = narrow<To>(widen(source[i]));
        });
    });
}

}  // namespace llmc
