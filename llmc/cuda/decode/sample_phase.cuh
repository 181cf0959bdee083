// The end of a fused step and the start of the next: sampling, and the embedding.
//
// Without top-k or top-p, each block summarises the logits that it made, by their maximum and their sum of
// exponentials. After one grid barrier, every block draws the same token for itself: first a summary, by its share of
// the whole, and then a token within that. Top-k and top-p need all the logits, so one block runs llmc/sampler.cuh over
// them, and the others wait for its token at a second barrier.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

// Up to kMaxRun items in a warp's registers. A lane has adjacent ones, so that lanes are in the order of the ids.
class WarpRun {
  public:
    static constexpr int kOwn = kMaxRun / 32;

    LLMC_DEVICE explicit WarpRun(int count)
        : most_((count + 31) / 32), first_(lane_index() * most_), own_(min(most_, count - first_)) {}

    // Calls visit(i, index) for this lane's items.
    template <class Visit>
    LLMC_DEVICE void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (i == 6 && most_ <= 6) return;  // as for the summaries of an H100's blocks
            if (i < own_) visit(i, first_ + i);
        }
    }

    // The index of the last item that has weight and whose predecessors' weights add up to no more than
    // target_of(the total), or -1. `rest` is what that leaves of the target.
    template <class Target>
    LLMC_DEVICE int find(const float (&weights)[kOwn], Target target_of, float& rest) const {
        float sum = 0.0f;
        each([&](int i, int) { sum += weights[i]; });
        Prefix<float> earlier = warp_prefix(sum);
        const float target = target_of(earlier.total);
        int found = -1;
        each([&](int i, int index) {
            if (weights[i] > 0.0f && earlier.before <= target) found = index, rest = target - earlier.before;
            earlier.before += weights[i];
        });
        const int last = 31 - __clz(static_cast<unsigned>(__ballot_sync(kAllLanes, found >= 0)) | 1);
        rest = __shfl_sync(kAllLanes, rest, last);
        return __shfl_sync(kAllLanes, found, last);
    }

  private:
    int most_, first_, own_;
};

// One warp's work on one row.
class QuickSampler {
  public:
    LLMC_DEVICE QuickSampler(const FusedJob& job, int row, const SamplingRule& rule)
        : job_(job),
          logits_(job.logits + row * job.plan.gemvs[kHead].outputs),
          summaries_(job.summaries + row * kMaxRun),
          scale_(fminf(kLog2E / rule.temperature, FLT_MAX)) {}

    // Summarises a piece of the logits that this block made.
    LLMC_DEVICE void summarise(int piece) const {
        float x[WarpRun::kOwn] = {};
        const WarpRun run = load(piece, x);
        LogitSummary own{-INFINITY, 0.0f, 0};
        run.each([&](int i, int index) {
            if (x[i] > own.top) own.top = x[i], own.likeliest = piece * job_.plan.piece_logits + index;
        });
        own = likeliest_in_warp(own);
        run.each([&](int i, int) { own.mass += weight(x[i], own.top); });
        own.mass = warp_sum(own.mass);
        if (lane_index() == 0) summaries_[piece] = own;
    }

    // The id is below V whatever the logits hold.
    LLMC_DEVICE int draw(SamplingRule& rule) const {
        const WarpRun pieces(static_cast<int>(gridDim.x) * job_.plan.block_pieces);
        LogitSummary best{-INFINITY, 0.0f, 0};
        LogitSummary all[WarpRun::kOwn] = {};
        pieces.each([&](int i, int index) { all[i] = summaries_[index]; });
        pieces.each([&](int i, int) {
            if (all[i].top > best.top) best.top = all[i].top, best.likeliest = all[i].likeliest;
        });
        best = likeliest_in_warp(best);
        if (rule.temperature == 0.0f) return best.likeliest;

        // One coin picks a piece by its mass, and what is left of the coin picks a token within it.
        const float coin = random_coin(rule.rng);
        float weights[WarpRun::kOwn] = {}, rest = 0.0f;
        pieces.each([&](int i, int) { weights[i] = all[i].mass * weight(all[i].top, best.top); });
        const int piece = pieces.find(
            weights, [&](float total) { return coin * total; }, rest);
        if (piece < 0) return best.likeliest;
        const WarpRun tokens = load(piece, weights);
        tokens.each([&](int i, int) { weights[i] = weight(weights[i], best.top); });
        const int index = tokens.find(
            weights, [rest](float) { return rest; }, rest);
        return index < 0 ? best.likeliest : piece * job_.plan.piece_logits + index;
    }

