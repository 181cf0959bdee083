// How blocks hand each other vectors without a barrier: a flag-in-data buffer, like NCCL's LL (low latency) protocol.
//
// Every value travels in one word with a tag, the number of the phase that made it. A word is written whole, so the
// read that finds the tag has the value too, and no fence is needed. Data and then a flag would take two trips through
// L2, and this takes one. A buffer needs no clearing between phases. A block reads one only when it has a result to
// send, which the next phase waits for, so no writer can get a phase ahead of a reader.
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

// The 8 bytes of values that one 16-byte read of an LLBuffer holds.
template <class T>
struct alignas(8) Payload {
    static constexpr int size = 8 / sizeof(T);
    uint32_t low, high;

    LLMC_DEVICE float operator[](int i) const { return as_packed<T>({low, high, 0, 0})[i]; }

    template <class Value>
    static LLMC_DEVICE Payload from(Value value) {
        const auto packed = Packed128<T>::from([&](int i) { return i < size ? value(i) : 0.0f; });
        return {packed.words[0], packed.words[1]};
    }
};

// Starts as zeros, so tags start at 1. Those of 16-bit values wrap, which is harmless in a buffer that every layer
// fills.
template <class T>
struct LLBuffer {
    static constexpr bool kNarrow = sizeof(T) == 2;
    using Word = std::conditional_t<kNarrow, uint32_t, uint64_t>;
    Word* words;

    LLMC_DEVICE LLBuffer from(int index) const { return {words + index}; }

    // A 16-bit value shares 32 bits with its tag, and a float shares 64.
    LLMC_DEVICE void send(int index, T value, uint32_t tag) const {
        if constexpr (kNarrow) {
            store_relaxed(words + index, tag << 16 | value.bits);
        } else {
            store_relaxed(words + index, uint64_t{tag} << 32 | __float_as_uint(value));
        }
    }

    // As `rank` of `readers` threads, waits for its share of that many payloads, and calls take(p, Payload) on each.
    // Payload p is the locate(p)-th of the buffer.
    template <class Locate, class Take>
    LLMC_DEVICE void receive(int payloads, int rank, int readers, uint32_t tag, Locate locate, Take take) const {
        if (payloads <= readers) return receive_by<1>(payloads, rank, readers, tag, locate, take);
        receive_by<4>(payloads, rank, readers, tag, locate, take);
    }

    template <class Take>
    LLMC_DEVICE void receive(int payloads, int rank, int readers, uint32_t tag, Take take) const {
        receive(
            payloads, rank, readers, tag, [](int p) { return p; }, take);
    }

  private:
    // Polls kInFlight payloads at a time, so that their latencies overlap.
    template <int kInFlight, class Locate, class Take>
    LLMC_DEVICE void receive_by(int payloads, int rank, int readers, uint32_t tag, Locate locate, Take take) const {
        for (int base = rank; base < payloads; base += kInFlight * readers) {
            uint4 got[kInFlight] = {};  // or ptxas keeps their registers for the whole kernel
            bool missing[kInFlight];
#pragma unroll
            for (int i = 0; i < kInFlight; i++) missing[i] = base + i * readers < payloads;
            spin_until([&] {
#pragma unroll
                for (int i = 0; i < kInFlight; i++) {
                    if (missing[i]) got[i] = load128_relaxed(words + locate(base + i * readers) * Payload<T>::size);
                }
                bool any_missing = false;
#pragma unroll
                for (int i = 0; i < kInFlight; i++) any_missing |= missing[i] = missing[i] && !has_tag(got[i], tag);
                return !any_missing;
            });
#pragma unroll
            for (int i = 0; i < kInFlight; i++) {
                if (base + i * readers < payloads) take(base + i * readers, values_of(got[i]));
            }
        }
    }

    // Whether every word of a read has arrived. They have different writers, so each is checked.
    static LLMC_DEVICE bool has_tag(uint4 got, uint32_t tag) {
        if (!kNarrow) return got.y == tag && got.w == tag;
        const uint32_t high = tag << 16;
        return ((got.x ^ high) | (got.y ^ high) | (got.z ^ high) | (got.w ^ high)) >> 16 == 0;
    }
    static LLMC_DEVICE Payload<T> values_of(uint4 got) {
        if (!kNarrow) return {got.x, got.z};
        return {(got.x & 0xffffu) | got.y << 16, (got.z & 0xffffu) | got.w << 16};
    }
};

// A count in global memory that only grows, with release and acquire ordering: whoever has waited for an arrival sees
// all that the arriving thread group wrote before it. An arrival from every block, and a wait for all, is a grid
// barrier.
template <class Threads>
struct ArrivalCounter {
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
