// Replaces the CUDA header in the emulator: the language, the built-ins, and the little of the runtime that tests call.
#pragma once

#include <math.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "dev/test/emulator/fibers.h"

#ifndef LLMC_WARP_SIZE
#define LLMC_WARP_SIZE 32
#endif

// ---- The language

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx (emulator::current->thread_index)
#define blockIdx (emulator::current->block_index)
#define blockDim (emulator::current->block_size)
#define gridDim (emulator::current->grid_size)

template <class T>
struct alignas(2 * sizeof(T)) Vector2 {
    T x, y;
};
template <class T>
struct alignas(16) Vector4 {
    T x, y, z, w;
};
using float2 = Vector2<float>;
using int2 = Vector2<int>;
using uint2 = Vector2<unsigned>;
using float4 = Vector4<float>;
using int4 = Vector4<int>;
using uint4 = Vector4<unsigned>;

// ---- Barriers and shuffles. Every lane of the warp must take part, whatever the mask.

namespace emulator {

template <class T>
T read_offer(const Offer& offer) {
    T value;
    std::memcpy(&value, offer.bytes, sizeof value);
    return value;
}

template <class T>
T from_lane(T value, int lane) {
    return read_offer<T>(warp_exchange(&value, sizeof value)[lane]);
}

}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier(0, 0); }
inline int __syncthreads_count(int vote) { return emulator::block_barrier(0, 0, true, vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline void __syncwarp(unsigned = ~0u) { emulator::warp_exchange(nullptr, 0); }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __nanosleep(unsigned) { emulator::pause(); }
[[noreturn]] inline void __trap() { emulator::stop("a kernel trapped"); }

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = LLMC_WARP_SIZE) {
    return emulator::from_lane(value, emulator::current->lane / width * width + source % width);
}
template <class T>
T __shfl_xor_sync(unsigned, T value, int bits, int = LLMC_WARP_SIZE) {
    return emulator::from_lane(value, emulator::current->lane ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned, T value, int distance, int width = LLMC_WARP_SIZE) {
    const int lane = emulator::current->lane;
    return emulator::from_lane(value, lane % width >= distance ? lane - distance : lane);
}
template <class T>
T __shfl_down_sync(unsigned, T value, int distance, int width = LLMC_WARP_SIZE) {
    const int lane = emulator::current->lane;
    return emulator::from_lane(value, lane % width + distance < width ? lane + distance : lane);
}
inline uint64_t __ballot_sync(unsigned, int vote) {
    const emulator::Offer* votes = emulator::warp_exchange(&vote, sizeof vote);
    uint64_t mask = 0;
    for (int lane = 0; lane < LLMC_WARP_SIZE; lane++)
        mask |= uint64_t{emulator::read_offer<int>(votes[lane]) != 0} << lane;
    return mask;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// ---- Memory

namespace emulator {

template <class T>
T* checked_alignment(T* address) {
    if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0) stop("a misaligned access");
    return address;
}

}  // namespace emulator

template <class T>
T __ldg(const T* address) {
    return *emulator::checked_alignment(address);
}
template <class T>
void __stcs(T* address, T value) {
    *emulator::checked_alignment(address) = value;
}
#define __ldcs __ldg
#define __ldcg __ldg
#define __stcg __stcs

template <class Int>
Int atomicAdd(Int* address, Int value) {  // integers only: sums of floats would not be repeatable
    return __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST);
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
    unsigned old = __atomic_load_n(address, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(address, &old, old >= last ? 0 : old + 1, true, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST)) {
    }
    return old;
}
template <class Int>
Int atomicMax(Int* address, Int value) {
    Int old = __atomic_load_n(address, __ATOMIC_SEQ_CST);
    while (old < value &&
           !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
    }
    return old;
}

// ---- Arithmetic

using std::max;
using std::min;

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
#define __fmaf_rn fmaf
#define __expf expf
#define __logf logf
#define __log2f log2f
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(uint64_t{a} * b >> 32); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned word = 0;
    for (int i = 0; i < 4; i++) word |= ((uint64_t{high} << 32 | low) >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }
inline int __clz(unsigned bits) { return bits == 0 ? 32 : __builtin_clz(bits); }

// ---- The runtime. Everything is done by the time that it returns.

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
using cudaStream_t = struct CUstream_st*;

inline const char* cudaGetErrorString(cudaError_t status) {
    return status == cudaSuccess ? "no error" : "out of memory";
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

// Of exactly that size, so that AddressSanitizer sees an overrun.
template <class T>
cudaError_t cudaMalloc(T** memory, size_t bytes) {
    void* address = nullptr;
    if (posix_memalign(&address, 256, bytes) != 0) return cudaErrorMemoryAllocation;
    *memory = static_cast<T*>(std::memset(address, 0xff, bytes));
    return cudaSuccess;
}
inline cudaError_t cudaFree(void* memory) {
    std::free(memory);
    return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr) {
    if (bytes > 0) std::memcpy(to, from, bytes);
    return cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = nullptr) {
    if (bytes > 0) std::memset(to, byte, bytes);
    return cudaSuccess;
}
#define cudaMemcpy cudaMemcpyAsync
#define cudaMemset cudaMemsetAsync
