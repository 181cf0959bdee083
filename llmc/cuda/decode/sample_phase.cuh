// The end of a fused step and the start of the next: sampling, and the embedding.
//
// Sampling is split_sampler.cuh's, with grid barriers between its stages: one, or two with top-k, or three with top-p.
// Each block works on the logits that it made. All then draw the same token for themselves, which saves one more.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

// Copies the sequences' states to shared memory, where every block keeps its own.
LLMC_DEVICE void load_states(const FusedJob& job, SequenceStates& states) {
    const int row = Workers::rank();
    if (row < job.rows.N) {
        states.tokens[row] = job.rows.tokens[row];
        states.positions[row] = job.rows.positions[row];
        states.slots[row] = job.rows.slots[row];
        states.rule(row) = job.rows.rules[row];
        const int64_t previous = int64_t{states.slots[row]} * job.rows.capacity + states.positions[row] - 1;
        const bool goes_on = job.document_opener >= 0 && states.positions[row] > 0;
        states.document_starts[row] = goes_on ? job.rows.documents[previous].first : 0;
    }
    Workers::sync();
}

// Counts the grid barriers of a launch. They also make a step's new keys and values visible to the next.
class GridBarrier {
  public:
    LLMC_DEVICE void pass(const FusedJob& job) {
        job.arrivals.arrive();
        job.arrivals.wait_for(expected_ += gridDim.x);
    }

  private:
    uint32_t expected_ = 0;
};

LLMC_DEVICE SplitRow split_row(const FusedJob& job, SequenceStates& states, int row) {
    return {job.logits + row * job.plan.gemvs[kHead].outputs,
            job.V,
            static_cast<int>(gridDim.x) * job.plan.block_pieces,
            job.plan.piece_logits,
            job.sampler_states[row],
            states.rule(row).temperature};
}

// By one thread. Every block has the same generator and draws the same token, and block 0 records it.
LLMC_DEVICE void advance(const FusedJob& job, SequenceStates& states, int row, int token, const SamplingRule& rule) {
    const int position = states.positions[row];
    states.tokens[row] = token, states.positions[row] = position + 1, states.rule(row).rng = rule.rng;
    if (blockIdx.x == 0) record_token(job.rows, row, states.slots[row], position, token, rule);
}

// The sequences with top-k or top-p, one after another in each stage. A lone one keeps its FilteredRow between them.
LLMC_DEVICE void sample_filtered(const FusedJob& job, SequenceStates& states, int step, GridBarrier& barrier) {
    auto& space = *shared_at<SplitSamplerSpace>(job.plan.workspace_at);
    const int first = static_cast<int>(blockIdx.x) * job.plan.block_pieces, end = first + job.plan.block_pieces;
    FilteredRow<Workers, Workers::kThreads> filtered{};
    int held = -1;
#pragma unroll 1
    for (int stage = 0; stage < 3; stage++) {
        bool any = false;
#pragma unroll 1
        for (int row = 0; row < job.rows.N; row++) {
            SamplingRule rule = states.rule(row);
            if (!(stage == 0 ? needs_histogram(rule, job.V) : is_filtered(rule, job.V))) continue;
            if (held != row) filtered = {split_row(job, states, row), rule, first, end, step % 2, space};
            held = row, any = true;
            if (stage == 0) {
                filtered.count();
            } else if (stage == 1) {
                if (blockIdx.x == 0 && Workers::rank() == 0) job.sampler_states[row].open_count[1 - step % 2] = 0;
                filtered.gather();
            } else {
                const int token = filtered.draw(rule);
                Workers::sync();
                if (Workers::rank() == 0) advance(job, states, row, token, rule);
            }
        }
        if (any && stage < 2) barrier.pass(job);
    }
}

template <class Stopwatch>
LLMC_DEVICE void sample(const FusedJob& job, SequenceStates& states, int step, bool any_filtered, GridBarrier& barrier,
                        Stopwatch& stopwatch) {
    const SequenceThreads threads(job);
    Workers::sync();
    for (int j = threads.rank / kWarpSize; threads.active && j < job.plan.block_pieces; j += threads.size / kWarpSize) {
        const SplitRow row = split_row(job, states, threads.row);
        row.summarise(blockIdx.x * job.plan.block_pieces + j);
        if (any_filtered) row.clear_bins(blockIdx.x * job.plan.block_pieces + j);
    }
    stopwatch.lap(kSample, Stage::Prepare);
    barrier.pass(job);
    stopwatch.lap(kSample, Stage::Wait);
    if (const int row = warp_index(); row < job.rows.N && !is_filtered(states.rule(row), job.V)) {
        SamplingRule rule = states.rule(row);
        const int token = split_row(job, states, row).draw(rule);
        __syncwarp();
        if (lane_index() == 0) advance(job, states, row, token, rule);
    }
    Workers::sync();
    stopwatch.lap(kSample, Stage::Compute);
    if (!any_filtered) return;
    sample_filtered(job, states, step, barrier);
    Workers::sync();
    stopwatch.lap(kSample, Stage::Finish);
}

// Every block follows for itself where each sequence's document starts. Block 0 records it for later steps.
LLMC_DEVICE void follow_documents(const FusedJob& job, SequenceStates& states) {
    if (const int row = Workers::rank(); row < job.rows.N) {
        if (states.tokens[row] == job.document_opener) states.document_starts[row] = states.positions[row];
        const int64_t at = int64_t{states.slots[row]} * job.rows.capacity + states.positions[row];
        if (blockIdx.x == 0) job.rows.documents[at].first = states.document_starts[row];
    }
    Workers::sync();
}

// Each block starts the columns of the residual stream that it owns. For the embedding's norm, every warp that has some
// reads the whole row, which is quicker than asking the other blocks.
LLMC_DEVICE void embed(const FusedJob& job, const SequenceStates& states, uint32_t tag) {
    const SequenceThreads threads(job);
    const OutputRange own(job.plan.gemvs[kAttProj]);
    if (!threads.active || own.first + threads.rank - lane_index() >= own.end) return;
    const int64_t token = states.tokens[threads.row], position = states.positions[threads.row];
    const auto embedding = [&](int c) {
        const float place = job.wpe ? to_float(job.wpe[position * job.C + c]) : 0.0f;
        return to_float(from_float<floatX>(to_float(job.wte[token * job.C + c]) + place));
    };
    float rstd = 1.0f;
    if (job.embedding_norm) {
        float squares = 0.0f;
#pragma unroll 8
        for (int c = lane_index(); c < job.C; c += kWarpSize) squares = fmaf(embedding(c), embedding(c), squares);
        rstd = rsqrtf(warp_sum(squares) * job.per_channel + job.norm.eps);
    }
    for (int c = own.first + threads.rank; c < own.end; c += threads.size) {
        const floatX value = from_float<floatX>(embedding(c) * rstd);
        own_stream(job, threads.row)[c - own.first] = to_float(value);
        job.inputs[kQkv].send(threads.row * job.C + c, value, tag);
    }
}

}  // namespace llmc::cuda
