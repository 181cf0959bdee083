// Top-k, top-p and temperature sampling without a sort, as SamplingRule describes. One thread group draws a row's
// token. llmc/cuda/decode/split_sampler.cuh is faster, and comes back to this for the rows that it cannot take.
//
// Both filters come down to a threshold, the least logit that is kept, and a radix select finds it. The logits are
// mapped to unsigned keys in the same order, and three passes settle the threshold's key 11 bits at a time, from the
// top. A pass fills a histogram in shared memory, and a prefix sum over the bins shows in which one the goal is
// reached. Top-k counts tokens, and top-p adds their probabilities as integers, so no result depends on the order of
// the atomics. The token is then drawn by inverting the cumulative distribution, with prefix sums over ever narrower
// ranges of ids.
//
// The logits are read from global memory again in each pass. The only barrier is the thread group's own, so the fused
// decoder can run this within its kernel.
#pragma once

#include <cfloat>

#include "llmc/base/noise.h"
#include "llmc/cuda/common/thread_group.cuh"
#include "llmc/ops/decode.h"

namespace llmc::cuda {

// Unsigned keys in the order of the floats, with -0 equal to 0: a negative float's bits are inverted, and a positive
// one gets its sign bit set.
LLMC_DEVICE uint32_t ordered_key(float x) {
    const uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}
LLMC_DEVICE float from_ordered_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// Calls visit(id, logit) for this thread's share of [first, end), in rising order. It is `rank` of kReaders. One block
// reads a whole row, so each thread keeps eight 128-bit loads in flight to hide their latency.
template <int kReaders, class Visit>
LLMC_DEVICE void for_each_logit(const float* logits, int first, int end, int rank, Visit visit) {
    constexpr int kInFlight = 8, kStride = kReaders * f128::size;
    const int packed_end = aligned16(logits + first) ? end - (end - first) % f128::size : first;
    for (int base = first + rank * f128::size; base < packed_end; base += kInFlight * kStride) {
        f128 packets[kInFlight];
#pragma unroll
        for (int p = 0; p < kInFlight; p++) {
            packets[p] = base + p * kStride < packed_end ? load128(logits + base + p * kStride) : f128{};
        }
#pragma unroll
        for (int p = 0; p < kInFlight; p++) {
            if (base + p * kStride >= packed_end) break;
#pragma unroll
            for (int i = 0; i < f128::size; i++) visit(base + p * kStride + i, packets[p][i]);
        }
    }
    for (int id = packed_end + rank; id < end; id += kReaders) visit(id, logits[id]);
}

// The shared memory that a Sampler needs.
struct SamplerSpace {
    static constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
    uint32_t bins[kBins];
};

// Every thread of the group calls the same members, and gets the same results.
template <class Threads>
class Sampler {
  public:
    LLMC_DEVICE Sampler(const float* logits, int V, SamplerSpace& space) : logits_(logits), V_(V), space_(space) {}

    // The id is below V whatever the logits hold.
    LLMC_DEVICE int draw(SamplingRule& rule) {
        const int likeliest = find_likeliest();
        if (rule.temperature == 0.0f) return likeliest;
        scale_ = fminf(kLog2E / rule.temperature, FLT_MAX);
        if (rule.top_k > 0 && rule.top_k < V_) keep_top_k(rule.top_k);
        if (rule.top_p < 1.0f) keep_top_p(rule.top_p);
        const int drawn = find_by_coin(random_coin(rule.rng));
        return drawn < 0 ? likeliest : drawn;
    }

  private:
    using Pair = unsigned long long;

    // Of the thread with the largest `key`, and then the largest `payload`: both.
    static LLMC_DEVICE uint2 largest(uint32_t key, uint32_t payload) {
        const Pair best = Threads::reduce(Pair{key} << 32 | payload, [](Pair a, Pair b) { return a > b ? a : b; });
        return {static_cast<uint32_t>(best >> 32), static_cast<uint32_t>(best)};
    }

    template <class Visit>
    LLMC_DEVICE void for_each(Visit visit) const {
        for_each_logit<Threads::kThreads>(logits_, 0, V_, Threads::rank(), visit);
    }

    // Relative to the likeliest token's.
    LLMC_DEVICE float weight(float logit) const {
        return logit >= least_ ? exp2_approx((logit - top_) * scale_) : 0.0f;
    }

    // The argmax, with the lowest id on a tie. It also sets top_ and own_top_.
    LLMC_DEVICE int find_likeliest() {
        int own_id = 0;
        for_each([&](int id, float logit) {
            if (logit > own_top_) own_top_ = logit, own_id = id;
        });
        const uint2 best = largest(ordered_key(own_top_), ~own_id);
        top_ = from_ordered_key(best.x);
        return static_cast<int>(~best.y);
    }

    LLMC_DEVICE void keep_top_k(uint32_t k) {
        const auto k_of = [k](uint32_t) { return k; };
        // The k-th of the threads' own maxima is a lower bound, which keeps nearly all logits out of the histograms.
        if (k <= Threads::kThreads) raise_least([&](auto add) { add(own_top_, [] { return 1u; }); }, k_of);
        raise_least([&](auto add) { for_each([&](int, float logit) { add(logit, [] { return 1u; }); }); }, k_of);
    }

