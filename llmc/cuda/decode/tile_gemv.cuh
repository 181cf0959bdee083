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

// A lane's place in the tiles of one GEMV. It is worked out once, and held in registers: the plan is in constant
// memory, which the compiler would read again after every barrier, and a slot's arithmetic is too short to hide that.
struct TileLane {
    const uint4* inputs;  // (N, input_stride)
    int input_stride, N;
    int chunk_packets, row_packets;
    int g, t, member;       // the last is its warp's rank in the warpgroup
    int first_weight, sum;  // of its weight row: in a slot, and in a sequence's (kTileRows, kWarpgroupWarps) sums

    LLMC_DEVICE TileLane(const uint4* inputs_, const GemvShape& shape, int chunk_packets_, int N_)
        : inputs(inputs_),
          input_stride(shape.input_stride),
          N(N_),
          chunk_packets(chunk_packets_),
          row_packets(shape.row_packets),
          g(lane_index() / 4),
          t(lane_index() % 4),
          member(warp_index() % kWarpgroupWarps),
          first_weight(row_in_slot(g % 2 * 4 + g / 2, chunk_packets)),
          sum((g % 2 * 4 + g / 2) * kWarpgroupWarps + member) {}

    LLMC_DEVICE int packets_in(int chunk) const { return min(chunk_packets, row_packets - chunk * chunk_packets); }
    // Its column of the right operand, when the sequences from n on are multiplied.
    LLMC_DEVICE const uint4* input_from(int n) const { return inputs + min(n + g / 2, N - 1) * input_stride; }
    LLMC_DEVICE float& sum_of(float* sums, int n) const { return sums[n * kTileRows * kWarpgroupWarps + sum]; }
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

// Multiplies a slot, which is that chunk of its rows. sums is (N, kTileRows, kWarpgroupWarps), of which this warp
// writes its own last index.
template <class T>
LLMC_DEVICE void multiply_tile(float* sums, const uint4* slot, int chunk, const TileLane& lane) {
    const int first = 4 * lane.member + lane.t, done = chunk * lane.chunk_packets, packets = lane.packets_in(chunk);
    const uint4* weights = slot + lane.first_weight;
    if constexpr (sizeof(T) == 2) {
#pragma unroll 1
        for (int n = 0; n < lane.N; n += 4) {
            const uint4* input = lane.input_from(n) + done + first;
            QuadGemv<T> gemv(weights + first, reinterpret_cast<const uint32_t*>(input) + lane.g % 2);
            // Long unrolled runs first: six are a whole row of 768 bf16 values.
            int left = packets;
            if (left >= 6 * kWarpgroupPackets) gemv.template add<6>(), left -= 6 * kWarpgroupPackets;
#pragma unroll 1
            for (; left >= 2 * kWarpgroupPackets; left -= 2 * kWarpgroupPackets) gemv.template add<2>();
#pragma unroll 1
            for (; left > 0; left -= kWarpgroupPackets) gemv.template add<1>(first < left);
            if (n + lane.t < lane.N) lane.sum_of(sums, n + lane.t) = gemv.sum();
        }
    } else {
        for (int n = 0; n < lane.N; n++) {
            float sum = 0.0f;
#pragma unroll 4
            for (int p = first; p < packets; p += kWarpgroupPackets) {
                const f128 w = as_packed<float>(weights[p]),
                           x = as_packed<float>(lane.inputs[n * lane.input_stride + done + p]);
#pragma unroll
                for (int i = 0; i < f128::size; i++) sum = fmaf(w[i], x[i], sum);
            }
            sum = warp_reduce<4>(sum, Sum{});
            if (lane.t == 0) lane.sum_of(sums, n) = sum;
        }
    }
}

// The same for quantised slots, where a packet has two or four parts. Even parts go in as row g of the left operand
// and odd ones as row g + 8, so each of a sequence's two columns takes whole packets of its input.
template <class E, WeightFormat kFormat>
class QuantisedTiles {
  public:
    LLMC_DEVICE QuantisedTiles(const TileLane& lane, const GemvShape& shape)
        : lane_(lane),
          width_(shape.packets),
          chunk_inputs_(kParts * (kRun == kRunPackets ? lane.chunk_packets : lane.chunk_packets / kRun * kRunPackets)),
          own_(lane.member % 2 * 4 + lane.t),
          first_run_(lane.member / 2 * kRun),
          first_input_(4 * lane.member * kParts + 4 * (lane.g % 2) + lane.t) {}

    LLMC_DEVICE void multiply(float* sums, const uint4* slot, int chunk) const {
        // Turns that lie wholly within both rows go in batches, unchecked.
        const int skipped = chunk * chunk_inputs_, batched_end = min(skipped + chunk_inputs_, width_) - kBatchInputs;
        const uint4* const weights = slot + lane_.first_weight;
        int n = 0;
#pragma unroll 1
        do {
            const uint4* input = lane_.input_from(n) + first_input_;
            int at = skipped, run = first_run_;
            float dots[2][4] = {};
            const auto add = [&](int turn, auto checked) {
                const uint4* const own_run = weights + run + turn * 2 * kRun;
                const uint4 packet = own_run[own_];
                const auto scale = Format::scale_of(own_run, own_);
#pragma unroll
                for (int j = 0; j < kParts; j += 2) {
                    const uint4 even = Format::part(packet, j, scale), odd = Format::part(packet, j + 1, scale);
                    const int index = at + turn * kTurnInputs + 4 * j;
                    const uint4 x = !checked() || first_input_ + index < width_ ? input[index] : uint4{};
                    mma_16bit<E>(dots[0], {even.x, odd.x, even.y, odd.y}, x.x, x.y);
                    mma_16bit<E>(dots[1], {even.z, odd.z, even.w, odd.w}, x.z, x.w);
                }
            };
#pragma unroll 1
            for (; at <= batched_end; at += kBatchInputs, run += kBatch * 2 * kRun) {
#pragma unroll
                for (int i = 0; i < kBatch; i++) add(i, std::false_type{});
            }
#pragma unroll 1
            for (; run + lane_.member % 2 * 4 < lane_.packets_in(chunk); at += kTurnInputs, run += 2 * kRun)
                add(0, std::true_type{});
            if (n + lane_.t < lane_.N)
                lane_.sum_of(sums, n + lane_.t) = (dots[0][0] + dots[0][3]) + (dots[1][0] + dots[1][3]);
        } while ((n += 4) < lane_.N);
    }

  private:
    using Format = Codec<E, kFormat>;
    static constexpr int kParts = Format::kParts, kRun = run_stride(kFormat), kBatch = 4;
    static constexpr int kTurnInputs = kWarpgroupPackets * kParts, kBatchInputs = kBatch * kTurnInputs;

    TileLane lane_;
    int width_, chunk_inputs_;  // packets of an input, and those that go with one chunk
    int own_;                   // its packet of every second run
    int first_run_, first_input_;
};

}  // namespace llmc::cuda
