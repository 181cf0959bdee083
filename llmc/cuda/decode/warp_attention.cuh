// One query against a run of cached keys, by one warp: the core of both the plain and the fused decoding attention.
// A few adjacent lanes share a key, eight columns each, so one load instruction covers several keys.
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

// How a sequence's keys are shared out. It depends on the position alone, so other rows cannot change a result.
struct KeySplits {
    int count, length;

    LLMC_HOST_DEVICE KeySplits(int position, int keys_per_split, int most) : count(1), length(position) {
        if (position <= keys_per_split) return;
        count = (position - 1) / keys_per_split + 1;
        if (count > most) count = most;
        length = (position - 1) / count + 1;
    }
};

// The index in a cache of a head's key or value at position 0.
LLMC_HOST_DEVICE int64_t cache_offset(const KvCache& cache, const Heads& heads, int slot, int kv_head) {
    return (int64_t{slot} * heads.NKV + kv_head) * cache.capacity * heads.HS;
}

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

// 32 registers of keys and values.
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

    // The warp's loads start at `first`, first + stride, ...; `keys` and `values` are those of position `origin`.
    template <int kLoads>
    LLMC_DEVICE KeyBatch<kLoads> fetch(const floatX* keys, const floatX* values, int first, int stride, int end,
                                       int origin = 0) const {
        KeyBatch<kLoads> batch;
        batch.first = first + (lane_index() >> shape_.lane_bits), batch.stride = stride, batch.end = end;
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
            const int at = batch.first + u * stride, count = at < end ? shape_.HS - column_ : 0;
            const int64_t offset = int64_t{at - origin} * shape_.HS + column_;
            batch.keys[u] = LaneColumns::load<kPacked>(keys + offset, count);
            batch.values[u] = LaneColumns::load<kPacked>(values + offset, count);
        }
        return batch;
    }

    template <int kLoads>
    LLMC_DEVICE void absorb(const KeyBatch<kLoads>& batch) {
        float scores[kLoads] = {}, top = top_;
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
            top = fmaxf(top, scores[u]);
        }
        rebase(top);
#pragma unroll
        for (int u = 0; u < kLoads; u++) {
            const float weight = exp2_approx(scores[u] - top);
            mass_ += weight;
#pragma unroll
            for (int i = 0; i < kLaneColumns; i++) blend_[i] = fmaf(weight, batch.values[u][i], blend_[i]);
        }
    }

    LLMC_DEVICE void absorb_run(const floatX* keys, const floatX* values, int first, int stride, int end) {
        for (; first < end; first += kKeyLoads * stride) absorb(fetch<kKeyLoads>(keys, values, first, stride, end));
    }

    // The query's own position, which is not read from the cache.
    LLMC_DEVICE void absorb_newest(const floatX* key, const floatX* value) {
        absorb(fetch<1>(key, value, position_, 0, position_ + 1, position_));
    }

    LLMC_DEVICE void store_partial(float* partial) {
        const int lanes = 1 << shape_.lane_bits;
        float top = top_;
#pragma unroll 1
        for (int step = lanes; step < kWarpSize; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
        rebase(top);
#pragma unroll 1
        for (int step = lanes; step < kWarpSize; step *= 2) {
            mass_ += __shfl_xor_sync(kAllLanes, mass_, step);
#pragma unroll
            for (int i = 0; i < kLaneColumns; i++) blend_[i] += __shfl_xor_sync(kAllLanes, blend_[i], step);
        }
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) {
            if (lane_index() < lanes && column_ + i < shape_.HS) partial[column_ + i] = blend_[i];
        }
        if (lane_index() == 0) partial[shape_.HS] = top_, partial[shape_.HS + 1] = mass_;
    }

  private:
    LLMC_DEVICE void rebase(float top) {
        const float factor = exp2_approx(top_ - top);
        top_ = top;
        mass_ *= factor;
#pragma unroll
        for (int i = 0; i < kLaneColumns; i++) blend_[i] *= factor;
    }

    const HeadShape shape_;
    const int column_, position_;
    const float slope_;
    float query_[kLaneColumns];
    float top_ = -FLT_MAX, mass_ = 0.0f, blend_[kLaneColumns] = {};  // top_ is finite, so that top_ - top_ is 0
};

// One column of several partial results taken together.
struct MergedColumn {
    float top = -FLT_MAX, mass = 0.0f, blend = 0.0f;

    LLMC_DEVICE MergedColumn(const float* partials, int count, const HeadShape& shape, int column) {
        const int stride = shape.partial_floats();
#pragma unroll 4
        for (int p = 0; p < count; p++) top = fmaxf(top, partials[p * stride + shape.HS]);
#pragma unroll 4
        for (int p = 0; p < count; p++) {
            const float* partial = partials + p * stride;
            const float factor = exp2_approx(partial[shape.HS] - top);
            mass = fmaf(factor, partial[shape.HS + 1], mass);
            blend = fmaf(factor, partial[column], blend);
        }
    }

    LLMC_DEVICE floatX output() const { return from_float<floatX>(__fdividef(blend, mass)); }
};

}  // namespace llmc::cuda
