// The microkernel under every GEMM and attention: a tile of the result that is summed in registers. Also the copies
// that pack its operands.
#pragma once

#include "llmc/cpu/gemm.h"
#include "llmc/cpu/simd/vec.h"

namespace llmc::cpu::LLMC_ISA {

// kTileRows x kTileVecs accumulators and a row of b fill the registers: 32 on AVX-512 and Arm, otherwise 16.
#if LLMC_LANES == 16 || defined(__aarch64__)
inline constexpr int kTileVecs = 4;
#else
inline constexpr int kTileVecs = 2;
#endif
inline constexpr int kTileCols = kTileVecs * kLanes;

// Rows that are `stride` elements apart.
template <class T>
struct Rows {
    T* data;
    int64_t stride;

    LLMC_INLINE T* operator[](int64_t row) const { return data + row * stride; }
    LLMC_INLINE Rows from(int64_t row, int64_t col) const { return {data ? (*this)[row] + col : nullptr, stride}; }
    LLMC_INLINE operator Rows<const T>() const { return {data, stride}; }
};

// Runs of kPanel floats that will be needed soon. A tile prefetches one every kPrefetchSpacing terms. All at once, they
// would fill the processor's queue of cache misses and stall it.
struct Prefetches {
    const float* const* next = nullptr;
    const float* const* end = nullptr;
};
inline constexpr int kPrefetchSpacing = 8;

// c (M,N) = addend + a (M,K) * b (K,N).
template <class Weight>
struct MicroGemm {
    Rows<float> c;
    Rows<const float> addend;  // may be c, one row with a stride of 0, or null
    Rows<const float> a;
    int64_t a_step;        // between a row's elements
    Rows<const Weight> b;  // readable to the end of its last vector
    int M, N, K;
    const float* scales = nullptr;  // multiplies the columns of a * b; readable to the end of the panel
};

// A rectangle of a matrix, as it is stored.
struct Piece {
    Rows<const float> from{};
    int rows = 0, cols = 0;
};

void multiply(const MicroGemm<float>& p);
// The same for one panel of b, while prefetching each tile of c and two pieces that will be needed next.
void multiply_and_prefetch(const MicroGemm<float>& p, const Piece& first, const Piece& second = {});

// These pad each row of `to` with zeros to a whole vector. `rows` and `cols` are those of `from`.
void copy_rows(Rows<float> to, Rows<const float> from, int rows, int cols);
void transpose(Rows<float> to, Rows<const float> from, int rows, int cols);

// ---- Vector v of a row of b

LLMC_INLINE Vec load_weights(const float* row, int v) { return load(row + v * kLanes); }

// Two vectors share one of 32-bit words, the first in the low halves, so that each widens in one instruction.
LLMC_INLINE Vec load_weights(const bf16* row, int v) {
    BitsVec words;
    memcpy(&words, row + (v & ~1) * kLanes, sizeof words);
    return Vec(v % 2 == 0 ? words << 16 : words & 0xffff0000u);
}

// Four vectors share one of words, the first in the low bytes. A weight is its byte shifted to the top, with the bytes
// below it left in as a fraction: packing allows for them, which saves masking them off.
LLMC_INLINE Vec load_weights(const int8_t* row, int v) {
    BitsVec words;
    memcpy(&words, row + (v & ~3) * kLanes, sizeof words);
    return to_float(IntVec(words << (24 - v % 4 * 8)));
}

// ---- The tile

#define LLMC_UNROLL _Pragma("GCC unroll 16")

inline constexpr int kCacheLine = 64, kLineFloats = kCacheLine / sizeof(float);
inline constexpr int kStreamAhead = 6144;  // bytes; 4 to 8 KB read fastest on Zen 5

// Stores a tile that the edge of c cuts. `sums` holds `rows` rows of `width`.
void store_cut_tile(Rows<float> c, Rows<const float> addend, const float* sums, int rows, int width, int cols);

template <int TileRows, int Vecs, class Weight>
LLMC_INLINE void store_tile(const MicroGemm<Weight>& p, int row, int col, Vec (&sums)[TileRows][Vecs]) {
    const Rows<float> c = p.c.from(row, col);
    const Rows<const float> addend = p.addend.from(row, col);
    if (p.scales) {
        LLMC_UNROLL for (int v = 0; v < Vecs; v++) {
            const Vec scale = load(p.scales + col + v * kLanes);
            LLMC_UNROLL for (int r = 0; r < TileRows; r++) sums[r][v] *= scale;
        }
    }
    if (p.N - col < Vecs * kLanes) {
        float spilled[TileRows * Vecs * kLanes];
        LLMC_UNROLL for (int r = 0; r < TileRows; r++) {
            LLMC_UNROLL for (int v = 0; v < Vecs; v++) store(spilled + (r * Vecs + v) * kLanes, sums[r][v]);
        }
        return store_cut_tile(c, addend, spilled, TileRows, Vecs * kLanes, p.N - col);
    }
    if (addend.data) {
        LLMC_UNROLL for (int r = 0; r < TileRows; r++) {
            LLMC_UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] += load(addend[r] + v * kLanes);
        }
    }
    LLMC_UNROLL for (int r = 0; r < TileRows; r++) {
        LLMC_UNROLL for (int v = 0; v < Vecs; v++) store(c[r] + v * kLanes, sums[r][v]);
    }
}