  private:
    LLMC_DEVICE WarpRun load(int piece, float (&x)[WarpRun::kOwn]) const {
        const int first = piece * job_.plan.piece_logits;
        const WarpRun run(max(0, min(job_.plan.piece_logits, job_.V - first)));
        run.each([&](int i, int index) { x[i] = logits_[first + index]; });
        return run;
    }

    LLMC_DEVICE float weight(float logit, float top) const {
        return logit > -INFINITY ? exp2_approx((logit - top) * scale_) : 0.0f;
    }

    // The first on a tie. Its mass is 0.
    static LLMC_DEVICE LogitSummary likeliest_in_warp(const LogitSummary& own) {
        const float top = warp_max(own.top);
        const int lane = __ffs(static_cast<unsigned>(__ballot_sync(kAllLanes, own.top == top))) - 1;
        return {top, 0.0f, __shfl_sync(kAllLanes, own.likeliest, lane)};
    }

    const FusedJob& job_;
    const float* logits_;
    LogitSummary* summaries_;
    float scale_;
};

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

// Whether no sequence uses top-k or top-p, and one warp can hold all the summaries.
LLMC_DEVICE bool can_sample_quickly(const FusedJob& job, SequenceStates& states) {
    bool can = static_cast<int>(gridDim.x) * job.plan.block_pieces <= kMaxRun;
    for (int row = 0; row < job.rows.N; row++) {
        const SamplingRule& rule = states.rule(row);
        can &= rule.temperature == 0.0f || ((rule.top_k <= 0 || rule.top_k >= job.V) && rule.top_p >= 1.0f);
    }
    return can;
}

// In both ways of sampling, the arrival counters also make the step's new keys and values visible to the next.
template <class Stopwatch>
LLMC_DEVICE void sample_quickly(const FusedJob& job, SequenceStates& states, int step, Stopwatch& stopwatch) {
    const SequenceThreads threads(job);
    Workers::sync();
    for (int j = threads.rank / kWarpSize; threads.active && j < job.plan.block_pieces; j += threads.size / kWarpSize) {
        QuickSampler(job, threads.row, states.rule(threads.row)).summarise(blockIdx.x * job.plan.block_pieces + j);
    }
    stopwatch.lap(kSample, Stage::Prepare);
    job.logits_written.arrive();
    job.logits_written.wait_for((step + 1) * gridDim.x);
    stopwatch.lap(kSample, Stage::Wait);
    // Every block has the same summaries and the same generator, so all draw the same token. Block 0 records it.
    if (const int row = warp_index(); row < job.rows.N) {
        SamplingRule rule = states.rule(row);
        const int token = QuickSampler(job, row, rule).draw(rule), position = states.positions[row];
        __syncwarp();
        if (lane_index() == 0) {
            states.tokens[row] = token, states.positions[row] = position + 1, states.rule(row).rng = rule.rng;
            if (blockIdx.x == 0) record_token(job.rows, row, states.slots[row], position, token, rule);
        }
    }
    Workers::sync();
    stopwatch.lap(kSample, Stage::Compute);
}

template <class Stopwatch>
LLMC_DEVICE void sample_by_one_block(const FusedJob& job, SequenceStates& states, int step, Stopwatch& stopwatch) {
    job.logits_written.arrive();
    for (int row = static_cast<int>(blockIdx.x); row < job.rows.N; row += static_cast<int>(gridDim.x)) {
        job.logits_written.wait_for((step + 1) * gridDim.x);
        stopwatch.lap(kSample, Stage::Wait);
        sample_row<Workers>(job.rows, row, job.logits + row * job.plan.gemvs[kHead].outputs, job.V,
                            *shared_at<SamplerSpace>(job.plan.workspace_at));
        job.tokens_drawn.arrive();
        stopwatch.lap(kSample, Stage::Compute);
    }
    job.tokens_drawn.wait_for((step + 1) * job.rows.N);
    load_states(job, states);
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
