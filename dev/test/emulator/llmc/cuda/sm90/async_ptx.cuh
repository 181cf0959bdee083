// Replaces llmc/cuda/sm90/async_ptx.cuh in the emulator. A TMA load lands at once, which shows a slot that is refilled
// too soon.
#pragma once

#include <mutex>

#include "llmc/cuda/common/ptx.cuh"
#include "llmc/cuda/sm90/tensor_map.h"

namespace llmc::cuda::sm90 {

inline uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(static_cast<const char*>(pointer) - static_cast<char*>(emulator::shared_memory()));
}

template <class T>
T* in_block(T* own, int rank) {
    return reinterpret_cast<T*>(static_cast<char*>(emulator::shared_memory(rank)) + shared_address(own));
}

// Where a byte of shared memory lies once its packets are swizzled.
inline char* swizzled(uint32_t address, int rank = -1) {
    return static_cast<char*>(emulator::shared_memory(rank)) + (address ^ (address >> 7 & 7) << 4);
}

struct alignas(8) Mbarrier {
    int32_t bytes;
    uint8_t arrivals, pending, phase;

    void init(int count) { *this = {0, static_cast<uint8_t>(count), static_cast<uint8_t>(count), 0}; }
    void arrive() { update(1, 0); }
    void arrive_expecting(int expected) { update(1, expected); }
    void arrive_in_block(int rank) { in_block(this, rank)->arrive(); }
    void wait(int parity) {
        while (__atomic_load_n(&phase, __ATOMIC_ACQUIRE) == parity) emulator::pause();
    }

    void update(int arrived, int more_bytes) {
        static std::mutex mutex;
        const std::lock_guard<std::mutex> lock(mutex);
        if (arrived > pending) emulator::stop("too many arrivals at a barrier");
        pending -= arrived;
        bytes += more_bytes;
        if (pending > 0 || bytes != 0) return;
        pending = arrivals;
        __atomic_store_n(&phase, phase ^ 1, __ATOMIC_RELEASE);
    }
};

inline void sync_cluster() { emulator::cluster_barrier(); }

inline void copy_panel(void* shared, int rank, const TensorMap& map, int column, int row, int plane) {
    const auto field = [&](int i) { return static_cast<int64_t>(map.opaque[i]); };
    const int64_t row_bytes = 2 * field(1), rows = field(2);
    if (shared_address(shared) % 1024 != 0 || plane < 0 || plane >= field(3)) emulator::stop("a bad panel copy");
    for (int at = 0; at < kPanelBytes; at += 16) {
        const int64_t r = row + at / kPanelRowBytes, byte = 2 * column + at % kPanelRowBytes;
        char* to = swizzled(shared_address(shared) + at, rank);
        if (r < 0 || r >= rows || byte >= row_bytes) {
            std::memset(to, 0, 16);
        } else {
            std::memcpy(to, reinterpret_cast<const char*>(map.opaque[0]) + (plane * rows + r) * row_bytes + byte, 16);
        }
    }
}

inline void tma_load_panel(void* shared, const TensorMap& map, int column, int row, int plane, Mbarrier& full) {
    copy_panel(shared, -1, map, column, row, plane);
    full.update(0, -kPanelBytes);
}

inline void tma_stream_panel(void* shared, const TensorMap& map, int column, int row, Mbarrier& full) {
    tma_load_panel(shared, map, column, row, 0, full);
}

inline void prefetch_tensor_map(const TensorMap&) {}

inline void tma_multicast_panel(void* shared, const TensorMap& map, int column, int row, Mbarrier& full) {
    for (int rank = 0; rank < 2; rank++) {
        copy_panel(shared, rank, map, column, row, 0);
        in_block(&full, rank)->update(0, -kPanelBytes);
    }
}

inline void tma_load_bytes(void* shared, const void* global, int bytes, Mbarrier& full) {
    std::memcpy(emulator::checked_alignment(static_cast<uint4*>(shared)),
                emulator::checked_alignment(static_cast<const uint4*>(global)), bytes);
    full.update(0, -bytes);
}

inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [&](int shift) {
        const auto of = [shift](uint32_t word) { return widen(bf16{static_cast<uint16_t>(word >> shift)}); };
        return fmaf(of(a), of(b), of(c));
    };
    return pack_bf16x2(half(0), half(16));
}

template <bool kStreaming = false, class Bits>
void store_bits_if(bool wanted, void* global, Bits bits) {
    if (wanted) *static_cast<Bits*>(global) = bits;
}

template <int kPerThread>
void shrink_registers() {}
template <int kPerThread>
void grow_registers() {}

inline void store_matrices(void* shared_row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
    const uint32_t mine[4] = {m0, m1, m2, m3};
    const emulator::Offer* lanes = emulator::warp_exchange(mine, sizeof mine);
    const int lane = emulator::current->lane;
    for (int c = 0; c < 4; c++) {
        std::memcpy(static_cast<char*>(shared_row) + 4 * c, lanes[lane % 8 * 4 + c].bytes + lane / 8 * 4, 4);
    }
}

}  // namespace llmc::cuda::sm90
