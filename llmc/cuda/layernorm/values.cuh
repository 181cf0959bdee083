// How the norm kernels move a row between memory and floats in registers. A pack is a Packed128, which is x128 for
// floatX: the 16 bytes that one vectorised load or store moves, so 8 elements of bf16 or fp16, or 4 of fp32.
#pragma once

#include "llmc/cuda/common/row_ptx.cuh"
#include "llmc/cuda/layernorm/row_group.cuh"
#include "llmc/cuda_utils.cuh"

namespace llmc::cuda::norm {

// Index it only with constants, as in an unrolled loop, or it moves from registers to local memory.
template <int N>
struct Floats {
    static constexpr int size = N;
    float values[N];

    LLMC_DEVICE float& operator[](int i) { return values[i]; }
    LLMC_DEVICE float operator[](int i) const { return values[i]; }
};

template <int N, class Value>
LLMC_DEVICE Floats<N> floats_from(Value value) {
    Floats<N> floats;
#pragma unroll
    for (int i = 0; i < N; i++) floats[i] = value(i);
    return floats;
}

template <int N>
LLMC_DEVICE Floats<N> filled(float value) {
    return floats_from<N>([=](int) { return value; });
}

template <class T>
LLMC_DEVICE Floats<Packed128<T>::size> floats_of(const Packed128<T>& packed) {
    return floats_from<Packed128<T>::size>([&](int i) { return packed[i]; });
}

template <class T, int N>
LLMC_DEVICE Packed128<T> pack_of(const Floats<N>& floats, int first = 0) {
    return Packed128<T>::from([&](int i) { return floats[first + i]; });
}

// For data that is read once. It bypasses L1, and so leaves that to the weights, which every row reads.
template <class T>
LLMC_DEVICE Packed128<T> load_once(const T* global) {
    return as_packed<T>(load16_once(global));
}

// Rounded to T, two elements at a time where the GPU can.
template <class T>
LLMC_DEVICE Packed128<T> add(const Packed128<T>& a, const Packed128<T>& b) {
    const auto by_words = [&](auto add_words) {
        return Packed128<T>{{add_words(a.words[0], b.words[0]), add_words(a.words[1], b.words[1]),
                             add_words(a.words[2], b.words[2]), add_words(a.words[3], b.words[3])}};
    };
    if (dtype_of<T> == DType::FP16) return by_words([](uint32_t x, uint32_t y) { return add_fp16x2(x, y); });
#if LLMC_HAS_AMPERE
    if (dtype_of<T> == DType::BF16) return by_words([](uint32_t x, uint32_t y) { return add_bf16x2(x, y); });
#endif
    return Packed128<T>::from([&](int i) { return a[i] + b[i]; });
}

// load_floats and store_floats move N elements, which is one scalar access or a whole number of 128-bit ones.
template <int N, class T>
LLMC_DEVICE Floats<N> load_floats(const T* from) {
    if constexpr (N == 1) {
        return {{to_float(*from)}};
    } else {
        constexpr int kPack = Packed128<T>::size;
        Packed128<T> packs[N / kPack];
#pragma unroll
        for (int p = 0; p < N / kPack; p++) packs[p] = load128(from + p * kPack);
        return floats_from<N>([&](int i) { return packs[i / kPack][i % kPack]; });
    }
}

template <int N, class T>
LLMC_DEVICE void store_floats(T* to, const Floats<N>& floats) {
    if constexpr (sizeof(T) == 1) {
        static_assert(N == 8);
        store_fp8x8(Fp8Out<T>{to}, 0, floats);
    } else if constexpr (N == 1) {
        *to = from_float<T>(floats[0]);
    } else {
#pragma unroll
        for (int i = 0; i < N; i += Packed128<T>::size) store128(to + i, pack_of<T>(floats, i));
    }
}

// N columns of a weight or bias (C), whose `type` is T or FP32. If it is null, they all have the value `absent`.
template <class T, int N>
LLMC_DEVICE Floats<N> load_param(const void* param, DType type, int64_t column, float absent) {
    if (!param) return filled<N>(absent);
    if (type == DType::FP32) return load_floats<N>(static_cast<const float*>(param) + column);
    return load_floats<N>(static_cast<const T*>(param) + column);
}

// The first `count` of N elements, at any alignment. If `aligned`, count is N.
template <int N, class T>
LLMC_DEVICE Floats<N> load_some(const T* from, int count, bool aligned) {
    if (aligned) return load_floats<N>(from);
    return floats_from<N>([&](int i) { return to_float(i < count ? from[i] : T{}); });
}

// Calls body with a float or a T, as `type` says.
template <class T, class Body>
LLMC_DEVICE void with_param_type(DType type, Body body) {
    if (dtype_of<T> == DType::FP32 || type != DType::FP32) {
        body(T{});
    } else {
        body(float{});
    }
}

// The kPacks packs of a row that one thread holds in registers. Its pack k starts at column first + k * stride, so
// neighbouring threads hold neighbouring packs, and a warp's accesses coalesce.
template <class T, int kPacks>
struct Columns {
    int first, stride, width;

    LLMC_DEVICE Columns(const RowGroup& group, int64_t C)
        : first(group.thread_rank() * Packed128<T>::size),
          stride(group.size() * Packed128<T>::size),
          width(static_cast<int>(C)) {}

    LLMC_DEVICE bool holds(int k) const { return k < certain_packs(kPacks) || first + k * stride < width; }

    // Calls visit(k, offset from `first`) for each that lies within the row.
    template <class Visit>
    LLMC_DEVICE void each(Visit visit) const {
#pragma unroll
        for (int k = 0; k < kPacks; k++) {
            if (holds(k)) visit(k, k * stride);
        }
    }
};

}  // namespace llmc::cuda::norm
