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
            if (i == 6 && most_ <= 6) return;  // as for the summaries of an H100's blocks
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
    int id;
};

inline constexpr int kSplitBins = SamplerSpace::kBins, kMaxOpen = 512;

// What the blocks share about one row, in global memory.
struct SplitSamplerState {
    LogitSummary summaries[kMaxRun];
    uint32_t bins[kSplitBins];  // cleared while summarising
    uint32_t certain[kMaxRun];  // each piece's probability that is certainly kept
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
        return rule.temperature == 0.0f ? best.likeliest : pick(masses, best, -INFINITY, random_coin(rule.rng));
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

    // `weights` comes as the pieces' masses, of their logits from `least` up.
    LLMC_DEVICE int pick(float (&weights)[WarpRun::kOwn], const LogitSummary& best, float least, float coin) const {
        float rest = 0.0f;
        const int piece = WarpRun(pieces_).find(
            weights, [&](float total) { return coin * total; }, rest);
        if (piece < 0) return best.likeliest;
        const WarpRun tokens = load(piece, weights);
        tokens.each([&](int i, int) { weights[i] = weights[i] >= least ? weight(weights[i], best.top) : 0.0f; });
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

// The stages of top-k and top-p, once the row is summarised. Every thread of the group calls each, and a block is
// responsible for the pieces from `first` up to `end`.
template <class Threads>
class FilteredRow : public SplitRow {
  public:
    FilteredRow() = default;
    LLMC_DEVICE FilteredRow(const SplitRow& row, const SamplingRule& rule, int turn, SplitSamplerSpace& space)
        : SplitRow(row),
          top_k_(rule.top_k),
          top_p_(rule.top_p),
          by_count_(has_top_k(rule, V_)),
          open_count_(state_->open_count + turn),
          space_(&space) {
        float masses[WarpRun::kOwn] = {}, mass = 0;
        best_ = read_summaries(masses);
        WarpRun(pieces_).each([&](int i, int) { mass += masses[i]; });
        mass = warp_sum(mass);
        to_units_ = __fdividef(kAllUnits, mass);
        // Tokens that each have under (1 - p) / V of the probability cannot be needed, so the bins end there.
        bins_per_logit_ = __fdividef(kSplitBins * scale_,
                                     0.1f - __log2f(__fdividef((1 - rule.top_p) * mass, static_cast<float>(V_))));
    }

    // The block makes a histogram of its own, so that a warp's additions to the row's are adjacent, and go to L2 as
    // one.
    LLMC_DEVICE void count(int first, int end) const {
        uint32_t* const bins = space_->whole_row.bins;
        for (int bin = Threads::rank(); bin < kSplitBins; bin += Threads::kThreads) bins[bin] = 0;
        Threads::sync();
        const int end_id = min(end * piece_logits_, V_);
        for_each_logit<Threads::kThreads>(logits_, min(first * piece_logits_, end_id), end_id, Threads::rank(),
                                          [&](int, float logit) {
                                              if (bin_of(logit) < kSplitBins)
                                                  atomicAdd(&bins[bin_of(logit)], units(logit));
                                          });
        Threads::sync();
#pragma unroll
        for (int i = 0; i < kSplitBins; i += Threads::kThreads) {
            if (const uint32_t own = bins[i + Threads::rank()]; own > 0)
                atomicAdd(&state_->bins[i + Threads::rank()], own);
        }
    }

    LLMC_DEVICE void gather(int first, int end) const {
        const float bound = by_count_ ? kth_maximum() : 0;
        const int open_bin = by_count_ ? 0 : deciding_bin();
        for (int piece = first + warp_index(); piece < end; piece += Threads::kWarps) {
            float x[WarpRun::kOwn] = {};
            uint32_t certain = 0, open = 0;  // the second has a bit for each of x
            const WarpRun run = load(piece, x);
            run.each([&](int i, int) {
                const int bin = by_count_ ? x[i] < bound || x[i] != x[i] : bin_of(x[i]);
                certain += bin < open_bin ? units(x[i]) : 0;
                open |= uint32_t{bin == open_bin} << i;
            });
            uint32_t at = open ? atomicAdd(open_count_, static_cast<uint32_t>(__popc(open))) : 0;
            run.each([&](int i, int index) {
                if (open >> i & 1 && at < kMaxOpen) state_->open[at++] = {x[i], piece * piece_logits_ + index};
            });
            certain = warp_reduce(certain, Sum{});
            if (lane_index() == 0) state_->certain[piece] = certain;
        }
    }

    // Every thread gets the token, and moves `rule`'s generator on.
    LLMC_DEVICE int draw(SamplingRule& rule) const {
        constexpr int kOwn = kMaxOpen / Threads::kThreads;
        auto& ranking = space_->ranking;
        const auto count = static_cast<int>(*open_count_);
        OpenToken own[kOwn];
        uint32_t certain = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            const int at = i * Threads::kThreads + Threads::rank();
            own[i] = state_->open[at];
            const uint32_t of_piece = at < pieces_ ? state_->certain[at] : 0;
            certain += ranking.kept[at] = of_piece;
            ranking.logits[at] = own[i].logit = at < count ? own[i].logit : -INFINITY;
            ranking.units[at] = units(own[i].logit);
        }
        certain = Threads::reduce(certain, Sum{});
        if (count == 0 || count > kMaxOpen) return Sampler<Threads>(logits_, V_, space_->whole_row).draw(rule);

        // A token is kept if fewer than k are likelier, and those have less than p of the probability.
        Above above[kOwn] = {};
        uint32_t within_k = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (own[i].logit > -INFINITY) above[i] = rank_among(own[i].logit, count);
            if (by_count_ && above[i].count >= top_k_) own[i].logit = -INFINITY;
            within_k += units(own[i].logit);
        }
        const uint32_t goal =
            top_p_ >= 1 ? ~0u : goal_of(by_count_ ? static_cast<float>(Threads::reduce(within_k, Sum{})) : kAllUnits);
        uint32_t key = 0;  // the larger, the lower the logit
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (own[i].logit == -INFINITY || certain + above[i].units >= goal) continue;
            atomicAdd(&ranking.kept[own[i].id / piece_logits_], units(own[i].logit));
            key = max(key, ~ordered_key(own[i].logit));
        }
        const float least = from_ordered_key(~Threads::reduce(key, [](uint32_t a, uint32_t b) { return max(a, b); }));
        float masses[WarpRun::kOwn] = {};
        WarpRun(pieces_).each(
            [&](int i, int piece) { masses[i] = __fdividef(static_cast<float>(ranking.kept[piece]), to_units_); });
        return pick(masses, best_, least, random_coin(rule.rng));
    }

  private:
    static_assert(kMaxOpen == kMaxRun && kMaxOpen % Threads::kThreads == 0);
    static constexpr float kAllUnits = 0x1p31f;  // what the probabilities add up to
    struct Above {
        int count;
        uint32_t units;
    };

    LLMC_DEVICE uint32_t units(float logit) const {
        return static_cast<uint32_t>(fminf(fmaf(weight(logit, best_.top), to_units_, 0.5f), kAllUnits));
    }
    LLMC_DEVICE uint32_t goal_of(float total) const { return max(1u, static_cast<uint32_t>(ceilf(top_p_ * total))); }
    // The likeliest tokens are in bin 0. Those too unlikely for any, and NaN, get kSplitBins.
    LLMC_DEVICE int bin_of(float logit) const {
        return static_cast<int>(fminf(__fmul_rn(best_.top - logit, bins_per_logit_), kSplitBins));
    }

    // What lies above a logit among the first `count` of the ranking, which is padded with -infinity.
    LLMC_DEVICE Above rank_among(float logit, int count) const {
        Above above{};
#pragma unroll 2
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
        for (int at = Threads::rank(); at < pieces_; at += Threads::kThreads) {
            const float top = space_->ranking.logits[at];
            if (rank_among(top, pieces_).count < top_k_) negated = fmaxf(negated, -top);
        }
        return -from_ordered_key(
            Threads::reduce(ordered_key(negated), [](uint32_t a, uint32_t b) { return max(a, b); }));
    }

    // The last bin that has any probability, and less than p of it above.
    LLMC_DEVICE int deciding_bin() const {
        constexpr int kOwn = kSplitBins / Threads::kThreads;
        uint32_t bins[kOwn], own = 0, last = 0;
#pragma unroll
        for (int i = 0; i < kOwn; i++) own += bins[i] = state_->bins[Threads::rank() * kOwn + i];
        uint32_t above = Threads::prefix(own).before;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            if (bins[i] > 0 && above < goal_of(kAllUnits)) last = Threads::rank() * kOwn + i;
            above += bins[i];
        }
        return static_cast<int>(Threads::reduce(last, [](uint32_t a, uint32_t b) { return max(a, b); }));
    }

    int top_k_;
    float top_p_;
    bool by_count_;
    uint32_t* open_count_;
    SplitSamplerSpace* space_;
    LogitSummary best_;
    float to_units_, bins_per_logit_;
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
    const auto filtered = [&] { return FilteredRow<SplitThreads>(row, rule, 0, space); };
    if constexpr (kStage == SplitStage::Summarise) {
        for (int piece = first + warp_index(); piece < end; piece += SplitThreads::kWarps)
            row.summarise(piece), row.clear_bins(piece);
        if (blockIdx.y == 0 && threadIdx.x == 0) states[n].open_count[0] = 0;
    } else if constexpr (kStage == SplitStage::Count) {
        if (needs_histogram(rule, V)) filtered().count(first, end);
    } else if constexpr (kStage == SplitStage::Gather) {
        if (is_filtered(rule, V)) filtered().gather(first, end);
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
