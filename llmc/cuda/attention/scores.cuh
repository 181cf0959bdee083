// What the tensor-core attention kernels do to a warp's tile of dot products while it is in registers: ALiBi, the mask
// and the online softmax. `Scores` is a WarpTile, whose layout mma.sync and wgmma share.
//
// Four lanes hold a row between them. In each band of 16 rows, lane 4g + t has rows g and g + 8, and in each run of 8
// columns it has columns 2t and 2t + 1:
//
//   column      0 1   2 3   4 5   6 7   8 9  ...
//   row 0, 8    lane0 lane1 lane2 lane3 lane0
//   row 1, 9    lane4 lane5 lane6 lane7 lane4
//
// So tile(r, c) counts a lane's own values: it is row g + 8r, and column 2t + c / 2 * 8 + c % 2.
#pragma once

#include "llmc/cuda/attention/job.cuh"
#include "llmc/cuda/common/warp_tiles.cuh"

namespace llmc::cuda {

// The backward pass scales its probabilities by 2^24, and takes that out of the finished gradients.
// exp2_approx flushes subnormal results to 0, and this keeps every probability that a float can hold.
inline constexpr float kProbabilityScaleLog2 = 24.0f, kProbabilityUnscale = 0x1p-24f;

// What the rows of a tile are. The columns are the other side.
enum class RowsAre { Queries, Keys };

// Calls body(r, c, own, offset) for a lane's scores, in a tile whose first key is `ahead` positions after its first
// query. Score (r, c) has key - query = own + offset. `own` is the lane's alone and `offset` is a compile-time
// constant, so the distances take one register between them.
template <RowsAre kRows, class Scores, class Body>
LLMC_DEVICE void with_distances(int ahead, Body body) {
    constexpr int kSign = kRows == RowsAre::Queries ? 1 : -1;
    const int own = ahead + kSign * (Scores::column(0) - Scores::row(0));
    Scores::each([&](int r, int c) { body(r, c, own, kSign * (c / 2 * 8 + c % 2 - 8 * r)); });
}

// A head's ALiBi slope, or 0. Dot products are scaled only within the exponential's argument, so what is added to them
// before that must be divided by the scale.
template <class E>
LLMC_DEVICE float slope_per_scale(const Attention<E>& job, int h) {
    return job.heads.alibi ? job.heads.alibi[h] / job.scale : 0.0f;
}

// ALiBi adds slope * (key - query) to each score.
template <RowsAre kRows, class Scores>
LLMC_DEVICE void add_alibi(Scores& s, float slope_per_scale, int ahead) {
    if (slope_per_scale == 0.0f) return;
    with_distances<kRows, Scores>(ahead, [&](int r, int c, int own, int offset) {
        s(r, c) = fmaf(slope_per_scale, static_cast<float>(own) + offset, s(r, c));
    });
}

// Replaces what the mask hides with `hidden`. A tile that is not at an end of the mask skips the test. Without
// kBounded, the mask must be plainly causal.
template <RowsAre kRows, bool kBounded = true, class Scores>
LLMC_DEVICE void apply_mask(Scores& s, AttentionMask mask, float hidden, bool on_diagonal, int first_query, int ahead) {
    if (on_diagonal) {  // only key - query counts, so -offset stands for the query and `own` for the key
        with_distances<kRows, Scores>(ahead, [&](int r, int c, int own, int offset) {
            s(r, c) = mask.in_future(-offset, own) ? hidden : s(r, c);
        });
    }
    if (!kBounded) return;
    // The far end, which only a window or a document has. It is reached if the tile's last query does not see its first
    // key. Each of a lane's rows then has one bound on its columns.
    constexpr bool kOfQueries = kRows == RowsAre::Queries;
    const int first_key = first_query + ahead;
    if (kOfQueries ? mask.first_key(first_query + Scores::kHeight - 1) <= first_key
                   : mask.last_query(first_key) >= first_query + Scores::kWidth - 1)
        return;
    int bounds[Scores::kOwnRows];
#pragma unroll
    for (int r = 0; r < Scores::kOwnRows; r++) {
        const int bound = kOfQueries ? mask.first_key(first_query + Scores::row(r)) - first_key
                                     : mask.last_query(first_key + Scores::row(r)) - first_query;
        bounds[r] = bound - Scores::column(0);
    }
    Scores::each([&](int r, int c) {
        const int column = c / 2 * 8 + c % 2;
        s(r, c) = (kOfQueries ? column < bounds[r] : column > bounds[r]) ? hidden : s(r, c);
    });
}

// The online softmax of a lane's rows. A row keeps its largest dot product so far, and the sum of its weights relative
// to that. A row's four lanes agree on the maximum at every tile, but add up their sums only at the end.
template <int kRows>
struct OnlineSoftmax {
    float row_max[kRows], sum[kRows] = {}, rescale[kRows];

