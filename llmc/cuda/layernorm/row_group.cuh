// The threads that share one row, and their all-reduce: part of a warp, some warps of a block, or a thread block
// cluster. A block is (threads of a row, rows), and a cluster's blocks are adjacent in a one-dimensional grid.
//
// A sum has up to three steps. A butterfly of shuffles sums each warp. The warps then publish their sums in shared
// memory and wait at one barrier, and a second butterfly adds those up. In a cluster, each warp writes its sum to every
// block through distributed shared memory (DSMEM), and each block waits on an mbarrier that counts the bytes.
#pragma once

#include "llmc/cuda/common/cluster.cuh"
#include "llmc/cuda/layernorm/tiles.h"
#include "llmc/cuda_utils.cuh"

namespace llmc::cuda::norm {

class RowGroup {
  public:
    // `shared` is reduction_bytes() of shared memory: two mbarriers, then two slots for each warp. Sums alternate
    // between the two (double buffering), so that a fast warp cannot overwrite a slot that a slow one has yet to read.
    LLMC_DEVICE RowGroup(void* shared, int cluster)
        : barriers_(static_cast<ClusterBarrier*>(shared)), cluster_(has_clusters() ? cluster : 1) {}

    // Before the first sum. Every thread of the group's blocks calls this, and then `sum` as often as all the others.
    LLMC_DEVICE void open() {
        if (cluster_ > 1) init_cluster_barriers(barriers_, 2);
    }

    // The group's threads, and this one's index among them.
    LLMC_DEVICE int size() const { return static_cast<int>(blockDim.x) * cluster_; }
    LLMC_DEVICE int thread_rank() const {
        return block_rank() * static_cast<int>(blockDim.x) + static_cast<int>(threadIdx.x);
    }

    // This cluster's index in the grid, their number, and this block's index in it. A lone block is a cluster of one.
    LLMC_DEVICE unsigned block() const { return blockIdx.x >> (__ffs(cluster_) - 1); }
    LLMC_DEVICE unsigned blocks() const { return gridDim.x >> (__ffs(cluster_) - 1); }
    LLMC_DEVICE int block_rank() const { return static_cast<int>(blockIdx.x) & (cluster_ - 1); }

    // Every thread gets the same bits. Two sums at once share their barrier.
    LLMC_DEVICE float sum(float value) { return reduce<false>({value, 0}).x; }
    // kEager takes more registers for less latency, and gives the same bits.
    template <bool kEager = false>
    LLMC_DEVICE float2 sum(float x, float y) {
        return reduce<true, kEager>({x, y});
    }

  private:
    template <bool kBoth, bool kEager = false>
    LLMC_DEVICE float2 reduce(float2 value) {
        const int threads = static_cast<int>(blockDim.x);
        if (threads < kWarpSize) return butterfly<kBoth>(value, threads);
        value = butterfly<kBoth>(value, kWarpSize);
        if (size() == kWarpSize) return value;

        // partials is this round's (warps) of the block's (rows, 2, warps). In a cluster, every block has all of them.
        const int lane = static_cast<int>(threadIdx.x % kWarpSize), warps = size() / kWarpSize;
        float2* partials = reinterpret_cast<float2*>(barriers_ + 2) + (2 * threadIdx.y + (round_ & 1)) * warps;
        float2* mine = partials + static_cast<unsigned>(thread_rank()) / kWarpSize;
        if (cluster_ > 1) {
            ClusterBarrier* barrier = barriers_ + (round_ & 1);
            if (round_ == 0) await_cluster_barriers();
            // Lane r sends this warp's sum to block r.
            if (lane < cluster_) dsmem_send(lane, mine, value, barrier);
            dsmem_wait(barrier, warps, round_ >> 1);
        } else {
            if (lane == 0) *mine = value;
            __syncthreads();
        }
        round_++;

        // With the usual numbers of warps, a thread adds their sums by itself, sooner than shuffles would and in their
        // order.
        const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
        const auto four = [&](int first) {
            const float4* pairs = reinterpret_cast<const float4*>(partials + first);
            const float4 a = pairs[0], b = pairs[1];
            return add(add({a.x, a.y}, {a.z, a.w}), add({b.x, b.y}, {b.z, b.w}));
        };
        if (kEager && warps == 4) return four(0);
        if (kEager && warps == 8) return add(four(0), four(4));
        if (kEager && warps == 16) return add(add(four(0), four(4)), add(four(8), four(12)));

        // Otherwise every warp adds up all the warps' sums, in the fewest lanes that are a power of two and hold them.
        const int lanes = min(kWarpSize, 1 << (32 - __clz(warps - 1)));
        value = {0, 0};
#pragma unroll 1
        for (int warp = lane & (lanes - 1); warp < warps; warp += lanes) {
            value.x += partials[warp].x;
            if (kBoth) value.y += partials[warp].y;
        }
        return butterfly<kBoth>(value, lanes);
    }

    // Sums over aligned groups of `lanes`, a power of two that is the same for the whole warp. At each step a lane
    // adds the value of the lane whose index differs in one bit, so all end with the total and none needs a broadcast.
    template <bool kBoth>
    static LLMC_DEVICE float2 butterfly(float2 value, int lanes) {
#pragma unroll
        for (int distance = 1; distance < kWarpSize; distance *= 2) {
            if (distance >= lanes) break;
            value.x += __shfl_xor_sync(kAllLanes, value.x, distance);
            if (kBoth) value.y += __shfl_xor_sync(kAllLanes, value.y, distance);
        }
        return value;
    }

    ClusterBarrier* barriers_;
    int cluster_;
    unsigned round_ = 0;
};

}  // namespace llmc::cuda::norm
