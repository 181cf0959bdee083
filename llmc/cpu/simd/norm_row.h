// The two passes along a row that the norm kernels are made of: summing it, and writing it.
#pragma once

#include "llmc/cpu/norm_kernels.h"
#include "llmc/cpu/simd/vec.h"

namespace llmc::cpu::LLMC_ISA {

// Two running sums, of floats or of vectors.
template <class Value>
struct Pair {
    Value first, second;
};

LLMC_INLINE Pair<Vec> operator+(const Pair<Vec>& a, const Pair<Vec>& b) {
    return {a.first + b.first, a.second + b.second};
}

inline constexpr int64_t kStep = 4 * kLanes;

// Calls add(sums, i, n) for each vector of a row of C, where n is kLanes in all calls but the last, and `add` is
// adder_at(the start of i's step). Four independent accumulators hide an addition's latency. They are emptied after
// each span, so that wide rows lose no accuracy.
template <class AdderAt>
__attribute__((flatten)) LLMC_INLINE Pair<float> sum_steps(int64_t C, AdderAt adder_at) {
    constexpr int64_t kSpan = 64 * kStep;
    Pair<Vec> total{};
    int64_t i = 0;
    while (i + kStep <= C) {
        Pair<Vec> a{}, b{}, c{}, d{};
        for (const int64_t last = min(i + kSpan, C) - kStep; i <= last; i += kStep) {
            const auto add = adder_at(i);
            add(a, i, kLanes);
            add(b, i + kLanes, kLanes);
            add(c, i + 2 * kLanes, kLanes);
            add(d, i + 3 * kLanes, kLanes);
        }
        total = total + ((a + b) + (c + d));
    }
    if (i < C) {
        const auto add = adder_at(i);
#pragma GCC unroll 1
        for (; i < C; i += kLanes) add(total, i, static_cast<int>(min<int64_t>(C - i, kLanes)));
    }
    return {sum(total.first), sum(total.second)};
}

template <class Add>
LLMC_INLINE Pair<float> sum_row(int64_t C, Add add) {
    return sum_steps(C, [&](int64_t) { return add; });
}

#if defined(LLMC_VEC_AVX512) || defined(LLMC_VEC_AVX2)
inline constexpr bool kCanStream = true;

LLMC_INLINE void stream_bits(void* to, __m128i bits) { _mm_stream_si128(static_cast<__m128i*>(to), bits); }
LLMC_INLINE void stream_bits(void* to, __m256i bits) { _mm256_stream_si256(static_cast<__m256i*>(to), bits); }
#ifdef LLMC_VEC_AVX512
LLMC_INLINE void stream_bits(void* to, __m512i bits) { _mm512_stream_si512(static_cast<__m512i*>(to), bits); }
#endif

// `to` is aligned to what is stored.
template <class T>
LLMC_INLINE void stream(T* to, Vec x) {
    using Whole = long long __attribute__((vector_size(sizeof(Vec))));
    using Half = long long __attribute__((vector_size(sizeof(HalfVec))));
    if constexpr (sizeof(T) == sizeof(float)) {
        stream_bits(to, Whole(x));
    } else {
        T narrowed[kLanes];
        store(narrowed, x);
        Half bits;
        memcpy(&bits, narrowed, sizeof bits);
        stream_bits(to, bits);
    }
}

// Non-temporal stores are weakly ordered, so a fence must follow them before another thread reads the result.
LLMC_INLINE void finish(Stores stores) {
    if (stores == Stores::Streamed) _mm_sfence();
}
#else
inline constexpr bool kCanStream = false;

template <class T>
LLMC_INLINE void stream(T* to, Vec x) {
    store(to, x);
}
LLMC_INLINE void finish(Stores) {}
#endif

// Stores value(i, n) along a row of C. Only whole cache lines are streamed.
template <class T, class Value>
__attribute__((flatten)) LLMC_INLINE void write_row(T* out, int64_t C, Stores stores, Value value) {
    constexpr int64_t kLine = 64 / sizeof(T);
    const auto to_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) / sizeof(T) % kLine);
    int64_t i = 0, end = kCanStream && stores == Stores::Streamed ? min(to_line, C) : C;
    for (;; end = C) {  // the part before the streamed lines, then the part after them
        for (; i + kLanes <= end; i += kLanes) store(out + i, value(i, kLanes));
        if (i < end) store(out + i, value(i, static_cast<int>(end - i)), static_cast<int>(end - i));
        if (end == C) return;
        const int64_t lines_end = C - (C - end) % kLine;
        for (i = end; i < lines_end; i += kLanes) stream(out + i, value(i, kLanes));
    }
}

LLMC_INLINE void prefetch_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

inline constexpr int64_t kAheadBytes = 6144;  // covers memory's latency on Zen 4 and Zen 5

template <class T>
LLMC_INLINE int64_t rows_to_prefetch(int64_t C) {
    return ceil_div(kAheadBytes / sizeof(T), C);
}

// Prefetches the input that lies kAheadBytes on from each step of sum_steps: in a later row if rows are short, and
// further along the same row if they are long.
template <class T>
class Prefetcher {
  public:
    LLMC_INLINE Prefetcher(int64_t C, Stores stores)
        : rows(C * sizeof(T) <= kAheadBytes ? rows_to_prefetch<T>(C) : 0),
          bytes_(rows == 0 ? kAheadBytes : 0),
          into_l1_(stores == Stores::Streamed && fetches_into_first_cache()) {}

    const int64_t rows;

    // `row` comes `rows` after the one that is summed.
    LLMC_INLINE void prefetch_step(const T* row, int64_t step) const {
        const char* first = reinterpret_cast<const char*>(row + step) + bytes_;
        if (into_l1_) {
            for (size_t at = 0; at < kStep * sizeof(T); at += 64) __builtin_prefetch(first + at, 0, 3);
        } else {
            for (size_t at = 0; at < kStep * sizeof(T); at += 64) prefetch_l2(first + at);
        }
    }

  private:
    const int64_t bytes_;
    const bool into_l1_;
};

// Calls body with values of the element type and of the parameters' type, which is the same or float.
template <class Body>
LLMC_INLINE void with_types(DType dtype, DType param_dtype, Body body) {
    if (dtype == DType::FP32) return body(float{}, float{});
    if (dtype == DType::BF16) return param_dtype == dtype ? body(bf16{}, bf16{}) : body(bf16{}, float{});
    return param_dtype == dtype ? body(fp16{}, fp16{}) : body(fp16{}, float{});
}

}  // namespace llmc::cpu::LLMC_ISA
