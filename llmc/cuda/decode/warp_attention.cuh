// One query against a run of cached keys, by one warp, with an online softmax: the core of decoding attention, both as
// a kernel of its own and in the fused decoder.
//
// A single query is too little for the tensor cores, and the work is bound by reading the cache. A few adjacent lanes
// share a key, eight columns each, so one coalesced load covers several keys: four, at head size 64. Each such set of
// lanes runs an online softmax of its own, in registers, and the sets are merged by shuffles only at the end. That
// gives a partial result, and MergedColumn combines those of several warps or blocks.
#pragma once

#include <cfloat>

#include "llmc/cuda/common/thread_group.cuh"
#include "llmc/ops/decode.h"

namespace llmc::cuda {

inline constexpr int kLaneColumns = 8;
inline constexpr int kMaxDecodeHeadSize = kLaneColumns * kWarpSize;

struct HeadShape {
    int HS = 0;
    int lane_bits = 0;   // log2 of the lanes that share a key
    float scale = 0.0f;  // of scores, which are kept in base 2

    HeadShape() = default;
    explicit HeadShape(int head_size) : HS(head_size), scale(kLog2E / std::sqrt(static_cast<float>(head_size))) {
        while (kLaneColumns << lane_bits < HS) lane_bits++;
    }

    LLMC_HOST_DEVICE int keys_per_load() const { return kWarpSize >> lane_bits; }
    // A partial result is HS weighted sums of values, the largest score, and the sum of the weights.
    LLMC_HOST_DEVICE int partial_floats() const { return HS + 2; }
};

// How the cached keys that a query sees, from `first_key` to just before its position, are cut into equal splits. It
// depends on that sequence alone, so other rows cannot change a result.
struct KeySplits {
    int first, count, length;

    LLMC_HOST_DEVICE KeySplits(int first_key, int position, int keys_per_split, int max_splits)
        : first(first_key), count(1), length(position - first_key) {
        const int keys = length;
        if (keys <= keys_per_split) return;
        count = (keys - 1) / keys_per_split + 1;
        if (count > max_splits) count = max_splits;
        length = (keys - 1) / count + 1;
    }

    LLMC_HOST_DEVICE int start(int split) const { return first + split * length; }
};

// The new token's own key and value, read as a KvView is. They are not in the cache yet.
struct NewestToken {
    const floatX *own_key, *own_value;

    LLMC_DEVICE const floatX* key(int /*position*/, int column) const { return own_key + column; }
    LLMC_DEVICE const floatX* value(int /*position*/, int column) const { return own_value + column; }
};

// A lane's columns of one query, key or value.
struct LaneColumns {
    static constexpr int kPackets = kLaneColumns / x128::size;
    x128 packets[kPackets];

    LLMC_DEVICE float operator[](int i) const { return packets[i / x128::size][i % x128::size]; }

    // Zeros from `count` on. kPacked: `from` is aligned, and count is a multiple of kLaneColumns.
    template <bool kPacked>
    static LLMC_DEVICE LaneColumns load(const floatX* from, int count) {
        LaneColumns columns;
#pragma unroll
        for (int p = 0; p < kPackets; p++) {
            const int first = p * x128::size;
            if constexpr (kPacked) {
                columns.packets[p] = count > 0 ? load128(from + first) : x128{};
            } else {
                columns.packets[p] = x128::from([&](int i) { return first + i < count ? widen(from[first + i]) : 0; });
            }
        }
        return columns;
    }
};

// kLoads loads' worth of keys and values, in registers. A lane's keys are at first, first + stride, ... below end.
template <int kLoads>
struct KeyBatch {
    LaneColumns keys[kLoads], values[kLoads];
    int first, stride, end;
};

// The loads that a lane has in flight at once: 32 registers of keys and values.
inline constexpr int kKeyLoads = 4 / LaneColumns::kPackets;

template <bool kPacked>
class WarpAttention {
  public:
    // `slope` is the head's ALiBi slope, or 0.
    LLMC_DEVICE WarpAttention(const HeadShape& shape, int position, float slope)
        : shape_(shape),
          column_((lane_index() & ((1 << shape.lane_bits) - 1)) * kLaneColumns),
          position_(position),
          slope_(slope * kLog2E) {}

    LLMC_DEVICE void set_query(const floatX* query) {
        const LaneColumns columns = LaneColumns::load<kPacked>(query + column_, shape_.HS - column_);
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) query_[i] = columns[i] * shape_.scale;
    }

