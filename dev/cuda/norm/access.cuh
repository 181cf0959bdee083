// What lets one kernel be several variants: accesses of kWidth elements, and a row held in registers at any such width.
#pragma once

#include "llmc/cuda/layernorm/values.cuh"

namespace llmc::lab {

using namespace cuda;
using norm::Floats;
using norm::floats_from;
using norm::RowTeam;

template <class floatX>
inline constexpr int kPacked = Packed128<floatX>::size;

// kWidth is 1, 2 or kPacked, and each is one instruction.
template <int kWidth, class floatX>
LLMC_DEVICE Floats<kWidth> load(const floatX* from) {
    if constexpr (kWidth != 2) {
        return norm::load_floats<kWidth>(from);
    } else if constexpr (sizeof(floatX) == 4) {
        const float2 pair = *reinterpret_cast<const float2*>(from);
        return {{pair.x, pair.y}};
    } else {
        const float2 pair = unpack_pair<floatX>(*reinterpret_cast<const uint32_t*>(from));
        return {{pair.x, pair.y}};
    }
}

template <int kWidth, class floatX>
LLMC_DEVICE void store(floatX* to, const Floats<kWidth>& values) {
    if constexpr (kWidth != 2) {
        norm::store_floats(to, values);
    } else if constexpr (sizeof(floatX) == 4) {
        *reinterpret_cast<float2*>(to) = {values[0], values[1]};
    } else {
        *reinterpret_cast<uint32_t*>(to) = pack_pair<floatX>(values[0], values[1]);
    }
}

// A lane holds 24 elements, so a warp holds exactly GPT-2's 768. Wider rows take more warps.
inline constexpr int kHeld = 24, kWarpColumns = kHeld * kWarpSize;

inline int team_threads(int64_t C) { return static_cast<int>(ceil_div(C, kWarpColumns)) * kWarpSize; }

// Blocks are (team, rows).
inline Launch team_launch(int64_t N, int64_t C, int block_size, cudaStream_t stream) {
    const int threads = team_threads(C), rows = block_size / threads;
    return {static_cast<unsigned>(ceil_div(N, rows)), dim3(threads, rows),
            static_cast<size_t>(norm::team_bytes(threads * rows, kWarpSize)), stream};
}

// A thread's columns, at constant offsets from its first. With kFull the width is whole warps and nothing is tested.
template <int kWidth, bool kFull>
struct HeldColumns {
    static constexpr int kLoads = kHeld / kWidth;
    int first, remaining;

    LLMC_DEVICE explicit HeldColumns(int C)
        : first(static_cast<int>(threadIdx.x / kWarpSize * kWarpColumns + threadIdx.x % kWarpSize * kWidth)),
          remaining(C - first) {}

    template <class Visit>
    LLMC_DEVICE void each(Visit visit) const {
#pragma unroll
        for (int k = 0; k < kLoads; k++) {
            if (kFull || k * kWarpSize * kWidth < remaining) visit(k, k * kWarpSize * kWidth);
        }
    }
};

}  // namespace llmc::lab
