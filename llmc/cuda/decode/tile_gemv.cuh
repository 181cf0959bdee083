// The fused decoder's inner loop: one warp's part of multiplying a slot's 8 weight rows by the inputs of N sequences.
//
// Lane (g, t) = (lane / 4, lane % 4) reads every 16th packet of one weight row. mma.sync wants its operands in a layout
// of its own, but the order of columns within a sum is free, so a packet goes in as it is, with no ldmatrix: its even
// words as row g of the left operand, and its odd words as row g + 8. Each of four sequences has two columns of the
// right operand, one with its even words and one with its odd. Even times even, plus odd times odd, is the dot product,
// and the two mixed results are dropped. FP32 builds use ordinary multiply-adds.
#pragma once

#include "llmc/cuda/common/mma.cuh"
#include "llmc/cuda/decode/fused_plan.cuh"
#include "llmc/cuda/matmul/quantised.cuh"

namespace llmc::cuda {

struct TileOperands {
    const uint4 *weights, *inputs;
    int chunk_packets, input_stride, packets, N;
};

inline constexpr int kWarpgroupPackets = 4 * kWarpgroupWarps;  // of each row, that a warpgroup takes at once

// Four sequences. `weights` and `words` are at this lane's first packet.
template <class T>
class QuadGemv {
  public:
    LLMC_DEVICE QuadGemv(const uint4* weights, const uint32_t* words) : weights_(weights), words_(words) {}

    // Takes kCount more packets. Two accumulators take turns, so that an mma.sync need not wait for the one before.
    template <int kCount>
    LLMC_DEVICE void add(bool inside = true) {
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const uint4 w = inside ? weights_[i * kWarpgroupPackets] : uint4{};
            const uint32_t* x = words_ + 4 * i * kWarpgroupPackets;
            mma_16bit<T>(sums_[i % 2], {w.x, w.y, w.z, w.w}, inside ? x[0] : 0, inside ? x[2] : 0);
        }
        weights_ += kCount * kWarpgroupPackets, words_ += 4 * kCount * kWarpgroupPackets;
    }

    // Of this lane's weight row, for sequence t.
    LLMC_DEVICE float sum() const { return (sums_[0][0] + sums_[0][3]) + (sums_[1][0] + sums_[1][3]); }

  private:
    const uint4* weights_;
    const uint32_t* words_;
    float sums_[2][4] = {};
};

// sums is (N, kTileRows, kWarpgroupWarps), of which this warp writes its own last index. The slot starts at packet
// `done` of its rows.
template <class T>
LLMC_DEVICE void multiply_tile(float* sums, TileOperands tile, int done) {
    tile.inputs += done;
    const int g = lane_index() / 4, t = lane_index() % 4, member = warp_index() % kWarpgroupWarps;
    const int row = g % 2 * 4 + g / 2, first = 4 * member + t;
    const uint4* weights = tile.weights + row_in_slot(row, tile.chunk_packets);
    const auto sum_at = [&](int n) -> float& { return sums[(n * kTileRows + row) * kWarpgroupWarps + member]; };
    if constexpr (sizeof(T) == 2) {
#pragma unroll 1
        for (int n = 0; n < tile.N; n += 4) {
            const uint4* input = tile.inputs + min(n + g / 2, tile.N - 1) * tile.input_stride;
            QuadGemv<T> gemv(weights + first, reinterpret_cast<const uint32_t*>(input + first) + g % 2);
            // Long unrolled runs first: six are a whole row of 768 bf16 values.
            int left = tile.packets;
            if (left >= 6 * kWarpgroupPackets) gemv.template add<6>(), left -= 6 * kWarpgroupPackets;
#pragma unroll 1
            for (; left >= 2 * kWarpgroupPackets; left -= 2 * kWarpgroupPackets) gemv.template add<2>();
#pragma unroll 1
            for (; left > 0; left -= kWarpgroupPackets) gemv.template add<1>(first < left);
            if (n + t < tile.N) sum_at(n + t) = gemv.sum();
        }
    } else {
        for (int n = 0; n < tile.N; n++) {
            float sum = 0.0f;
#pragma unroll 4
            for (int p = first; p < tile.packets; p += kWarpgroupPackets) {
                const f128 w = as_packed<float>(weights[p]),
                           x = as_packed<float>(tile.inputs[n * tile.input_stride + p]);
#pragma unroll
                for (int i = 0; i < f128::size; i++) sum = fmaf(w[i], x[i], sum);
            }
            sum = warp_reduce<4>(sum, Sum{});
            if (t == 0) sum_at(n) = sum;
        }
    }
}

// The same for a quantised slot, where a packet has two or four parts. Even parts go in as row g of the left operand
// and odd ones as row g + 8, so each of a sequence's two columns takes whole packets of its input, which has `width`.
template <class E, WeightFormat kFormat>
LLMC_DEVICE void multiply_quantised_tile(float* sums, const TileOperands& tile, int done, int width) {
    using Format = Codec<E, kFormat>;
    constexpr int kParts = Format::kParts, kRun = run_stride(kFormat), kBatch = 4;
    if constexpr (kParts == 1) {
        multiply_tile<E>(sums, tile, done);
    } else {
        const int g = lane_index() / 4, t = lane_index() % 4, member = warp_index() % kWarpgroupWarps;
        const int row = g % 2 * 4 + g / 2, own = member % 2 * 4 + t;  // its packet of every second run
        const int skipped = kRun == kRunPackets ? done : done / kRun * kRunPackets;
        // This loop is bound by its instructions, so turns that lie wholly within both rows go in batches, unchecked.
        const int batches =
            min(tile.packets / (2 * kRun * kBatch), (width - skipped * kParts) / (kWarpgroupPackets * kParts * kBatch));
        const uint4* const weights = tile.weights + row_in_slot(row, tile.chunk_packets);
#pragma unroll 1
        for (int n = 0; n < tile.N; n += 4) {
            const uint4* input = tile.inputs + min(n + g / 2, tile.N - 1) * tile.input_stride;
            int at = (skipped + 4 * member) * kParts + 4 * (g % 2) + t;
            float dots[2][4] = {};
            const uint4* run = weights + member / 2 * kRun;
            const auto add = [&](auto checked) {
                const uint4 packet = run[own];
                const auto scale = Format::scale_of(run, own);
#pragma unroll
                for (int j = 0; j < kParts; j += 2) {
                    const uint4 even = Format::part(packet, j, scale), odd = Format::part(packet, j + 1, scale);
                    const uint4 x = !checked() || at + 4 * j < width ? input[at + 4 * j] : uint4{};
                    mma_16bit<E>(dots[0], {even.x, odd.x, even.y, odd.y}, x.x, x.y);
                    mma_16bit<E>(dots[1], {even.z, odd.z, even.w, odd.w}, x.z, x.w);
                }
                run += 2 * kRun, at += kWarpgroupPackets * kParts;
            };
#pragma unroll 1
            for (int batch = 0; batch < batches; batch++) {
#pragma unroll
                for (int i = 0; i < kBatch; i++) add(std::false_type{});
            }
#pragma unroll 1
            while (run - weights + member % 2 * 4 < tile.packets) add(std::true_type{});
            if (n + t < tile.N)
                sums[((n + t) * kTileRows + row) * kWarpgroupWarps + member] =
                    (dots[0][0] + dots[0][3]) + (dots[1][0] + dots[1][3]);
        }
    }
}

}  // namespace llmc::cuda
