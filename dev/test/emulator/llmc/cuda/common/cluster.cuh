// The emulator's twin of llmc/cuda/common/cluster.cuh.
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

struct alignas(8) ClusterMailbox {
    uint64_t posts;  // of all uses so far
};

constexpr bool has_clusters() { return true; }

inline void open_mailboxes(ClusterMailbox* mailboxes, int count) {
    if (threadIdx.x == 0 && threadIdx.y == 0) std::fill(mailboxes, mailboxes + count, ClusterMailbox{0});
}

inline void await_open_mailboxes() { emulator::cluster_barrier(); }

template <class T>
T* in_block(int rank, T* mine) {
    const auto offset = reinterpret_cast<char*>(mine) - static_cast<char*>(emulator::shared_memory());
    return reinterpret_cast<T*>(static_cast<char*>(emulator::shared_memory(rank)) + offset);
}

inline void post(int rank, float2* slot, float2 value, ClusterMailbox* mailbox) {
    *in_block(rank, slot) = value;
    atomicAdd(&in_block(rank, mailbox)->posts, uint64_t{1});
}

inline void collect(ClusterMailbox* mailbox, int messages, unsigned use) {
    const uint64_t goal = (uint64_t{use} + 1) * messages;
    while (atomicAdd(&mailbox->posts, uint64_t{0}) < goal) spin_pause();
    if (atomicAdd(&mailbox->posts, uint64_t{0}) > goal) emulator::stop("a post came before its mailbox was collected");
}

}  // namespace llmc::cuda
