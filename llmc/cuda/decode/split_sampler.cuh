// Sampling with a row's logits split among many blocks, as SamplingRule describes. llmc/sampler.cuh gives a row to one
// block, which takes tens of microseconds for each pass over it. The logits are cut into pieces of up to 512, a warp's
// work, and the blocks wait for each other after each of these stages:
//
//   summarise   each piece's largest logit and sum of exponentials. Without top-k or top-p, that is enough to draw
//   count       for top-p alone: a histogram of probability over 2,048 bins of logits, to find the bin that reaches p
//   gather      the few tokens whose fate is open: those of that bin, or for top-k those from the k-th of the pieces'
//               maxima up. Tokens above them are certainly kept, and only their probability is summed
//   draw        ranks the gathered tokens, and so finds the least logit that is kept. One coin then picks a piece by
//               its probability, and what is left of the coin a token within it
//
// Probabilities are added as integers, so no result depends on the order of the atomics. If too many tokens are open,
// as when all logits are equal, one block goes back to llmc/sampler.cuh.
#pragma once

#include "llmc/sampler.cuh"

namespace llmc::cuda {

inline constexpr int kMaxRun = 512;  // of logits, or of their summaries, that one warp samples from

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
            // As for the summaries of an H100's blocks, and for the pieces of Llama 3's vocabulary.
            if ((i == 6 || i == 8) && most_ <= i) return;
            if (i < own_) visit(i, first_ + i);
        }
    }

    LLMC_DEVICE void load(float (&x)[kOwn], const float* items) const {
        if (own_ % 4 != 0 || !aligned16(items + first_)) return each([&](int i, int index) { x[i] = items[index]; });
#pragma unroll
        for (int i = 0; i < kOwn; i += 4) {
            const f128 four = i < own_ ? load128(items + first_ + i) : f128{};
            x[i] = four[0], x[i + 1] = four[1], x[i + 2] = four[2], x[i + 3] = four[3];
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

// Of a piece of a row's logits. `mass` is the sum of their weights, where `top` has weight 1.
struct alignas(16) LogitSummary {
    float top, mass;
    int likeliest;
};

struct OpenToken {
    float logit;
    int piece;
};

inline constexpr int kSplitBins = SamplerSpace::kBins, kMaxOpen = 512;

// What the blocks share about one row, in global memory.
struct SplitSamplerState {
    LogitSummary summaries[kMaxRun];
    alignas(16) uint32_t bins[kSplitBins];  // cleared while summarising
    uint32_t certain[kMaxRun];              // each piece's probability that is certainly kept
    OpenToken open[kMaxOpen];
    // The fused decoder's steps take turns with these, so that one can be cleared while slow blocks still read the
    // other.
    uint32_t open_count[2];
};

// And within a block, in shared memory.
union SplitSamplerSpace {
    SamplerSpace whole_row;  // also the bins of a block's own histogram
    struct {
        alignas(16) float logits[kMaxOpen];  // or the pieces' maxima
        alignas(16) uint32_t units[kMaxOpen];
        uint32_t kept[kMaxRun];
        struct {
            int index;
            uint32_t rest;
        } chosen;
    } ranking;
};

LLMC_HOST_DEVICE bool has_top_k(const SamplingRule& rule, int V) {
    return rule.temperature != 0 && rule.top_k > 0 && rule.top_k < V;
}
LLMC_HOST_DEVICE bool is_filtered(const SamplingRule& rule, int V) {
    return has_top_k(rule, V) || (rule.temperature != 0 && rule.top_p < 1);
}
LLMC_HOST_DEVICE bool needs_histogram(const SamplingRule& rule, int V) {
    return is_filtered(rule, V) && !has_top_k(rule, V);
}

// One row's logits as `pieces` pieces, at most kMaxRun, of piece_logits each. These members are one warp's work.
class SplitRow {
  public:
    SplitRow() = default;
    LLMC_DEVICE SplitRow(const float* logits, int V, int pieces, int piece_logits, SplitSamplerState& state,
                         float temperature)
        : logits_(logits),
          V_(V),
          pieces_(pieces),
          piece_logits_(piece_logits),
          state_(&state),
          scale_(fminf(kLog2E / temperature, FLT_MAX)) {}

    LLMC_DEVICE void summarise(int piece) const {
        float x[WarpRun::kOwn] = {};
        const WarpRun run = load(piece, x);
        LogitSummary own{-INFINITY, 0.0f, 0};
        run.each([&](int i, int index) {
            if (x[i] > own.top) own.top = x[i], own.likeliest = piece * piece_logits_ + index;
        });
        own = likeliest_in_warp(own);
        run.each([&](int i, int) { own.mass += weight(x[i], own.top); });
        own.mass = warp_sum(own.mass);
        if (lane_index() == 0) state_->summaries[piece] = own;
    }

    LLMC_DEVICE void clear_bins(int piece) const {
        for (int bin = piece * kWarpSize + lane_index(); bin < kSplitBins; bin += pieces_ * kWarpSize)
            state_->bins[bin] = 0;
    }

    // Without top-k and top-p. The id is below V whatever the logits hold.
    LLMC_DEVICE int draw(SamplingRule& rule) const {
        float masses[WarpRun::kOwn] = {};
        const LogitSummary best = read_summaries(masses);
        return rule.temperature == 0.0f ? best.likeliest : pick(masses, best, random_coin(rule.rng));
    }

  protected:
    LLMC_DEVICE WarpRun load(int piece, float (&x)[WarpRun::kOwn]) const {
        const int first = piece * piece_logits_;
        const WarpRun run(max(0, min(piece_logits_, V_ - first)));
        run.load(x, logits_ + first);
        return run;
    }

    LLMC_DEVICE float weight(float logit, float top) const {
        return logit > -INFINITY ? exp2_approx((logit - top) * scale_) : 0.0f;
    }

    // The likeliest token of all, and each piece's mass beside it.
    LLMC_DEVICE LogitSummary read_summaries(float (&masses)[WarpRun::kOwn]) const {
        const WarpRun pieces(pieces_);
        LogitSummary best{-INFINITY, 0.0f, 0};
        LogitSummary all[WarpRun::kOwn] = {};
        pieces.each([&](int i, int index) { all[i] = state_->summaries[index]; });
        pieces.each([&](int i, int) {
            if (all[i].top > best.top) best.top = all[i].top, best.likeliest = all[i].likeliest;
        });
        best = likeliest_in_warp(best);
        pieces.each([&](int i, int) { masses[i] = all[i].mass * weight(all[i].top, best.top); });
        return best;
    }

    // `weights` comes as the pieces' masses.
    LLMC_DEVICE int pick(float (&weights)[WarpRun::kOwn], const LogitSummary& best, float coin) const {
        float rest = 0.0f;
        const int piece = WarpRun(pieces_).find(
            weights, [&](float total) { return coin * total; }, rest);
        if (piece < 0) return best.likeliest;
        const WarpRun tokens = load(piece, weights);
        tokens.each([&](int i, int) { weights[i] = weight(weights[i], best.top); });
        const int index = tokens.find(
            weights, [rest](float) { return rest; }, rest);
        return index < 0 ? best.likeliest : piece * piece_logits_ + index;
    }

    // The first on a tie. Its mass is 0.
    static LLMC_DEVICE LogitSummary likeliest_in_warp(const LogitSummary& own) {
        const float top = warp_max(own.top);
        const int lane = __ffs(static_cast<unsigned>(__ballot_sync(kAllLanes, own.top == top))) - 1;
        return {top, 0.0f, __shfl_sync(kAllLanes, own.likeliest, lane)};
    }

    const float* logits_;
    int V_, pieces_, piece_logits_;
    SplitSamplerState* state_;
    float scale_;
};

// The stages of top-k and top-p, once the row is summarised. Every thread of the group calls each. A block is
// responsible for the pieces from `first` up to `end`, and kPieceThreads of its threads share each of those.
//
// The fused decoder runs this once a step, so its time goes to trips to L2 and to fetching instructions, of which the
// rest of a step nearly fills the cache. So a thread has only two items wherever it can, which keeps the code short.
template <class Threads, int kPieceThreads>
class FilteredRow : public SplitRow {
  public:
    FilteredRow() = default;
    LLMC_DEVICE FilteredRow(const SplitRow& row, const SamplingRule& rule, int first, int end, int turn,
                            SplitSamplerSpace& space)
        : SplitRow(row),
          first_(first),
          end_(end),
          top_k_(rule.top_k),
          top_p_(rule.top_p),
          by_count_(has_top_k(rule, V_)),
          open_count_(state_->open_count + turn),
          space_(&space),
          first_logits_(own_logits(first + Threads::rank() / kPieceThreads)) {
        LogitSummary own[kOwn];
        float top = -INFINITY, mass = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            own[i] = own_item(i) < pieces_ ? state_->summaries[own_item(i)] : LogitSummary{-INFINITY, 0.0f, 0};
            top = fmaxf(top, own[i].top);
        }
        top_ = from_ordered_key(largest(ordered_key(top)));
#pragma unroll
        for (const LogitSummary& summary : own) mass += summary.mass * weight(summary.top, top_);
        mass = Threads::reduce(mass, Sum{});
        to_units_ = __fdividef(kAllUnits, mass);
        // Tokens that each have under (1 - p) / V of the probability cannot be needed, so the bins end there.
        bins_per_logit_ = __fdividef(kSplitBins * scale_,
                                     0.1f - __log2f(__fdividef((1 - rule.top_p) * mass, static_cast<float>(V_))));
    }

    // The block makes a histogram of its own, so that a warp's additions to the row's are adjacent, and go to L2 as
    // one.
    LLMC_DEVICE void count() const {
        uint32_t* const bins = space_->whole_row.bins;
#pragma unroll
        for (int i = 0; i < kSplitBins; i += Threads::kThreads) bins[i + Threads::rank()] = 0;
        Threads::sync();
        each_piece([&](int, const PieceLogits& own) {
#pragma unroll
            for (const float logit : own.x) {
                if (bin_of(logit) < kSplitBins) atomicAdd(&bins[bin_of(logit)], units(logit));
            }
        });
        Threads::sync();
#pragma unroll
        for (int i = 0; i < kSplitBins; i += Threads::kThreads) {
            if (const uint32_t own = bins[i + Threads::rank()]; own > 0)
                atomicAdd(&state_->bins[i + Threads::rank()], own);
        }
    }

    LLMC_DEVICE void gather() const {
        uint32_t* const sums = space_->ranking.kept;
#pragma unroll
        for (int i = 0; i < kOwn; i++) sums[own_item(i)] = 0;  // either of the next two has a barrier
        const float bound = by_count_ ? kth_maximum() : 0;
        const int open_bin = by_count_ ? 0 : deciding_bin();
        each_piece([&](int piece, const PieceLogits& own) {
            uint32_t certain = 0, open = 0;  // the second has a bit for each of x
#pragma unroll
            for (int i = 0; i < PieceLogits::kSize; i++) {
                const int bin = by_count_ ? !(own.x[i] >= bound && own.x[i] > -INFINITY) : bin_of(own.x[i]);
                certain += bin < open_bin ? units(own.x[i]) : 0;
                open |= uint32_t{bin == open_bin} << i;
            }
            uint32_t at = open ? atomicAdd(open_count_, static_cast<uint32_t>(__popc(open))) : 0;
            certain = warp_reduce(certain, Sum{});
            if (lane_index() == 0) atomicAdd(sums + piece, certain);
#pragma unroll
            for (int i = 0; i < PieceLogits::kSize; i++) {
                if (open >> i & 1 && at < kMaxOpen) state_->open[at++] = {own.x[i], piece};
            }
        });
        Threads::sync();
#pragma unroll 1
        for (int piece = first_ + Threads::rank(); piece < end_; piece += Threads::kThreads)
            state_->certain[piece] = sums[piece];
        Threads::sync();
    }

    // Every thread gets the token, and moves `rule`'s generator on.
    LLMC_DEVICE int draw(SamplingRule& rule) const {
        auto& ranking = space_->ranking;
        const auto count = static_cast<int>(*open_count_);
        OpenToken own[kOwn];
        uint32_t certain = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            const int at = own_item(i);
            own[i] = state_->open[at];
            const uint32_t of_piece = at < pieces_ ? state_->certain[at] : 0;
            certain += ranking.kept[at] = of_piece;
            ranking.logits[at] = own[i].logit = at < count ? own[i].logit : -INFINITY;
            ranking.units[at] = units(own[i].logit);
        }
        certain = Threads::reduce(certain, Sum{});
        if (count > 0 && count <= kMaxOpen && top_ < INFINITY) {  // beside infinity, no token has a probability
            SamplingRule moved = rule;
            const int token = pick_kept(keep_open(own, count, certain), random_coin(moved.rng));
            if (token >= 0) return rule.rng = moved.rng, token;
        }
        return Sampler<Threads>(logits_, V_, space_->whole_row).draw(rule);
    }

  private:
    static_assert(kMaxOpen == kMaxRun && kMaxOpen % Threads::kThreads == 0);
    static constexpr int kOwn = kMaxRun / Threads::kThreads;
    static constexpr float kAllUnits = 0x1p31f;  // what the probabilities add up to
    struct Above {
        int count;
        uint32_t units;
    };
    struct PieceLogits {
        static constexpr int kSize = kMaxRun / kPieceThreads;
        float x[kSize];
    };

    // Of kMaxRun pieces, open tokens, or logits of a piece.
    static LLMC_DEVICE int own_item(int i) { return i * Threads::kThreads + Threads::rank(); }
    static LLMC_DEVICE uint32_t largest(uint32_t key) {
        return Threads::reduce(key, [](uint32_t a, uint32_t b) { return max(a, b); });
    }

    LLMC_DEVICE float logit_at(int piece, int index) const {
        const int id = piece * piece_logits_ + index;
        return index < piece_logits_ && id < V_ ? logits_[id] : -INFINITY;
    }
    LLMC_DEVICE PieceLogits own_logits(int piece) const {
        PieceLogits own;
#pragma unroll
        for (int i = 0; i < PieceLogits::kSize; i++)
            own.x[i] = piece < end_ ? logit_at(piece, i * kPieceThreads + Threads::rank() % kPieceThreads) : -INFINITY;
        return own;
    }
    // Calls visit(piece, this thread's logits of it) for the block's pieces.
    template <class Visit>
    LLMC_DEVICE void each_piece(Visit visit) const {
        PieceLogits own = first_logits_;
#pragma unroll 1
        for (int piece = first_ + Threads::rank() / kPieceThreads; piece < end_;) {
            const int next = piece + Threads::kThreads / kPieceThreads;
            const PieceLogits ahead = own_logits(next);
            visit(piece, own);
            own = ahead, piece = next;
        }
    }

    LLMC_DEVICE uint32_t units(float logit) const {
        return static_cast<uint32_t>(fminf(fmaf(weight(logit, top_), to_units_, 0.5f), kAllUnits));
    }
    LLMC_DEVICE uint32_t goal_of(float total) const { return max(1u, static_cast<uint32_t>(ceilf(top_p_ * total))); }
    // The likeliest tokens are in bin 0. Those too unlikely for any, and NaN, get kSplitBins.
    LLMC_DEVICE int bin_of(float logit) const {
        return static_cast<int>(fminf(__fmul_rn(top_ - logit, bins_per_logit_), kSplitBins));
    }

    // Adds the open tokens that are kept to their pieces, and returns the least logit among them. A token is kept if
    // fewer than k are likelier, and those have less than p of the probability.
    LLMC_DEVICE float keep_open(OpenToken (&own)[kOwn], int count, uint32_t certain) const {
        Above above[kOwn] = {};
        uint32_t within_k = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (own[i].logit > -INFINITY) above[i] = rank_among(own[i].logit, count);
            if (by_count_ && above[i].count >= top_k_) own[i].logit = -INFINITY;
            if (own[i].logit > -INFINITY) within_k += space_->ranking.units[own_item(i)];
        }
        const uint32_t goal =
            top_p_ >= 1 ? ~0u : goal_of(by_count_ ? static_cast<float>(Threads::reduce(within_k, Sum{})) : kAllUnits);
        uint32_t key = 0;  // the larger, the lower the logit
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (own[i].logit == -INFINITY || certain + above[i].units >= goal) continue;
            atomicAdd(&space_->ranking.kept[own[i].piece], space_->ranking.units[own_item(i)]);
            key = max(key, ~ordered_key(own[i].logit));
        }
        return from_ordered_key(~largest(key));
    }

    // The coin picks a piece, and what is left of it a token there. A thread has adjacent items, so that ranks are in
    // the order of the ids. -1 if nothing has any probability.
    LLMC_DEVICE int pick_kept(float least, float coin) const {
        auto& chosen = space_->ranking.chosen;
        const int first = kOwn * Threads::rank();
        uint32_t amounts[kOwn], target = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) amounts[i] = space_->ranking.kept[first + i];