    // The warp's loads start at the positions first, first + stride, and so on. They need no query, so they may be
    // issued before it is known. `from` is a KvView or a NewestToken.
    template <int kLoads, class View>
    LLMC_DEVICE KeyBatch<kLoads> fetch(const View& from, int first, int stride, int end) const {
        KeyBatch<kLoads> batch;
        batch.first = first + (lane_index() >> shape_.lane_bits), batch.stride = stride, batch.end = end;
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
            const int at = batch.first + u * stride, count = at < end ? shape_.HS - column_ : 0;
            batch.keys[u] = LaneColumns::load<kPacked>(from.key(at, column_), count);
            batch.values[u] = LaneColumns::load<kPacked>(from.value(at, column_), count);
        }
        return batch;
    }

    // One step of the online softmax: the scores, summed over the lanes of each key, then the new maximum, then the
    // values.
    template <int kLoads>
    LLMC_DEVICE void absorb(const KeyBatch<kLoads>& batch) {
        float scores[kLoads] = {}, row_max = row_max_;
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
#pragma unroll
            for (int i = 0; i < kLaneColumns; i++) scores[u] = fmaf(query_[i], batch.keys[u][i], scores[u]);
        }
#pragma unroll 1
        for (int step = 1; step < 1 << shape_.lane_bits; step *= 2) {
#pragma unroll
            for (int u = 0; u < kLoads; u++) scores[u] += __shfl_xor_sync(kAllLanes, scores[u], step);
        }
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
            const int at = batch.first + u * batch.stride;
            scores[u] = at < batch.end ? fmaf(slope_, static_cast<float>(at - position_), scores[u]) : -INFINITY;
            row_max = fmaxf(row_max, scores[u]);
        }
        rescale_to(row_max);
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
            const float weight = exp2_approx(scores[u] - row_max);
            sum_ += weight;
#pragma unroll
            for (int i = 0; i < kLaneColumns; i++) weighted_[i] = fmaf(weight, batch.values[u][i], weighted_[i]);
        }
    }

    LLMC_DEVICE void absorb_run(const KvView& cache, int first, int stride, int end) {
        for (; first < end; first += kKeyLoads * stride) absorb(fetch<kKeyLoads>(cache, first, stride, end));
    }

    // The query's own position, which is not read from the cache.
    LLMC_DEVICE void absorb_newest(const floatX* key, const floatX* value) {
        absorb(fetch<1>(NewestToken{key, value}, position_, 0, position_ + 1));
    }

    // Merges the warp's sets of lanes, and writes partial_floats() floats.
    LLMC_DEVICE void store_partial(float* partial) {
        const int lanes = 1 << shape_.lane_bits;
        float row_max = row_max_;
#pragma unroll 1
        for (int step = lanes; step < kWarpSize; step *= 2)
            row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, step));
        rescale_to(row_max);
#pragma unroll 1
        for (int step = lanes; step < kWarpSize; step *= 2) {
            sum_ += __shfl_xor_sync(kAllLanes, sum_, step);
#pragma unroll
            for (int i = 0; i < kLaneColumns; i++) weighted_[i] += __shfl_xor_sync(kAllLanes, weighted_[i], step);
        }
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) {
            if (lane_index() < lanes && column_ + i < shape_.HS) partial[column_ + i] = weighted_[i];
        }
        if (lane_index() == 0) partial[shape_.HS] = row_max_, partial[shape_.HS + 1] = sum_;
    }

  private:
    LLMC_DEVICE void rescale_to(float row_max) {
        const float factor = exp2_approx(row_max_ - row_max);
        row_max_ = row_max;
        sum_ *= factor;
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) weighted_[i] *= factor;
    }

    const HeadShape shape_;
    const int column_, position_;
    const float slope_;
    float query_[kLaneColumns];
    // The maximum starts finite, so that lanes with no key subtract no infinities.
    float row_max_ = -FLT_MAX, sum_ = 0.0f, weighted_[kLaneColumns] = {};
};

// Columns of several partial results taken together: each is rescaled to the largest of their maxima, and added. The
// columns are `step` apart, and the loads of kInFlight partial results are issued at once.
template <int kColumns, int kInFlight>
struct MergedColumns {
    float row_max = -FLT_MAX, sum = 0.0f, weighted[kColumns] = {};

    LLMC_DEVICE MergedColumns(const float* partials, int count, const HeadShape& shape, int column, int step = 0) {
        const int stride = shape.partial_floats();
#pragma unroll kInFlight
        for (int p = 0; p < count; p++) row_max = fmaxf(row_max, partials[p * stride + shape.HS]);
#pragma unroll kInFlight
        for (int p = 0; p < count; p++) {
            const float* partial = partials + p * stride;
            const float factor = exp2_approx(partial[shape.HS] - row_max);
            sum = fmaf(factor, partial[shape.HS + 1], sum);
#pragma unroll
            for (int i = 0; i < kColumns; i++) weighted[i] = fmaf(factor, partial[column + i * step], weighted[i]);
        }
    }

    LLMC_DEVICE floatX output(int i = 0) const { return from_float<floatX>(__fdividef(weighted[i], sum)); }
};
using MergedColumn = MergedColumns<1, 4>;

}  // namespace llmc::cuda
