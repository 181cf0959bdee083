// One warp's part of multiplying a slot's kTileRows weight rows by the inputs of N sequences.
// Lane (g, t) = (lane / 4, lane % 4) reads every 16th packet of weight row g. The order of columns within a sum is
// free, so a packet goes into the tensor cores as it is.
#pragma once

#include "llmc/cuda/mma.cuh"
#include "llmc/decode/fused_plan.cuh"

namespace llmc::cuda {

struct TileOperands {
    const uint4 *weights, *inputs;
    int weight_stride, input_stride, packets, N;
};

inline constexpr int kSquadPackets = 4 * kSquadWarps;  // of each row, that a squad takes at once

// sums is (N, kTileRows, kSquadWarps), of which this warp writes its own last index.
template <class T>
LLMC_DEVICE void multiply_tile(float* sums, const TileOperands& tile) {
    const int g = lane_index() / 4, t = lane_index() % 4, member = warp_index() % kSquadWarps;
    const uint4* weights = tile.weights + g * tile.weight_stride;
    const auto sum_at = [&](int n, int row) -> float& { return sums[(n * kTileRows + row) * kSquadWarps + member]; };
    if constexpr (dtype_of<T> == DType::BF16) {
        const uint4* inputs = tile.inputs + g * tile.input_stride;
        float even[4] = {}, odd[4] = {};
#pragma unroll
        for (int first = 0; first < kMaxChunkPackets; first += kSquadPackets) {
            const int p = first + 4 * member + t;
            const uint4 w = p < tile.packets ? weights[p] : uint4{};
            const uint4 x = p < tile.packets && g < tile.N ? inputs[p] : uint4{};
            mma_bf16(even, {x.x, 0, x.y, 0}, w.x, w.y);
            mma_bf16(odd, {x.z, 0, x.w, 0}, w.z, w.w);
        }
        if (g < tile.N) sum_at(g, 2 * t) = even[0] + odd[0], sum_at(g, 2 * t + 1) = even[1] + odd[1];
    } else {
        for (int n = 0; n < tile.N; n++) {
            float sum = 0.0f;
#pragma unroll 4
            for (int p = 4 * member + t; p < tile.packets; p += kSquadPackets) {
                const f128 w = as_packed<float>(weights[p]),
                           x = as_packed<float>(tile.inputs[n * tile.input_stride + p]);
#pragma unroll
                for (int i = 0; i < f128::size; i++) sum = fmaf(w[i], x[i], sum);
            }
            sum = warp_reduce<4>(sum, Sum{});
            if (t == 0) sum_at(n, g) = sum;
        }
    }
}

}  // namespace llmc::cuda
