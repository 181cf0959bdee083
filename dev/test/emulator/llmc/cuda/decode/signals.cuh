// Replaces llmc/cuda/decode/signals.cuh in the emulator.
#pragma once

#include "llmc/cuda/common/launch.cuh"
#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

template <class Word>
void store_relaxed(Word* address, Word word) {
    __atomic_store_n(emulator::checked_alignment(address), word, __ATOMIC_RELAXED);
}

inline uint4 load128_relaxed(const void* address) {
    const auto* words =
        reinterpret_cast<const uint64_t*>(emulator::checked_alignment(static_cast<const uint4*>(address)));
    const uint64_t halves[2] = {__atomic_load_n(words, __ATOMIC_RELAXED), __atomic_load_n(words + 1, __ATOMIC_RELAXED)};
    return bit_cast<uint4>(halves);
}

inline void increment_release(uint32_t* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }
inline uint32_t load_acquire(const uint32_t* counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }

struct PolledMbarrier {
    int16_t expected, arrived;
    uint32_t lap;

    void init(int arrivals) { *this = {static_cast<int16_t>(arrivals), 0, 0}; }
    void arrive() {
        if (++arrived == expected) arrived = 0, lap++;
    }
    bool completed(uint32_t parity) const { return lap % 2 != parity; }
};

inline bool has_bulk_copies() { return emulator::limits.arch >= 90; }

struct CopyRun {
    uint4* to;
    const uint4* from;
    int packets;
};

// The bytes land at once, which shows a slot that is refilled too early. Other warps run before the lap completes.
inline void copy_runs_async(const CopyRun& own, int runs, int packets, bool, PolledMbarrier& full) {
    for (int run = 0; run < runs; run++) packets -= __shfl_sync(~0u, own.packets, run);
    if (packets != 0) emulator::stop("the runs do not add up");
    if (emulator::current->lane < runs) {
        std::memcpy(emulator::checked_alignment(own.to), emulator::checked_alignment(own.from),
                    own.packets * sizeof(uint4));
    }
    __syncwarp();
    if (emulator::current->lane == 0) full.arrive();
    __syncwarp();
}

template <int kLanes, int kMost>
void copy_shared_run_async(const CopyRun& run, bool, PolledMbarrier& full) {
    if (run.packets > kMost) emulator::stop("the run is too long");
    for (int p = static_cast<int>(threadIdx.x % kLanes); p < run.packets; p += kLanes) {
        *emulator::checked_alignment(run.to + p) = *emulator::checked_alignment(run.from + p);
    }
    __syncwarp();
    full.arrive();
    __syncwarp();
}

inline void prefetch_to_l2(const void* from, int) { emulator::checked_alignment(static_cast<const uint4*>(from)); }

}  // namespace llmc::cuda