#pragma unroll 1
        for (int piece = -1;;) {
            uint32_t own = 0;
#pragma unroll
            for (const uint32_t amount : amounts) own += amount;
            Prefix<uint32_t> earlier = Threads::prefix(own);
            if (piece < 0) target = __umulhi(static_cast<uint32_t>(coin * 0x1p32f), earlier.total);
            if (target >= earlier.total) return -1;
#pragma unroll
            for (int i = 0; i < kOwn; i++) {
                if (target >= earlier.before && target - earlier.before < amounts[i])
                    chosen = {first + i, target - earlier.before};
                earlier.before += amounts[i];
            }
            Threads::sync();
            if (piece >= 0) return piece * piece_logits_ + chosen.index;
            piece = chosen.index, target = chosen.rest;
#pragma unroll
            for (int i = 0; i < kOwn; i++) {
                const float logit = logit_at(piece, first + i);
                amounts[i] = logit >= least ? units(logit) : 0;
            }
        }
    }

    // What lies above a logit among the first `count` of the ranking, which is padded with -infinity.
    LLMC_DEVICE Above rank_among(float logit, int count) const {
        Above above{};
#pragma unroll 1
        for (int first = 0; first < count; first += 4) {
            const f128 others = load128(space_->ranking.logits + first),
                       amounts = load128(reinterpret_cast<const float*>(space_->ranking.units + first));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (others[i] > logit) above.count++, above.units += amounts.words[i];
            }
        }
        return above;
    }

    // At least k tokens reach it. With fewer pieces than k, all tokens are open.
    LLMC_DEVICE float kth_maximum() const {
        for (int at = Threads::rank(); at < kMaxRun; at += Threads::kThreads)
            space_->ranking.logits[at] = at < pieces_ ? state_->summaries[at].top : -INFINITY;
        Threads::sync();
        float negated = top_k_ > pieces_ ? INFINITY : -INFINITY;
#pragma unroll 1
        for (int at = Threads::rank(); at < pieces_; at += Threads::kThreads) {
            const float top = space_->ranking.logits[at];
            if (rank_among(top, pieces_).count < top_k_) negated = fmaxf(negated, -top);
        }
        return -from_ordered_key(largest(ordered_key(negated)));
    }

    // The last bin that has any probability, and less than p of it above.
    LLMC_DEVICE int deciding_bin() const {
        constexpr int kOwnBins = kSplitBins / Threads::kThreads;
        uint32_t bins[kOwnBins], own = 0, last = 0;
#pragma unroll
        for (int i = 0; i < kOwnBins; i++) own += bins[i] = state_->bins[Threads::rank() * kOwnBins + i];
        uint32_t above = Threads::prefix(own).before;
#pragma unroll
        for (int i = 0; i < kOwnBins; i++) {
            if (bins[i] > 0 && above < goal_of(kAllUnits)) last = Threads::rank() * kOwnBins + i;
            above += bins[i];
        }
        return static_cast<int>(largest(last));
    }

    int first_, end_, top_k_;
    float top_p_;
    bool by_count_;
    uint32_t* open_count_;
    SplitSamplerSpace* space_;
    PieceLogits first_logits_;  // of its first piece, which are loaded beside the summaries
    float top_, to_units_, bins_per_logit_;
};

