// The threads that share one row: part of a warp, some warps of a block, or a cluster of blocks.
// A block is (threads of a row, rows), and a cluster's blocks are adjacent in a one-dimensional grid.
#pragma once

#include "llmc/cuda/common/cluster.cuh"
#include "llmc/cuda/layernorm/tiles.h"
#include "llmc/cuda_utils.cuh"

namespace llmc::cuda::norm {

class RowTeam {
  public:
    // `shared` is team_bytes() of shared memory: two mailboxes, then two slots per warp. They are used in turn, so
    // that one barrier is enough for a sum.
    LLMC_DEVICE RowTeam(void* shared, int cluster)
        : mailboxes_(static_cast<ClusterBarrier*>(shared)), cluster_(has_clusters() ? cluster : 1) {}

    // Before the first sum. Every thread of the team's blocks calls this, and then `sum` as often as all the others.
    LLMC_DEVICE void open() {
        if (cluster_ > 1) init_cluster_barriers(mailboxes_, 2);
    }

    LLMC_DEVICE int size() const { return static_cast<int>(blockDim.x) * cluster_; }
    LLMC_DEVICE int member() const { return rank() * static_cast<int>(blockDim.x) + static_cast<int>(threadIdx.x); }

    // Blocks and clusters are counted alike.
    LLMC_DEVICE unsigned block() const { return blockIdx.x >> (__ffs(cluster_) - 1); }
    LLMC_DEVICE unsigned blocks() const { return gridDim.x >> (__ffs(cluster_) - 1); }
    LLMC_DEVICE int rank() const { return static_cast<int>(blockIdx.x) & (cluster_ - 1); }

    // Every member gets the same bits.
    LLMC_DEVICE float sum(float value) { return reduce<false>({value, 0}).x; }
    LLMC_DEVICE float2 sum(float x, float y) { return reduce<true>({x, y}); }

  private:
    template <bool kBoth>
    LLMC_DEVICE float2 reduce(float2 value) {
        const int threads = static_cast<int>(blockDim.x);
        if (threads < kWarpSize) return butterfly<kBoth>(value, threads);
        value = butterfly<kBoth>(value, kWarpSize);
        if (size() == kWarpSize) return value;

        const int lane = static_cast<int>(threadIdx.x % kWarpSize), warps = size() / kWarpSize;
        float2* partials = reinterpret_cast<float2*>(mailboxes_ + 2) + (2 * threadIdx.y + (round_ & 1)) * warps;
        float2* mine = partials + static_cast<unsigned>(member()) / kWarpSize;
        if (cluster_ > 1) {
            ClusterBarrier* mailbox = mailboxes_ + (round_ & 1);
            if (round_ == 0) await_cluster_barriers();
            if (lane < cluster_) dsmem_send(lane, mine, value, mailbox);
            dsmem_wait(mailbox, warps, round_ >> 1);
        } else {
            if (lane == 0) *mine = value;
            __syncthreads();
        }
        round_++;

        const int lanes = min(kWarpSize, 1 << (32 - __clz(warps - 1)));
        value = {0, 0};
#pragma unroll 1
        for (int warp = lane & (lanes - 1); warp < warps; warp += lanes) {
            value.x += partials[warp].x;
            if (kBoth) value.y += partials[warp].y;
        }
        return butterfly<kBoth>(value, lanes);
    }

    // Sums over aligned groups of `lanes`, a power of two that is the same for the whole warp.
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

    ClusterBarrier* mailboxes_;
    int cluster_;
    unsigned round_ = 0;
};

}  // namespace llmc::cuda::norm
