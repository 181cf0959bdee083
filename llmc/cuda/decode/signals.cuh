// The PTX by which the fused decoder's threads signal to each other, and its weight copies: TMA on Hopper, and cp.async
// on arch 80 and later. The emulator replaces this file.
#pragma once

#include "llmc/cuda/common/row_ptx.cuh"

namespace llmc::cuda {

// ---- Between blocks. These bypass L1. Each 4-byte word, or aligned 8-byte word, arrives whole.

LLMC_DEVICE void store_relaxed(uint32_t* address, uint32_t word) {
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}
LLMC_DEVICE void store_relaxed(uint64_t* address, uint64_t word) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

LLMC_DEVICE uint4 load128_relaxed(const void* address) {
    uint64_t low, high;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(address) : "memory");
    return {static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32), static_cast<uint32_t>(high),
            static_cast<uint32_t>(high >> 32)};
}

LLMC_DEVICE void increment_release(uint32_t* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
LLMC_DEVICE uint32_t load_acquire(const uint32_t* counter) {
    uint32_t count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

// ---- Within a block

// An mbarrier that arch 80 has too, whose wait is a poll. It completes a lap, which PTX calls a phase, each time enough
// arrivals have come. Waiting is not arriving.
struct PolledMbarrier {
    uint64_t state;

    // A block barrier must follow.
    LLMC_DEVICE void init(int arrivals) {
#if LLMC_HAS_AMPERE
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#endif
#if LLMC_HAS_HOPPER
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    LLMC_DEVICE void arrive() {
#if LLMC_HAS_AMPERE
        asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(shared_address(this)) : "memory");
#endif
    }

    // Whether the latest lap to complete had this parity. A new barrier counts as having completed lap -1.
    LLMC_DEVICE bool completed(uint32_t parity) {
        uint32_t done = 0;
#if LLMC_HAS_HOPPER
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, 1000; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
#elif LLMC_HAS_AMPERE
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
#endif
        return done != 0;
    }
};

// With TMA a warp loads a whole slot. cp.async moves only 16 bytes an instruction, which takes several.
LLMC_DEVICE bool has_bulk_copies() { return LLMC_HAS_HOPPER; }

// A run of 16-byte packets on its way to shared memory. Unless a copy is told to `keep` them, they are the first to
// leave the L2 cache.
struct CopyRun {
    uint4* to;
    const uint4* from;
    int packets;
};

// On sm_120, a bulk copy that names the cluster's memory calls a routine of the driver's, which takes gigabytes.
#if LLMC_ARCH >= 1000
#define LLMC_OWN_SHARED "shared::cta"
#else
#define LLMC_OWN_SHARED "shared::cluster"
#endif

// By TMA. A whole warp starts copying the runs of its first `runs` lanes, which are `packets` in all, and arrives once.
LLMC_DEVICE void copy_runs_async(const CopyRun& own, int runs, int packets, bool keep, PolledMbarrier& full) {
#if LLMC_HAS_HOPPER
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t barrier = shared_address(&full);
    const uint64_t policy = eviction_policy(keep ? Eviction::Normal : Eviction::First);
    if (lane == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(packets * 16) : "memory");
    }
    __syncwarp();
    if (lane < runs) {
        asm volatile("cp.async.bulk." LLMC_OWN_SHARED
                     ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
                         shared_address(own.to)),
                     "l"(own.from), "r"(own.packets * 16), "r"(barrier), "l"(policy)
                     : "memory");
    }
#endif
}
#undef LLMC_OWN_SHARED

// By cp.async. kLanes adjacent lanes share a run of at most kMost packets. Each arrives when its own copies have
// landed.
template <int kLanes, int kMost>
LLMC_DEVICE void copy_shared_run_async(const CopyRun& run, bool keep, PolledMbarrier& full) {
#if LLMC_HAS_AMPERE
    const int first = threadIdx.x % kLanes;
    const uint32_t to = shared_address(run.to + first);
    const uint64_t policy = eviction_policy(keep ? Eviction::Normal : Eviction::First);
#pragma unroll
    for (int p = 0; p < kMost; p += kLanes) {
        if (first + p >= run.packets) continue;
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to + 16 * p),
                     "l"(run.from + first + p), "l"(policy)
                     : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
#endif
}

// An L2 prefetch, by a whole warp. `from` is a multiple of 16.
LLMC_DEVICE void prefetch_to_l2(const void* from, int bytes) {
    const int lane = threadIdx.x % kWarpSize;
#if LLMC_HAS_HOPPER
    if (lane == 0 && bytes >= 16) prefetch_l2(from, bytes & ~15);
#else
    for (int at = lane * 128; at < bytes; at += kWarpSize * 128) prefetch_l2(static_cast<const char*>(from) + at);
#endif
}

}  // namespace llmc::cuda