// ---- sample_next as a kernel for each stage. The grid is (rows, blocks that share a row's pieces).

enum class SplitStage { Summarise, Count, Gather, Draw };
using SplitThreads = ThreadGroup<256>;

template <SplitStage kStage>
__global__ void __launch_bounds__(SplitThreads::kThreads, kStage == SplitStage::Summarise ? 6 : 1)
    split_sample_kernel(DecodeRows rows, const float* logits, int V, int Vp, int pieces, int piece_logits,
                        SplitSamplerState* states) {
    __shared__ SplitSamplerSpace space;
    if (kStage != SplitStage::Draw) pdl_launch_dependents();
    pdl_wait();
    const int n = blockIdx.x, first = pieces * blockIdx.y / gridDim.y, end = pieces * (blockIdx.y + 1) / gridDim.y;
    SamplingRule rule = rows.rules[n];
    const SplitRow row(logits + int64_t{n} * Vp, V, pieces, piece_logits, states[n], rule.temperature);
    const auto filtered = [&] {
        return FilteredRow<SplitThreads, kWarpSize>(row, rule, first, kStage == SplitStage::Draw ? first : end, 0,
                                                    space);
    };
    if constexpr (kStage == SplitStage::Summarise) {
        for (int piece = first + warp_index(); piece < end; piece += SplitThreads::kWarps)
            row.summarise(piece), row.clear_bins(piece);
        if (blockIdx.y == 0 && threadIdx.x == 0) states[n].open_count[0] = 0;
    } else if constexpr (kStage == SplitStage::Count) {
        if (needs_histogram(rule, V)) filtered().count();
    } else if constexpr (kStage == SplitStage::Gather) {
        if (is_filtered(rule, V)) filtered().gather();
    } else {
        const int token = is_filtered(rule, V) ? filtered().draw(rule) : warp_index() == 0 ? row.draw(rule) : 0;
        __syncthreads();
        if (threadIdx.x == 0) record_token(rows, n, rows.slots[n], rows.positions[n], token, rule);
    }
}

