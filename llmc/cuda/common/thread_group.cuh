// A thread group: the first kThreads threads of a block, which synchronise, reduce and scan without the rest. It uses a
// named barrier in place of __syncthreads, so a block's other warps are free to do something else.
#pragma once

#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

LLMC_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
LLMC_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

template <class T>
struct Prefix {
    T before, total;  // over the threads of lower rank, and over all
};

// An exclusive prefix sum over the lanes.
template <class T>
LLMC_DEVICE Prefix<T> warp_prefix(T value) {
    T through = value;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
        const T lower = __shfl_up_sync(kAllLanes, through, step);
        if (lane_index() >= step) through += lower;
    }
    const T before = __shfl_up_sync(kAllLanes, through, 1);
    return {lane_index() == 0 ? T{} : before, __shfl_sync(kAllLanes, through, kWarpSize - 1)};
}

template <int kGroupThreads>
struct ThreadGroup {
    static constexpr int kThreads = kGroupThreads, kWarps = kThreads / kWarpSize;
    static constexpr int kBarrier = 1;

    static LLMC_DEVICE int rank() { return static_cast<int>(threadIdx.x); }
    static LLMC_DEVICE void sync() { named_barrier(kBarrier, kThreads); }

    // T{} must be the identity of `combine`.
    template <class T, class Combine>
    static LLMC_DEVICE T reduce(T value, Combine combine) {
        return warp_reduce(one_warp_per_lane(warp_reduce(value, combine)), combine);
    }

    template <class T>
    static LLMC_DEVICE Prefix<T> prefix(T value) {
        const Prefix<T> lanes = warp_prefix(value), warps = warp_prefix(one_warp_per_lane(lanes.total));
        return {__shfl_sync(kAllLanes, warps.before, warp_index()) + lanes.before, warps.total};
    }

  private:
    // Lane w of every warp gets warp w's value, and the remaining lanes T{}.
    template <class T>
    static LLMC_DEVICE T one_warp_per_lane(T value) {
        __shared__ T per_warp[kWarps];
        if (lane_index() == 0) per_warp[warp_index()] = value;
        sync();
        value = lane_index() < kWarps ? per_warp[lane_index()] : T{};
        sync();
        return value;
    }
};

}  // namespace llmc::cuda
