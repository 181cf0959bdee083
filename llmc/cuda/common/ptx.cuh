// Single PTX instructions that CUDA C++ has no portable name for. The emulator replaces this file.
#pragma once

#include "llmc/base/fp8.h"
#include "llmc/cuda/common/portability.cuh"

namespace llmc::cuda {

// Two floats rounded to nearest into one word, `low` in its low half.
LLMC_DEVICE uint32_t pack_bf16x2(float low, float high) {
#if LLMC_HAS_AMPERE
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    return narrow<bf16>(low).bits | uint32_t{narrow<bf16>(high).bits} << 16;
#endif
}

LLMC_DEVICE uint32_t pack_fp16x2(float low, float high) {
    uint32_t word;
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(word)
        : "f"(low), "f"(high));
    return word;
}

// For 16-bit E: two values in a word, `low` first.
template <class E>
LLMC_DEVICE uint32_t pack_pair(float low, float high) {
    return dtype_of<E> == DType::BF16 ? pack_bf16x2(low, high) : pack_fp16x2(low, high);
}

LLMC_DEVICE float2 unpack_fp16x2(uint32_t word) {
    float2 pair;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(word));
    return pair;
}

// Four floats as to_fp8 rounds them, `a` in the lowest byte.
template <class F>
LLMC_DEVICE uint32_t pack_fp8x4(float a, float b, float c, float d) {
#if LLMC_HAS_ADA || LLMC_HAS_HOPPER
    uint32_t word;
#define LLMC_CONVERT(type)                                                                   \
    asm("{.reg .b16 l, h; cvt.rn.satfinite." type "x2.f32 l, %2, %1; cvt.rn.satfinite." type \
        "x2.f32 h, %4, %3;"                                                                  \
        " mov.b32 %0, {l, h};}"                                                              \
        : "=r"(word)                                                                         \
        : "f"(a), "f"(b), "f"(c), "f"(d))
    if constexpr (F::kFractionBits == 3) {
        LLMC_CONVERT("e4m3");
    } else {
        LLMC_CONVERT("e5m2");
    }
#undef LLMC_CONVERT
    return word;
#else
    return to_fp8<F>(a).bits | to_fp8<F>(b).bits << 8 | to_fp8<F>(c).bits << 16 | uint32_t{to_fp8<F>(d).bits} << 24;
#endif
}

// The two lowest bytes of a word.
LLMC_DEVICE float2 unpack_e4m3x2(uint32_t word) {
#if LLMC_HAS_ADA || LLMC_HAS_HOPPER
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(word)));
    return unpack_fp16x2(halves);
#else
    return {widen(e4m3{static_cast<uint8_t>(word)}), widen(e4m3{static_cast<uint8_t>(word >> 8)})};
#endif
}

// Relative error 2^-22; results below 2^-126 become 0.
LLMC_DEVICE float exp2_approx(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Relative error 2^-11: enough for bf16 results, not for fp32 ones.
LLMC_DEVICE float tanh_approx(float x) {
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// These two are off by one or two units in the last place. Unlike the exact forms, they never call a subroutine, which
// would make ptxas serialise the wgmmas of a GEMM whose epilogue they are in.
LLMC_DEVICE float sqrt_approx(float x) {
    float y;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
LLMC_DEVICE float reciprocal_approx(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Absolute error 2^-21, for an angle between -pi and pi.
LLMC_DEVICE float2 cos_sin_approx(float angle) { return {__cosf(angle), __sinf(angle)}; }

// Asks for the 128 bytes around an address to be brought into L2.
LLMC_DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

LLMC_DEVICE uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// cp.async: starts copying 16 bytes to shared memory, past the registers. If `valid` is false nothing is read and they
// become zeros.
LLMC_DEVICE void copy16_async(void* shared, const void* global, bool valid = true) {
#if LLMC_HAS_AMPERE
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(valid ? 16 : 0)
                 : "memory");
#else
    *static_cast<uint4*>(shared) = valid ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

// Closes this thread's present group of copies.
LLMC_DEVICE void commit_copies() {
#if LLMC_HAS_AMPERE
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most kPending of this thread's groups are unfinished. Other threads also need a barrier.
template <int kPending>
LLMC_DEVICE void wait_for_copies() {
#if LLMC_HAS_AMPERE
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Programmatic dependent launch (PDL). A kernel launched with it calls this before any read of what earlier kernels
// write, and before any write to global memory. It returns once they have finished.
LLMC_DEVICE void pdl_wait() {
#if LLMC_HAS_HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel, if that is launched with PDL, start its blocks and run up to its own pdl_wait.
LLMC_DEVICE void pdl_launch_dependents() {
#if LLMC_HAS_HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Barrier `id` (1 to 15) among `threads` threads, in whole warps. `arrive` counts without waiting.
LLMC_DEVICE void named_barrier(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
LLMC_DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Belongs in every loop that waits for another thread: the emulator switches threads here.
LLMC_DEVICE void spin_pause() {}

}  // namespace llmc::cuda