// TileRows x Vecs vectors of c from (row, col). A Streamed b is a whole panel on its way from memory.
template <int TileRows, int Vecs, bool Streamed, class Weight>
__attribute__((noinline)) void multiply_tile(const MicroGemm<Weight>& p, int row, int col, Prefetches prefetches = {}) {
    Vec sums[TileRows][Vecs];
    LLMC_UNROLL for (int r = 0; r < TileRows; r++) { LLMC_UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = Vec{}; }
    const float* a = p.a[row];
    const Weight* b = p.b.data + col;
    const int64_t a_stride = p.a.stride, a_step = p.a_step, b_stride = Streamed ? kPanel : p.b.stride;
    const auto add_term = [&]() __attribute__((always_inline)) {
        if constexpr (Streamed) {
            LLMC_UNROLL for (size_t byte = 0; byte < Vecs * kLanes * sizeof(Weight); byte += kCacheLine) {
                __builtin_prefetch(b + (kStreamAhead + byte) / sizeof(Weight));
            }
        }
        // The shorter side is the one that is held in registers.
        if constexpr (TileRows < Vecs) {
            LLMC_UNROLL for (int v = 0; v < Vecs; v++) {
                const Vec weights = load_weights(b, v);
                LLMC_UNROLL for (int r = 0; r < TileRows; r++) sums[r][v] =
                    fma(splat(a[r * a_stride]), weights, sums[r][v]);
            }
        } else {
            LLMC_UNROLL for (int r = 0; r < TileRows; r++) {
                const Vec x = splat(a[r * a_stride]);
                LLMC_UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = fma(x, load_weights(b, v), sums[r][v]);
            }
        }
        a += a_step;
        b += b_stride;
    };
    int left = p.K;
    if constexpr (!Streamed && TileRows == kTileRows && Vecs == kTileVecs) {
        for (; prefetches.next < prefetches.end && left >= kPrefetchSpacing;
             prefetches.next++, left -= kPrefetchSpacing) {
            LLMC_UNROLL for (int i = 0; i < kPanel; i += kLineFloats) __builtin_prefetch(*prefetches.next + i, 0, 2);
            _Pragma("GCC unroll 2") for (int k = 0; k < kPrefetchSpacing; k++) add_term();
        }
    }
    _Pragma("GCC unroll 2") for (; left > 0; left--) add_term();
    store_tile(p, row, col, sums);
}

}  // namespace llmc::cpu::LLMC_ISA
