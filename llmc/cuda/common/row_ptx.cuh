// Instructions for kernels that stream rows: packed adds, cache hints and L2 prefetches. The emulator replaces this
// file.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

// Both halves at once, each rounded to nearest.
LLMC_DEVICE uint32_t add_fp16x2(uint32_t a, uint32_t b) {
    uint32_t sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

#if LLMC_HAS_AMPERE
LLMC_DEVICE uint32_t add_bf16x2(uint32_t a, uint32_t b) {
    uint32_t sum;  // as a * 1 + b: a plain add came only with Hopper
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3f803f80u), "r"(b));
    return sum;
}
#endif

// a * b + c in both halves of E, each rounded once. bf16 needs arch 80.
template <class E>
LLMC_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (dtype_of<E> == DType::FP16) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    } else {
#if LLMC_HAS_AMPERE
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
#else
        __trap();
#endif
    }
    return a;
}

// (word & mask) ^ bits as one instruction. Given two constants, the compiler makes two.
LLMC_DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
    return word;
}

// Leaves L1 to data that is read again.
LLMC_DEVICE uint4 load16_once(const void* global) {
    uint4 bits;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(global)
                 : "memory");
    return bits;
}

// L2 is coherent, so a prefetch may come before pdl_wait. The first form is one TMA instruction for a whole range: it
// needs multiples of 16, and does nothing before Hopper. The second fetches one cache line.
LLMC_DEVICE void prefetch_l2([[maybe_unused]] const void* global, [[maybe_unused]] int bytes) {
#if LLMC_HAS_HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}
LLMC_DEVICE void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Which lines L2 gives up when it needs room.
enum class Eviction { Normal, First, Last };

// The operand of an instruction's cache hint. From Hopper on, these constants are what createpolicy gives, and they
// take no registers. Before that, Last is not needed.
LLMC_DEVICE uint64_t eviction_policy([[maybe_unused]] Eviction eviction) {
    uint64_t policy = 0;
#if LLMC_HAS_HOPPER
    policy = eviction == Eviction::First  ? 0x12F0000000000000
             : eviction == Eviction::Last ? 0x14F0000000000000
                                          : 0x16F0000000000000;
#elif LLMC_HAS_AMPERE
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    if (eviction != Eviction::First) asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
#endif
    return policy;
}

// Before Hopper these are no prefetch and a plain copy16_async.
LLMC_DEVICE void prefetch_l2_hinted([[maybe_unused]] const void* global, [[maybe_unused]] int bytes,
                                    [[maybe_unused]] Eviction eviction) {
#if LLMC_HAS_HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global), "r"(bytes),
                 "l"(eviction_policy(eviction)));
#endif
}
LLMC_DEVICE void copy16_async_hinted(void* shared, const void* global, [[maybe_unused]] Eviction eviction) {
#if LLMC_HAS_HOPPER
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "l"(eviction_policy(eviction))
                 : "memory");
#else
    copy16_async(shared, global);
#endif
}

}  // namespace llmc::cuda