    LLMC_DEVICE OnlineSoftmax() {
        for (float& value : row_max) value = AttentionMask::kInitialMax;
    }

    // Replaces dot products with weights, exp2((dot - maximum) * scale), at one FMA and one exp2 each. Whatever was
    // summed with earlier weights must then be multiplied by `rescale`. Even and odd columns have partial results of
    // their own, which halves the chains of dependent instructions.
    template <class Scores>
    LLMC_DEVICE void absorb(Scores& s, float scale) {
        float maxima[kRows], sums[kRows][2] = {}, shift[kRows];
        find_own_maxima(maxima, s);
#pragma unroll
        for (int r = 0; r < kRows; r++) {
            const float new_max = warp_reduce<Scores::kLanesPerRow>(maxima[r], Max{});
            rescale[r] = exp2_approx((row_max[r] - new_max) * scale);
            shift[r] = -new_max * scale;
            row_max[r] = new_max;
        }
        Scores::each([&](int r, int c) { sums[r][c % 2] += s(r, c) = exp2_approx(fmaf(s(r, c), scale, shift[r])); });
#pragma unroll
        for (int r = 0; r < kRows; r++) sum[r] = fmaf(sum[r], rescale[r], sums[r][0] + sums[r][1]);
    }

    // The same with FlashAttention-4's conditional rescaling, which it does to `out` itself. Any value near a row's
    // maximum serves to keep the weights in range, so a row keeps its old one until a weight would pass 2^8. Few tiles
    // but the first then need the shuffles, or a multiplication of all of `out`.
    template <class Scores, class Out>
    LLMC_DEVICE void absorb_lazily(Scores& s, float scale, Out& out) {
        float maxima[kRows];
        find_own_maxima(maxima, s);
        const auto outgrows = [&](int r, float top) { return (top - row_max[r]) * scale > 8.0f; };
        bool grown = false;
#pragma unroll
        for (int r = 0; r < kRows; r++) grown |= outgrows(r, maxima[r]);
        if (__any_sync(kAllLanes, grown)) {
#pragma unroll
            for (int r = 0; r < kRows; r++) {
                const float top = warp_reduce<Scores::kLanesPerRow>(maxima[r], Max{});
                const float new_max = outgrows(r, top) ? top : row_max[r];
                sum[r] *= rescale[r] = exp2_approx((row_max[r] - new_max) * scale);
                row_max[r] = new_max;
            }
            out.each([&](int r, int c) { out(r, c) *= rescale[r]; });
        }
        Scores::each([&](int r, int c) { sum[r] += s(r, c) = exp2_approx(fmaf(s(r, c), scale, -row_max[r] * scale)); });
    }

  private:
    // The larger of each row's maximum so far, and this lane's scores in it.
    template <class Scores>
    LLMC_DEVICE void find_own_maxima(float (&maxima)[kRows], Scores& s) const {
        float halves[kRows][2];
#pragma unroll
        for (int r = 0; r < kRows; r++) halves[r][0] = halves[r][1] = row_max[r];
        Scores::each([&](int r, int c) { halves[r][c % 2] = fmaxf(halves[r][c % 2], s(r, c)); });
#pragma unroll
        for (int r = 0; r < kRows; r++) maxima[r] = fmaxf(halves[r][0], halves[r][1]);
    }
};

}  // namespace llmc::cuda