// For a V of at most kMaxRun * kMaxRun.
inline void launch_split_sampler(const DecodeRows& rows, const float* logits, int V, int Vp, SplitSamplerState* states,
                                 cudaStream_t stream) {
    // Small pieces make the k-th of their maxima a close bound. A lane gets whole packets.
    const auto piece_logits = static_cast<int>(round_up(ceil_div(V, kMaxRun), 4 * kWarpSize)),
               pieces = static_cast<int>(ceil_div(V, piece_logits));
    const auto blocks = static_cast<unsigned>(
        std::min(ceil_div(pieces, SplitThreads::kWarps), ceil_div(4 * device_limits().sm_count, std::max(rows.N, 1))));
    const auto run = [&](auto kernel, unsigned across) {
        launch(kernel, {dim3(rows.N, across), SplitThreads::kThreads, 0, stream, true}, rows, logits, V, Vp, pieces,
               piece_logits, states);
    };
    run(split_sample_kernel<SplitStage::Summarise>, static_cast<unsigned>(ceil_div(pieces, SplitThreads::kWarps)));
    run(split_sample_kernel<SplitStage::Count>, blocks);
    run(split_sample_kernel<SplitStage::Gather>, blocks);
    run(split_sample_kernel<SplitStage::Draw>, 1);
}

}  // namespace llmc::cuda
