// How blocks hand each other vectors without a barrier: every value travels in one word with the tag of the phase that
// made it, so the read that finds the tag has the value too. A mailbox needs no clearing between phases, because a
// block reads one only when it has a result to post, and so no writer can get a phase ahead of a reader.
#pragma once

#include <type_traits>

#include "llmc/cuda/decode/signals.cuh"
#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

// Waits of more than some seconds mean a fault, and end the kernel with an error instead of hanging the GPU.
template <class Done>
LLMC_DEVICE void spin_until(Done done) {
    for (int patience = 1 << 24; !done(); spin_pause()) {
        if (--patience == 0) __trap();
    }
}

// The 8 bytes of values that one 16-byte read of a mailbox holds.
template <class T>
struct alignas(8) Piece {
    static constexpr int size = 8 / sizeof(T);
    uint32_t low, high;

    LLMC_DEVICE float operator[](int i) const { return as_packed<T>({low, high, 0, 0})[i]; }

    template <class Value>
    static LLMC_DEVICE Piece from(Value value) {
        const auto packed = Packed128<T>::from([&](int i) { return i < size ? value(i) : 0.0f; });
        return {packed.words[0], packed.words[1]};
    }
};

// Starts as zeros, so tags start at 1. Those of 16-bit values wrap, which is harmless in a mailbox that every layer
// fills.
template <class T>
struct Mailbox {
    static constexpr bool kNarrow = sizeof(T) == 2;
    using Word = std::conditional_t<kNarrow, uint32_t, uint64_t>;
    Word* words;

    LLMC_DEVICE Mailbox from(int index) const { return {words + index}; }

    LLMC_DEVICE void post(int index, T value, uint32_t tag) const {
        if constexpr (kNarrow) {
            store_relaxed(words + index, tag << 16 | value.bits);
        } else {
            store_relaxed(words + index, uint64_t{tag} << 32 | __float_as_uint(value));
        }
    }

    // As `rank` of `readers` threads, waits for its share of `pieces` pieces and calls take(p, Piece) on each.
    // Piece p is the locate(p)-th of the mailbox.
    template <class Locate, class Take>
    LLMC_DEVICE void collect(int pieces, int rank, int readers, uint32_t tag, Locate locate, Take take) const {
        if (pieces <= readers) return collect_by<1>(pieces, rank, readers, tag, locate, take);
        collect_by<4>(pieces, rank, readers, tag, locate, take);
    }

    template <class Take>
    LLMC_DEVICE void collect(int pieces, int rank, int readers, uint32_t tag, Take take) const {
        collect(
            pieces, rank, readers, tag, [](int p) { return p; }, take);
    }

  private:
    template <int kInFlight, class Locate, class Take>
    LLMC_DEVICE void collect_by(int pieces, int rank, int readers, uint32_t tag, Locate locate, Take take) const {
        for (int base = rank; base < pieces; base += kInFlight * readers) {
            uint4 got[kInFlight] = {};  // or ptxas keeps their registers for the whole kernel
            bool missing[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++) missing[i] = base + i * readers < pieces;
            spin_until([&] {
#pragma unroll
                for (int i = 0; i < kInFlight; i++) {
                    if (missing[i]) got[i] = load128_relaxed(words + locate(base + i * readers) * Piece<T>::size);
                }
                bool any_missing = false;
#pragma unroll
                for (int i = 0; i < kInFlight; i++) any_missing |= missing[i] = missing[i] && !has_tag(got[i], tag);
                return !any_missing;
            });
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                if (base + i * readers < pieces) take(base + i * readers, values_of(got[i]));
            }
        }
    }

    static LLMC_DEVICE bool has_tag(uint4 got, uint32_t tag) {
        if (!kNarrow) return got.y == tag && got.w == tag;
        const uint32_t high = tag << 16;
        return ((got.x ^ high) | (got.y ^ high) | (got.z ^ high) | (got.w ^ high)) >> 16 == 0;
    }
    static LLMC_DEVICE Piece<T> values_of(uint4 got) {
        if (!kNarrow) return {got.x, got.z};
        return {(got.x & 0xffffu) | got.y << 16, (got.z & 0xffffu) | got.w << 16};
    }
};

// A count that only grows. Whoever has waited for an arrival sees all that the arriving team wrote before it.
template <class Threads>
struct Milestone {
    uint32_t* count;

    LLMC_DEVICE void arrive() const {
        Threads::sync();
        if (Threads::rank() == 0) increment_release(count);
    }
    LLMC_DEVICE void wait_for(uint32_t arrivals) const {
        if (Threads::rank() == 0) spin_until([&] { return load_acquire(count) >= arrivals; });
        Threads::sync();
    }
};

}  // namespace llmc::cuda
