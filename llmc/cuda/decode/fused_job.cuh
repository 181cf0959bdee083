// What one launch of the fused decoder is given, and what each of its workers knows about its own place in it.
#pragma once

#include "llmc/cuda/decode/fused_plan.cuh"
#include "llmc/cuda/decode/ll_buffer.cuh"

namespace llmc::cuda {

// A GEMV's input is normed first if it has a norm_weight. Either bias may be null.
struct alignas(16) GemvTensors {
    const uint4* weight;
    const floatX *bias, *norm_weight, *norm_bias;
};

// What a layer's attention has of its own.
struct LayerAttention {
    const floatX *qk_gains, *value_table;
    int window;
    bool shifts_keys;
};

// Where the sequences stand during one step. It lives in shared memory, where nothing may have a constructor.
struct SequenceStates {
    int tokens[kFusedMaxRows], positions[kFusedMaxRows], slots[kFusedMaxRows];
    int document_starts[kFusedMaxRows];  // 0 without document masks
    alignas(SamplingRule) char rules[kFusedMaxRows][sizeof(SamplingRule)];

    LLMC_DEVICE SamplingRule& rule(int row) { return *reinterpret_cast<SamplingRule*>(rules[row]); }
};

// The kernel's parameter. It is read from constant memory, so it costs the workers no registers.
struct FusedJob {
    FusedPlan plan;
    DecodeRows rows;
    int steps;
    float* logits;

    int L, C, V;
    NormSpec norm;
    Activation activation;
    float per_channel;  // 1 / C
    Heads heads;
    HeadShape head_shape;
    FastDiv group, head_count;
    const float* rope_table;
    bool qk_norm, embedding_norm, paged;
    float logit_cap;
    int document_opener;
    const LayerAttention* layers;  // (L); null if no layer has any of that, which spares the load
    const floatX *wte, *wpe;
    const GemvTensors* tensors;      // (gemvs()) in the order that they run
    const float* const* row_scales;  // (gemvs()) likewise, of those in int8; null if none is quantised
    const KvCache* caches;           // (L)

    LLBuffer<floatX> inputs[kGemvIds], outputs[kGemvIds];  // (N, width); most outputs are another GEMV's input
    LLBuffer<float> split_partials;                        // (N, NH, max_splits) partial results
    SplitSamplerState* sampler_states;                     // (N)
    ArrivalCounter<Workers> arrivals;                      // of blocks at grid barriers

    // The GEMVs of a step are numbered in the order that they run: four for each layer, and then the head.
    LLMC_DEVICE int gemvs() const { return L * kGemvsPerLayer + 1; }
    LLMC_DEVICE int id_of(int gemv) const { return gemv + 1 == gemvs() ? kHead : gemv % kGemvsPerLayer; }
};

// The outputs of a GEMV that this block owns.
struct OutputRange {
    int first, end;

    LLMC_DEVICE explicit OutputRange(const GemvShape& shape)
        : first(static_cast<int>(blockIdx.x) * shape.block_outputs),
          end(min(first + shape.block_outputs, shape.outputs)) {}
    LLMC_DEVICE bool empty() const { return first >= end; }
};

// The workers are dealt out to the sequences in equal groups of whole warps. This is a worker's group: the sequence
// that it serves, and its rank there. Spare groups have no sequence, and are not `active`.
struct SequenceThreads {
    int row, rank, size;
    bool active;

    LLMC_DEVICE explicit SequenceThreads(const FusedJob& job)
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
    return shared_at<float>(job.plan.stream_at) + row * job.plan.gemvs[kAttProj].block_outputs;
}

// dev/bench/fused_timeline.cu times a step by handing the kernel a stopwatch, which is told as each stage of a phase
// ends. NoStopwatch compiles to nothing.
enum class Stage { Wait, Prepare, Compute, Finish };
enum PhaseId { kAttention = kGemvIds, kEmbed, kSample, kPhaseIds };
struct NoStopwatch {
    LLMC_DEVICE void start() {}
    LLMC_DEVICE void lap(int /*phase*/, Stage) {}
    LLMC_DEVICE void stop() {}
};

}  // namespace llmc::cuda
