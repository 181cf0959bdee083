// A product's input: every block collects all of it into its workspace, and norms it there for itself.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

class ProductInput {
    using XPiece = Piece<floatX>;

  public:
    LLMC_DEVICE ProductInput(const FusedJob& job, int id)
        : job_(job),
          id_(id),
          shape_(job.plan.products[id]),
          crew_(job),
          pieces_(crew_.active ? 2 * shape_.packets : 0) {}

    // Row n of the workspace. The norm's gain and shift follow the last sequence.
    LLMC_DEVICE uint4* row(int n) const { return shared_at<uint4>(job_.plan.workspace_at) + n * shape_.input_stride; }

    template <class Stopwatch>
    LLMC_DEVICE void receive(const ProductTensors& tensors, uint32_t tag, Stopwatch& stopwatch) const {
        __shared__ float2 warp_moments[Workers::kWarps];
        if (tensors.gain) start_copying_norm(tensors);
        float sum = 0.0f, squares = 0.0f;
        job_.inputs[id_]
            .from(crew_.row * shape_.packets * x128::size)
            .collect(pieces_, crew_.rank, crew_.size, tag, [&](int p, XPiece piece) {
                pieces_of(crew_.row)[p] = piece;
                if (!tensors.gain) return;
#pragma unroll
                for (int i = 0; i < XPiece::size; i++) sum += piece[i], squares = fmaf(piece[i], piece[i], squares);
            });
        if (tensors.gain) {
            if (has_pieces()) share({sum, squares}, warp_moments);
            wait_for_copies<0>();
        }
        Workers::sync();
        stopwatch.lap(id_, Stage::Wait);
        if (!tensors.gain) return;
        if (has_pieces()) normalise(statistics(warp_moments), tensors.shift != nullptr);
        Workers::sync();
        stopwatch.lap(id_, Stage::Prepare);
    }

  private:
    struct Statistics {
        float mean, rstd;
    };

    LLMC_DEVICE XPiece* pieces_of(int n) const { return reinterpret_cast<XPiece*>(row(n)); }

    // Of this crew's warps, those that have none skip the norm, and leave their schedulers to the others.
    LLMC_DEVICE bool has_pieces() const { return crew_.rank - lane_index() < pieces_; }
    LLMC_DEVICE int busy_warps() const { return (min(crew_.size, pieces_) + kWarpSize - 1) / kWarpSize; }

    LLMC_DEVICE void start_copying_norm(const ProductTensors& tensors) const {
        for (int p = Workers::rank(); p < shape_.packets; p += Workers::kThreads) {
            copy16_async(row(job_.rows.N) + p, tensors.gain + p * x128::size);
            if (tensors.shift) copy16_async(row(job_.rows.N + 1) + p, tensors.shift + p * x128::size);
        }
        commit_copies();
    }

    static LLMC_DEVICE void share(float2 own, float2* per_warp) {
        const float2 warp = {warp_sum(own.x), warp_sum(own.y)};
        if (lane_index() == 0) per_warp[warp_index()] = warp;
    }

    // Over a row's columns, from what the crew's warps have shared.
    LLMC_DEVICE float2 means(const float2* per_warp) const {
        const float2* own = per_warp + crew_.row * crew_.size / kWarpSize;
        float2 total = {0.0f, 0.0f};
#pragma unroll 4
        for (int w = 0; w < busy_warps(); w++) total.x += own[w].x, total.y += own[w].y;
        return {total.x * job_.per_channel, total.y * job_.per_channel};
    }

    // One pass serves unless the mean is so large that its square would cancel the variance's leading bits.
    LLMC_DEVICE Statistics statistics(float2* warp_moments) const {
        const float2 moments = means(warp_moments);
        const float mean = job_.norm.kind == NormKind::Layer ? moments.x : 0.0f;
        float variance = moments.y - mean * mean;
        if (variance < mean * mean) {
            float squares = 0.0f;
            for (int p = crew_.rank; p < pieces_; p += crew_.size) {
                const XPiece piece = pieces_of(crew_.row)[p];
#pragma unroll
                for (int i = 0; i < XPiece::size; i++) squares = fmaf(piece[i] - mean, piece[i] - mean, squares);
            }
            crew_.sync(busy_warps());
            share({0.0f, squares}, warp_moments);
            crew_.sync(busy_warps());
            variance = means(warp_moments).y;
        }
        return {mean, rsqrtf(variance + job_.norm.eps)};
    }

    LLMC_DEVICE void normalise(Statistics stats, bool shifted) const {
#pragma unroll 1
        for (int p = crew_.rank; p < pieces_; p += crew_.size) {
            const XPiece x = pieces_of(crew_.row)[p], gain = pieces_of(job_.rows.N)[p];
            const XPiece shift = shifted ? pieces_of(job_.rows.N + 1)[p] : XPiece{};
            pieces_of(crew_.row)[p] =
                XPiece::from([&](int i) { return fmaf((x[i] - stats.mean) * stats.rstd, gain[i], shift[i]); });
        }
    }

    const FusedJob& job_;
    const int id_;
    const ProductShape& shape_;
    const Crew crew_;
    const int pieces_;  // of this crew's row
};

}  // namespace llmc::cuda
