// Replaces llmc/cuda/common/cluster.cuh in the emulator.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

struct alignas(8) ClusterBarrier {
    uint64_t messages;  // of all uses so far
};

constexpr bool has_clusters() { return true; }

inline void init_cluster_barrier(ClusterBarrier* barrier) { *barrier = {0}; }

inline void init_cluster_barriers(ClusterBarrier* barriers, int count) {
    if (threadIdx.x == 0 && threadIdx.y == 0) std::fill(barriers, barriers + count, ClusterBarrier{0});
}

inline void await_cluster_barriers() { emulator::cluster_barrier(); }

template <class T>
T* in_block(int rank, T* mine) {
    const auto offset = reinterpret_cast<char*>(mine) - static_cast<char*>(emulator::shared_memory());
    return reinterpret_cast<T*>(static_cast<char*>(emulator::shared_memory(rank)) + offset);
}

inline void dsmem_send(int rank, float2* slot, float2 value, ClusterBarrier* barrier) {
    *in_block(rank, slot) = value;
    atomicAdd(&in_block(rank, barrier)->messages, uint64_t{1});
}

inline void dsmem_wait(ClusterBarrier* barrier, int messages, unsigned use) {
    const uint64_t goal = (uint64_t{use} + 1) * messages;
    while (atomicAdd(&barrier->messages, uint64_t{0}) < goal) spin_pause();
    if (atomicAdd(&barrier->messages, uint64_t{0}) > goal)
        emulator::stop("a message came before the last round's were awaited");
}

}  // namespace llmc::cuda
