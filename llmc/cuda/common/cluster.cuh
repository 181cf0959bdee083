// Messages between the blocks of a cluster, through distributed shared memory (DSMEM). A message is an st.async into
// another block's shared memory, which an mbarrier there counts. Unlike a cluster barrier, that does not wait for the
// sender's global stores. Where there are no clusters, none of this may be called. The emulator replaces this file.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

// An mbarrier in dynamic shared memory, which counts the bytes that have reached this block.
struct alignas(8) ClusterBarrier {
    uint64_t state;
};

#if LLMC_HAS_HOPPER

LLMC_DEVICE constexpr bool has_clusters() { return true; }

// By one thread, in a kernel that synchronises its cluster itself afterwards.
LLMC_DEVICE void init_cluster_barrier(ClusterBarrier* barrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
}

// Or every thread of the cluster calls this once, and await_cluster_barriers before its first send or wait.
LLMC_DEVICE void init_cluster_barriers(ClusterBarrier* barriers, int count) {
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        for (int i = 0; i < count; i++) init_cluster_barrier(barriers + i);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

LLMC_DEVICE void await_cluster_barriers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes `value` to block `rank`. The two pointers are this block's own; that block's lie at the same offsets.
LLMC_DEVICE void dsmem_send(int rank, float2* slot, float2 value, ClusterBarrier* barrier) {
    asm volatile(
        "{.reg .b32 slot, box;\n"
        "mapa.shared::cluster.u32 slot, %0, %2;\n"
        "mapa.shared::cluster.u32 box, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [slot], {%3, %4}, [box];}" ::"r"(
            shared_address(slot)),
        "r"(shared_address(barrier)), "r"(rank), "f"(value.x), "f"(value.y)
        : "memory");
}

// The whole block waits for the `messages` sends of the barrier's `use`-th use, counted from 0. No send of the next use
// may be made before every thread has returned.
LLMC_DEVICE void dsmem_wait(ClusterBarrier* barrier, int messages, unsigned use) {
    const uint32_t box = shared_address(barrier);
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(box), "r"(8 * messages) : "memory");
    }
    for (uint32_t done = 0; !done;) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(box), "r"(use & 1)
                     : "memory");
    }
}

#else

LLMC_DEVICE constexpr bool has_clusters() { return false; }
LLMC_DEVICE void init_cluster_barriers(ClusterBarrier*, int) { __trap(); }
LLMC_DEVICE void init_cluster_barrier(ClusterBarrier*) { __trap(); }
LLMC_DEVICE void await_cluster_barriers() { __trap(); }
LLMC_DEVICE void dsmem_send(int, float2*, float2, ClusterBarrier*) { __trap(); }
LLMC_DEVICE void dsmem_wait(ClusterBarrier*, int, unsigned) { __trap(); }

#endif

}  // namespace llmc::cuda
