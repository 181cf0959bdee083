// What most kernels need: conversions, vectorised 128-bit memory access (llm.c's x128), and reductions over a warp or a
// block. Throughout the CUDA back end, a "packet" is the 16 aligned bytes that one such access moves.
#pragma once

#include "llmc/base/floatx.h"
#include "llmc/cuda/common/launch.cuh"
#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

// ---- Conversions

template <class T>
LLMC_DEVICE float to_float(T x) {
    if constexpr (dtype_of<T> == DType::FP16) {
        return unpack_fp16x2(x.bits).x;
    } else {
        return widen(x);
    }
}

template <class T>
LLMC_DEVICE float2 unpack_pair(uint32_t word) {
    if constexpr (dtype_of<T> == DType::BF16) {
        return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
    } else {
        return unpack_fp16x2(word);
    }
}

// Rounds to nearest.
template <class T>
LLMC_DEVICE T from_float(float x) {
    if constexpr (dtype_of<T> == DType::FP32) {
        return x;
    } else {
        return {static_cast<uint16_t>(pack_pair<T>(x, 0.0f))};
    }
}

// Rounds as a store to T and a load would.
template <class T = floatX>
LLMC_DEVICE float as_stored(float x) {
    return to_float(from_float<T>(x));
}

// ---- Vectorised access

// 16 bytes of T, which move in one instruction: eight bf16 or four floats. A memory-bound kernel needs such wide
// accesses to keep enough bytes in flight. Index one only with constants, or it is spilled to local memory.

template <class T>
struct alignas(16) Packed128 {
    static constexpr int size = 16 / sizeof(T);
    uint32_t words[4];

    LLMC_DEVICE float operator[](int i) const {
        if constexpr (size == 4) {
            return __uint_as_float(words[i]);
        } else {
            const float2 pair = unpack_pair<T>(words[i / 2]);
            return i % 2 == 0 ? pair.x : pair.y;
        }
    }

    // Element i is value(i), rounded to nearest.
    template <class Value>
    static LLMC_DEVICE Packed128 from(Value value) {
        Packed128 packed;
#pragma unroll
        for (int w = 0; w < 4; w++) {
            if constexpr (size == 4) {
                packed.words[w] = __float_as_uint(value(w));
            } else {
                const float low = value(2 * w);
                packed.words[w] = pack_pair<T>(low, value(2 * w + 1));
            }
        }
        return packed;
    }
};

using x128 = Packed128<floatX>;
using f128 = Packed128<float>;

template <class T>
LLMC_DEVICE Packed128<T> as_packed(uint4 bits) {
    return {{bits.x, bits.y, bits.z, bits.w}};
}
template <class T>
LLMC_DEVICE uint4 as_bits(const Packed128<T>& packed) {
    return {packed.words[0], packed.words[1], packed.words[2], packed.words[3]};
}

// Addresses must be multiples of 16. The streaming forms are for global data that will not be wanted again soon.
template <class T>
LLMC_DEVICE Packed128<T> load128(const T* address) {
    return as_packed<T>(*reinterpret_cast<const uint4*>(address));
}
template <class T>
LLMC_DEVICE Packed128<T> load128_streaming(const T* address) {
    return as_packed<T>(__ldcs(reinterpret_cast<const uint4*>(address)));
}
template <class T>
LLMC_DEVICE void store128(T* address, const Packed128<T>& packed) {
    *reinterpret_cast<uint4*>(address) = as_bits(packed);
}
template <class T>
LLMC_DEVICE void store128_streaming(T* address, const Packed128<T>& packed) {
    __stcs(reinterpret_cast<uint4*>(address), as_bits(packed));
}

template <class F, class Values>
LLMC_DEVICE uint2 pack_fp8x8(const Values& values, float scale) {
    const auto at = [&](int i) { return values[i] * scale; };
    return {pack_fp8x4<F>(at(0), at(1), at(2), at(3)), pack_fp8x4<F>(at(4), at(5), at(6), at(7))};
}

// Eight values, as `to` wants them, from element `index` on.
template <class F, class Values>
LLMC_DEVICE void store_fp8x8(const Fp8Out<F>& to, int64_t index, const Values& values) {
    *reinterpret_cast<uint2*>(to.data + index) = pack_fp8x8<F>(values, to.scale);
}

// True of null, which stands for an absent tensor.
template <class... Pointers>
LLMC_HOST_DEVICE bool aligned16(Pointers... pointers) {
    return ((reinterpret_cast<uintptr_t>(pointers) | ...) & 15) == 0;
}

// ---- Reductions. Every thread of the warp or block must take part, and every one gets the same bits.

struct Sum {
    template <class T>
    LLMC_DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};
struct Max {
    LLMC_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

inline constexpr unsigned kAllLanes = ~0u;

// A butterfly of shuffles over each aligned group of kLanes lanes.
template <int kLanes = kWarpSize, class T, class Combine>
LLMC_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
}

// For a one-dimensional block of whole warps: each warp reduces its own values, and then every warp reduces the warps'
// results. The second barrier lets it be called again at once.
template <class T, class Combine>
LLMC_DEVICE T block_reduce(T value, Combine combine, T identity) {
    __shared__ T per_warp[1024 / kWarpSize];
    const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
    value = warp_reduce(value, combine);
    if (lane == 0) per_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = lane < warps ? per_warp[lane] : identity;
    __syncthreads();
    return warp_reduce(value, combine);
}

LLMC_DEVICE float warp_sum(float value) { return warp_reduce(value, Sum{}); }
LLMC_DEVICE float warp_max(float value) { return warp_reduce(value, Max{}); }
LLMC_DEVICE float block_sum(float value) { return block_reduce(value, Sum{}, 0.0f); }
LLMC_DEVICE float block_max(float value) { return block_reduce(value, Max{}, -INFINITY); }

// ---- One-dimensional grids

LLMC_DEVICE int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// One thread for each of `count` items.
inline Launch thread_per_item(int64_t count, cudaStream_t stream, int threads = 256) {
    return {static_cast<unsigned>(ceil_div(count, threads)), static_cast<unsigned>(threads), 0, stream};
}

// The same launch with programmatic dependent launch (PDL), for a kernel that calls pdl_wait.
inline Launch with_pdl(Launch how) {
    how.pdl = true;
    return how;
}

// The hardware's exponential is base 2, so kernels compute exp(x) as exp2(x * kLog2E).
inline constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

}  // namespace llmc::cuda
