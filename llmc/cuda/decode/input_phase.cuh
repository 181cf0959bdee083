// A GEMV's input in the fused decoder. Every block receives all of it into its workspace, and applies any norm there
// for itself. That repeats a little arithmetic in every block, and saves a phase in which they would wait for one.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

class GemvInput {
    using XPayload = Payload<floatX>;

  public:
    LLMC_DEVICE GemvInput(const FusedJob& job, int id)
        : job_(job),
          id_(id),
          shape_(job.plan.gemvs[id]),
          threads_(job),
          payloads_(threads_.active ? 2 * shape_.packets : 0) {}

    // Row n of the workspace. The norm's weight and bias follow the last sequence.
    LLMC_DEVICE uint4* row(int n) const { return shared_at<uint4>(job_.plan.workspace_at) + n * shape_.input_stride; }

    // The norm's sums are taken as the values arrive, and its weights are copied meanwhile.
    template <class Stopwatch>
    LLMC_DEVICE void receive(const GemvTensors& tensors, uint32_t tag, Stopwatch& stopwatch) const {
        __shared__ float2 warp_moments[Workers::kWarps];
        if (tensors.norm_weight) start_copying_norm(tensors);
        float sum = 0.0f, squares = 0.0f;
        job_.inputs[id_]
            .from(threads_.row * shape_.packets * x128::size)
            .receive(payloads_, threads_.rank, threads_.size, tag, [&](int p, XPayload payload) {
                payloads_of(threads_.row)[p] = payload;
                if (!tensors.norm_weight) return;
#pragma unroll
                for (int i = 0; i < XPayload::size; i++)
                    sum += payload[i], squares = fmaf(payload[i], payload[i], squares);
            });
        if (tensors.norm_weight) {
            if (has_payloads()) share({sum, squares}, warp_moments);
            wait_for_copies<0>();
        }
        Workers::sync();
        stopwatch.lap(id_, Stage::Wait);
        if (!tensors.norm_weight) return;
        if (has_payloads()) normalise(statistics(warp_moments), tensors.norm_bias != nullptr);
        Workers::sync();
        stopwatch.lap(id_, Stage::Prepare);
    }

  private:
    struct Statistics {
        float mean, rstd;
    };

    LLMC_DEVICE XPayload* payloads_of(int n) const { return reinterpret_cast<XPayload*>(row(n)); }

    // Of a sequence's warps, those that have none skip the norm, and leave their schedulers to the others.
    LLMC_DEVICE bool has_payloads() const { return threads_.rank - lane_index() < payloads_; }
    LLMC_DEVICE int busy_warps() const { return (min(threads_.size, payloads_) + kWarpSize - 1) / kWarpSize; }

    LLMC_DEVICE void start_copying_norm(const GemvTensors& tensors) const {
        for (int p = Workers::rank(); p < shape_.packets; p += Workers::kThreads) {
            copy16_async(row(job_.rows.N) + p, tensors.norm_weight + p * x128::size);
            if (tensors.norm_bias) copy16_async(row(job_.rows.N + 1) + p, tensors.norm_bias + p * x128::size);
        }
        commit_copies();
    }

    // Leaves a warp's sum and sum of squares in shared memory.
    static LLMC_DEVICE void share(float2 own, float2* per_warp) {
        const float2 warp = {warp_sum(own.x), warp_sum(own.y)};
        if (lane_index() == 0) per_warp[warp_index()] = warp;
    }

    // Over a row's columns, from what the sequence's warps have shared.
    LLMC_DEVICE float2 means(const float2* per_warp) const {
        const float2* own = per_warp + threads_.row * threads_.size / kWarpSize;
        float2 total = {0.0f, 0.0f};
#pragma unroll 4
        for (int w = 0; w < busy_warps(); w++) total.x += own[w].x, total.y += own[w].y;
        return {total.x * job_.per_channel, total.y * job_.per_channel};
    }

    // E[x^2] - mean^2 serves, unless the mean is so large that its square would cancel the variance's leading bits.
    LLMC_DEVICE Statistics statistics(float2* warp_moments) const {
        const float2 moments = means(warp_moments);
        const float mean = subtracts_mean(job_.norm.kind) ? moments.x : 0.0f;
        float variance = moments.y - mean * mean;
        if (variance < mean * mean) {
            float squares = 0.0f;
            for (int p = threads_.rank; p < payloads_; p += threads_.size) {
                const XPayload payload = payloads_of(threads_.row)[p];
#pragma unroll
                for (int i = 0; i < XPayload::size; i++) squares = fmaf(payload[i] - mean, payload[i] - mean, squares);
            }
            threads_.sync(busy_warps());
            share({0.0f, squares}, warp_moments);
            threads_.sync(busy_warps());
            variance = means(warp_moments).y;
        }
        return {mean, rsqrtf(variance + job_.norm.eps)};
    }

    // In place: (x - mean) * rstd * weight + bias.
    LLMC_DEVICE void normalise(Statistics stats, bool biased) const {
#pragma unroll 1
        for (int p = threads_.rank; p < payloads_; p += threads_.size) {
            const XPayload x = payloads_of(threads_.row)[p], norm_weight = payloads_of(job_.rows.N)[p];
            const XPayload norm_bias = biased ? payloads_of(job_.rows.N + 1)[p] : XPayload{};
            payloads_of(threads_.row)[p] = XPayload::from(
                [&](int i) { return fmaf((x[i] - stats.mean) * stats.rstd, norm_weight[i], norm_bias[i]); });
        }
    }

    const FusedJob& job_;
    const int id_;
    const GemvShape& shape_;
    const SequenceThreads threads_;
    const int payloads_;  // of this worker's sequence
};

}  // namespace llmc::cuda
