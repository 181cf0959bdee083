// What one launch of the fused decoder is given, and what each of its workers knows about its own place in it.
#pragma once

#include "llmc/cuda/decode/fused_plan.cuh"
#include "llmc/cuda/decode/mailbox.cuh"

namespace llmc::cuda {

// A product's input is normed first if it has a gain. bias and shift may be null.
struct alignas(16) ProductTensors {
    const floatX *weight, *bias, *gain, *shift;
};

// Of a piece of a row's logits. `mass` is the sum of their weights, where `top` has weight 1.
struct alignas(16) LogitSummary {
    float top, mass;
    int likeliest;
};

// Where the sequences stand during one step. It lives in shared memory, where nothing may have a constructor.
struct StepPlaces {
    int tokens[kFusedMaxRows], positions[kFusedMaxRows], slots[kFusedMaxRows];
    alignas(SamplingRule) char rules[kFusedMaxRows][sizeof(SamplingRule)];

    LLMC_DEVICE SamplingRule& rule(int row) { return *reinterpret_cast<SamplingRule*>(rules[row]); }
};

struct FusedJob {
    FusedPlan plan;
    DecodeRows rows;
    int steps;
    float* logits;

    int L, C, V;
    NormSpec norm;
    float per_channel;  // 1 / C
    Heads heads;
    HeadShape head_shape;
    FastDiv group, head_count;
    const float* rope_table;
    const floatX *wte, *wpe;
    const ProductTensors* tensors;  // (products()) in the order that they run
    const KvCache* caches;          // (L)

    Mailbox<floatX> inputs[kProductIds], outputs[kProductIds];  // (N, width)
    Mailbox<float> split_partials;                              // (N, NH, max_splits) partial results
    LogitSummary* summaries;                                    // (N, kMaxRun)
    Milestone<Workers> logits_written, tokens_drawn;            // arrivals of blocks, and of rows

    LLMC_DEVICE int products() const { return L * kProductsPerLayer + 1; }
    LLMC_DEVICE int id_of(int product) const { return product + 1 == products() ? kHead : product % kProductsPerLayer; }
};

struct OutputRange {
    int first, end;

    LLMC_DEVICE explicit OutputRange(const ProductShape& shape)
        : first(static_cast<int>(blockIdx.x) * shape.block_outputs),
          end(min(first + shape.block_outputs, shape.outputs)) {}
    LLMC_DEVICE bool empty() const { return first >= end; }
};

// The workers are dealt out to the sequences in equal crews of whole warps. Spare crews have no sequence.
struct Crew {
    int row, rank, size;
    bool active;

    LLMC_DEVICE explicit Crew(const FusedJob& job)
        : row(Workers::rank() >> job.plan.row_bits),
          rank(Workers::rank() - (row << job.plan.row_bits)),
          size(1 << job.plan.row_bits),
          active(row < job.rows.N) {}
    LLMC_DEVICE void sync(int warps) const { named_barrier(Workers::kBarrier + 1 + row, warps * kWarpSize); }
};

template <class T>
LLMC_DEVICE T* shared_at(int bytes) {
    return reinterpret_cast<T*>(dynamic_shared<char>() + bytes);
}

// The columns of a row's residual stream that this block owns, which never leave it.
LLMC_DEVICE float* own_stream(const FusedJob& job, int row) {
    return shared_at<float>(job.plan.stream_at) + row * job.plan.products[kAttProj].block_outputs;
}

// A step is timed by handing its kernel a stopwatch, which is told as each stage ends. The product runs without one.
enum class Stage { Wait, Prepare, Compute, Finish };
enum PhaseId { kAttention = kProductIds, kEmbed, kSample, kPhaseIds };
struct NoStopwatch {
    LLMC_DEVICE void start() {}
    LLMC_DEVICE void lap(int /*phase*/, Stage) {}
    LLMC_DEVICE void stop() {}
};

}  // namespace llmc::cuda
