// Hopper's asynchronous instructions but wgmma: mbarriers, TMA loads, and the register pool (setmaxnreg). TMA, the
// Tensor Memory Accelerator, copies a whole tile to shared memory on the word of one thread, and reports to an
// mbarrier. The emulator replaces this file.
#pragma once

#include "llmc/cuda/common/row_ptx.cuh"
#include "llmc/cuda/sm90/tensor_map.h"

// These instructions exist on sm_90a alone, and their kernels are launched nowhere else.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LLMC_SM90A(...) asm volatile(__VA_ARGS__)
#else
#define LLMC_SM90A(...) __trap()
#endif

namespace llmc::cuda::sm90 {

// A barrier in shared memory, at which arriving and waiting are separate acts. A phase ends when `arrivals` threads
// have arrived and all the bytes that they announced have landed, and then the next phase begins.
struct Mbarrier {
    uint64_t state;

    LLMC_DEVICE void init(int arrivals) {
        LLMC_SM90A("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    LLMC_DEVICE void arrive() {
        LLMC_SM90A("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    LLMC_DEVICE void arrive_expecting(int bytes) {
        LLMC_SM90A("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                   : "memory");
    }
    // At the barrier with the same address in another block of the cluster.
    LLMC_DEVICE void arrive_in_block(int rank) {
        LLMC_SM90A(
            "{.reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [peer];}" ::
                "r"(shared_address(this)),
            "r"(rank)
            : "memory");
    }
    // Until the phase of that parity has ended. A new barrier counts as having ended a phase of parity 1.
    LLMC_DEVICE void wait(int parity) {
        LLMC_SM90A(
            "{.reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again;}" ::
                "r"(shared_address(this)),
            "r"(parity)
            : "memory");
    }
};

// After barriers are initialised, and before a block of a cluster exits. All threads of the cluster take part.
LLMC_DEVICE void sync_cluster() {
    LLMC_SM90A("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Starts copying the panel whose corner is there. Its bytes count towards `full`.
LLMC_DEVICE void tma_load_panel(void* shared, const TensorMap& map, int column, int row, int plane, Mbarrier& full) {
    LLMC_SM90A(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(shared)),
        "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(shared_address(&full))
        : "memory");
}

// The same for data that is read once, which L2 is told to evict first.
LLMC_DEVICE void tma_stream_panel(void* shared, const TensorMap& map, int column, int row, Mbarrier& full) {
    LLMC_SM90A(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(column), "r"(row), "r"(0), "r"(shared_address(&full)), "l"(eviction_policy(Eviction::First))
        : "memory");
}

// Fetches a tensor map, so that the first copy need not wait for it.
LLMC_DEVICE void prefetch_tensor_map([[maybe_unused]] const TensorMap& map) {
    LLMC_SM90A("prefetch.tensormap [%0];" ::"l"(&map));
}

// TMA multicast: one read of L2 fills both blocks of a cluster of two, and counts towards each one's own barrier.
LLMC_DEVICE void tma_multicast_panel(void* shared, const TensorMap& map, int column, int row, Mbarrier& full) {
    LLMC_SM90A(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(column), "r"(row), "r"(0), "r"(shared_address(&full)), "h"(uint16_t{3})
        : "memory");
}

// A run of bytes, with no tensor map. Both addresses and the size are multiples of 16.
LLMC_DEVICE void tma_load_bytes(void* shared, const void* global, int bytes, Mbarrier& full) {
    LLMC_SM90A("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&full))
               : "memory");
}

LLMC_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    LLMC_SM90A("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Stores under a predicate. Given an `if`, the compiler would move the arithmetic that feeds them into a branch.
template <bool kStreaming>
LLMC_DEVICE void store_bits_if(bool wanted, void* global, uint4 bits) {
#define LLMC_STORE(policy)                                                \
    LLMC_SM90A("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global" policy \
               ".v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(int{wanted}),     \
               "l"(global), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w))
    if constexpr (kStreaming) {
        LLMC_STORE(".cs");
    } else {
        LLMC_STORE("");
    }
#undef LLMC_STORE
}
LLMC_DEVICE void store_bits_if(bool wanted, void* global, uint2 bits) {
    LLMC_SM90A("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(int{wanted}),
               "l"(global), "r"(bits.x), "r"(bits.y));
}

// A whole warpgroup gives registers back to the block's pool, or takes them from it. That is how a producer, which
// needs few, pays for the consumers' accumulators.
template <int kPerThread>
LLMC_DEVICE void shrink_registers() {
    LLMC_SM90A("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kPerThread));
}
template <int kPerThread>
LLMC_DEVICE void grow_registers() {
    LLMC_SM90A("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kPerThread));
}

// stmatrix, the inverse of load_matrices.
LLMC_DEVICE void store_matrices(void* shared_row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
    LLMC_SM90A("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared_row)),
               "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

}  // namespace llmc::cuda::sm90