    LLMC_DEVICE void keep_top_p(float p) {
        float own_mass = 0.0f;
        for_each([&](int, float logit) { own_mass += weight(logit); });
        // Probabilities become integers that add up to about 2^31.
        const float to_units = 0x1p31f / Threads::reduce(own_mass, Sum{});
        const auto units = [&](float logit) { return static_cast<uint32_t>(fmaf(weight(logit), to_units, 0.5f)); };
        raise_least([&](auto add) { for_each([&](int, float logit) { add(logit, [&] { return units(logit); }); }); },
                    [p](uint32_t total) { return static_cast<uint32_t>(ceilf(p * static_cast<float>(total))); });
    }

    // The radix select. Raises least_ to the highest logit at and above which the amounts still add up to goal_of(their
    // total). offer(add) calls add(logit, function that gives its amount) for this thread's logits.
    template <class Offer, class Goal>
    LLMC_DEVICE void raise_least(Offer offer, Goal goal_of) {
        constexpr int kBins = SamplerSpace::kBins, kOwnBins = kBins / Threads::kThreads;
        const int highest_own = kBins - 1 - Threads::rank() * kOwnBins;
        uint32_t low = 0, span = ~0u, goal = 0;  // the key sought is in [low, low + span]
#pragma unroll 1
        for (int digit = 2; digit >= 0; digit--) {
            const int shift = digit * SamplerSpace::kDigitBits;
            for (int b = 0; b < kOwnBins; b++) space_.bins[highest_own - b] = 0;
            Threads::sync();
            offer([&](float logit, auto amount) {
                if (!(logit >= least_)) return;
                const uint32_t above = ordered_key(logit) - low;
                if (above > span) return;
                if (const uint32_t units = amount()) atomicAdd(&space_.bins[above >> shift], units);
            });
            Threads::sync();
            // Threads own the bins from the top down, so a prefix sum gives the amount above each thread's.
            uint32_t own = 0;
            for (int b = 0; b < kOwnBins; b++) own += space_.bins[highest_own - b];
            Prefix<uint32_t> higher = Threads::prefix(own);
            if (higher.total == 0) return;
            if (digit == 2) goal = max(1u, min(goal_of(higher.total), higher.total));
            uint32_t bin = 0, left = 0;
            for (int b = 0; b < kOwnBins; b++) {
                if (higher.before < goal) bin = kBins - (highest_own - b), left = goal - higher.before;
                higher.before += space_.bins[highest_own - b];
            }
            const uint2 last_short = largest(bin, left);  // the lowest bin above which the goal is not yet met
            // The next pass looks within that bin, for what is left of the goal.
            low += (kBins - last_short.x) << shift;
            span = (1u << shift) - 1;
            goal = last_short.y;
        }
        least_ = from_ordered_key(low);
    }

    // The first token whose cumulative weight exceeds coin * the total. Each round gives every warp a piece of the ids,
    // and goes on within the piece that holds the target, until there is a thread for each token. -1 if no token has
    // any weight.
    LLMC_DEVICE int find_by_coin(float coin) const {
        float target = 0.0f;
        for (int first = 0, end = V_;;) {
            const bool last = end - first <= Threads::kThreads;
            const int piece = last ? 1 : static_cast<int>(round_up(ceil_div(end - first, Threads::kWarps), f128::size));
            const int start = first + (last ? Threads::rank() : warp_index()) * piece;
            float mass = 0.0f;
            if (last) {
                if (start < end) mass = weight(logits_[start]);
            } else {
                for_each_logit<kWarpSize>(logits_, min(start, end), min(start + piece, end), lane_index(),
                                          [&](int, float logit) { mass += weight(logit); });
                mass = warp_sum(mass);
                if (lane_index() > 0) mass = 0.0f;
            }
            const Prefix<float> earlier = Threads::prefix(mass);
            if (end - first == V_) target = coin * earlier.total;
            const bool reached = mass > 0.0f && earlier.before <= target;
            const uint2 chosen = largest(reached ? start + 1 : 0, __float_as_uint(target - earlier.before));
            first = static_cast<int>(chosen.x) - 1;
            if (last || first < 0) return first;
            end = min(first + piece, end);
            target = __uint_as_float(chosen.y);
        }
    }

    const float* logits_;
    int V_;
    SamplerSpace& space_;
    float top_ = 0.0f, own_top_ = -INFINITY;  // the largest logit of all, and of this thread's share
    float least_ = -INFINITY;                 // the smallest logit that is kept
    float scale_ = 0.0f;
};

// Makes a drawn token the row's next input, on the device, so that the next step need not wait for the host.
LLMC_DEVICE void record_token(const DecodeRows& rows, int row, int slot, int position, int token,
                              const SamplingRule& rule) {
    rows.drawn[int64_t{slot} * rows.capacity + position] = rows.tokens[row] = token;
    rows.positions[row] = position + 1;
    rows.rules[row].rng = rule.rng;
}

// sample_next for one row.
template <class Threads>
LLMC_DEVICE void sample_row(const DecodeRows& rows, int row, const float* logits, int V, SamplerSpace& space) {
    SamplingRule rule = rows.rules[row];
    const int position = rows.positions[row], slot = rows.slots[row];
    const int token = Sampler<Threads>(logits, V, space).draw(rule);
    if (Threads::rank() == 0) record_token(rows, row, slot, position, token, rule);
}

template <class Threads>
__global__ void __launch_bounds__(Threads::kThreads)
    sample_kernel(DecodeRows rows, const float* logits, int V, int Vp) {
    __shared__ SamplerSpace space;
    pdl_wait();
    const int row = static_cast<int>(blockIdx.x);
    sample_row<Threads>(rows, row, logits + int64_t{row} * Vp, V, space);
}

}  // namespace llmc::cuda
