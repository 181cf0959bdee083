// Matrices of 4-bit weights, as Panels lays them out: quantising their groups, and multiplying by them.
#include "llmc/cpu/simd/int4.h"

#include "llmc/cpu/threads.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

constexpr int kWordWeights = 8, kWordScales = kInt4Run / kGroup;
static_assert(kGroup % kWordWeights == 0 && kWordScales == 4 && kDepth % kInt4Run == 0);

// Field `index` of each of a vector of words, as a signed number.
template <int Bits>
LLMC_INLINE Vec load_field(const uint32_t* words, int index) {
    BitsVec bits;
    memcpy(&bits, words, sizeof bits);
    return to_float(IntVec(bits << (32 - Bits - Bits * index)) >> (32 - Bits));
}

// The field must be zero so far.
template <int Bits>
LLMC_INLINE void store_field(uint32_t* words, int index, Vec whole) {
    BitsVec bits;
    memcpy(&bits, words, sizeof bits);
    bits |= (BitsVec(__builtin_convertvector(whole, IntVec)) & ((1u << Bits) - 1)) << Bits * index;
    memcpy(words, &bits, sizeof bits);
}

// ---- Quantising. Each lane of a vector is a column, with a scale of its own.

LLMC_INLINE Vec reciprocal_or_zero(Vec x) { return abs(x) > 1e-30f ? 1.0f / x : Vec{}; }

// Adding 1.5 * 2^23 rounds to an integer.
LLMC_INLINE Vec nearest(Vec x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
LLMC_INLINE Vec nearest_level(Vec x) { return nearest(min(splat(7), max(splat(-8), x))); }

// The plain choice puts the weight of the largest magnitude at -8. Trying others around it, and fitting each scale to
// its levels by least squares, finds a grid that lies closer to the rest of the group. The list is not tuned.
Vec best_scale(Rows<const float> group, int depth) {
    Vec peak{}, scale{}, most_explained{};
    for (int k = 0; k < depth; k++) peak = abs(load(group[k])) > abs(peak) ? load(group[k]) : peak;
    for (const float level : {-9.0f, -8.7f, -8.4f, -8.1f, -7.8f, -7.5f, -7.2f, -6.9f, 6.6f, 6.9f, 7.2f, 7.5f}) {
        const Vec factor = level * reciprocal_or_zero(peak);
        Vec products{}, squares{};
        for (int k = 0; k < depth; k++) {
            const Vec weight = load(group[k]), q = nearest_level(weight * factor);
            products = fma(q, weight, products);
            squares = fma(q, q, squares);
        }
        // The squared error is the weights' sum of squares, less this.
        const Vec fitted = products * reciprocal_or_zero(squares), explained = fitted * products;
        scale = explained > most_explained ? fitted : scale;
        most_explained = max(explained, most_explained);
    }
    return scale;
}

// ---- Multiplying

// A value times its group's scale is exact, so a weight has the same bits whether it is streamed or widened first.
LLMC_INLINE Vec group_scale(Rows<const uint32_t> group_scales, int k, int col) {
    return load_field<8>(group_scales[k / kInt4Run] + col, k / kGroup % kWordScales);
}

// Four vectors give enough independent sums to hide their latency, and this many rows of them fit in the registers.
constexpr int kVecs = 4, kStreamRows = kTileVecs;
// With more rows than this, widening a piece of the panel once beats widening it in every tile. It is not tuned.
constexpr int kMaxStreamedRows = 2 * kStreamRows;

template <int TileRows>
__attribute__((noinline)) void stream_tile(const MicroGemm<uint32_t>& p, Rows<const uint32_t> scales, int row,
                                           int col) {
    if constexpr (TileRows > 1) {
        if (p.M - row < TileRows) return stream_tile<TileRows - 1>(p, scales, row, col);
    }
    Vec sums[TileRows][kVecs] = {}, scale[kVecs] = {};
    for (int k = 0; k < p.K; k += kWordWeights) {
        const uint32_t* words = p.b[k / kWordWeights] + col;
        LLMC_UNROLL for (int i = 0; i < kVecs * kLanes; i += kLineFloats) {
            __builtin_prefetch(words + kStreamAhead / sizeof(uint32_t) + i);
        }
        if (k % kGroup == 0) {
            LLMC_UNROLL for (int v = 0; v < kVecs; v++) scale[v] = group_scale(scales, k, col + v * kLanes);
        }
        const auto add_term = [&](int index) __attribute__((always_inline)) {
            LLMC_UNROLL for (int v = 0; v < kVecs; v++) {
                const Vec weights = load_field<4>(words + v * kLanes, index) * scale[v];
                LLMC_UNROLL for (int r = 0; r < TileRows; r++) {
                    sums[r][v] = fma(splat(p.a[row + r][k + index]), weights, sums[r][v]);
                }
            }
        };
        if (k + kWordWeights <= p.K) {
            LLMC_UNROLL for (int index = 0; index < kWordWeights; index++) add_term(index);
        } else {
            _Pragma("GCC unroll 1") for (int index = 0; k + index < p.K; index++) add_term(index);
        }
    }
    store_tile(p, row, col, sums);
}

Rows<const float> widened(Rows<const uint32_t> words, Rows<const uint32_t> scales, int depth) {
    const Rows<float> wide{static_cast<float*>(thread_scratch(kDepth * kPanel * sizeof(float))), kPanel};
    for (int k = 0; k < depth; k += kWordWeights) {
        for (int col = 0; col < kPanel; col += kLanes) {
            const Vec scale = group_scale(scales, k, col);
            LLMC_UNROLL for (int index = 0; index < kWordWeights; index++) {
                store(wide[k + index] + col, load_field<4>(words[k / kWordWeights] + col, index) * scale);
            }
        }
    }
    return wide;
}

}  // namespace

Int4Piece int4_piece(const Panels& panels, int64_t panel, int64_t k, int64_t K) {
    const int64_t run = panel * ceil_div(K, kInt4Run) + k / kInt4Run;
    return {{static_cast<uint32_t*>(panels.values) + run * (kInt4Run / kWordWeights) * kPanel, kPanel},
            {panels.group_scales + run * kPanel, kPanel}};
}

void pack_int4(const Int4Piece& to, float* scales, Rows<const float> from, int depth) {
    for (int col = 0; col < kPanel; col += kLanes) {
        Vec wanted[kDepth / kGroup], peak{};
        for (int first = 0; first < depth; first += kGroup) {
            wanted[first / kGroup] = best_scale(from.from(first, col), min(kGroup, depth - first));
            peak = max(abs(wanted[first / kGroup]), peak);
        }
        const Vec unit = peak / 127.0f;
        store(scales + col, unit);
        for (int first = 0; first < depth; first += kGroup) {
            const Vec units = nearest(wanted[first / kGroup] * reciprocal_or_zero(unit));
            store_field<8>(to.group_scales[first / kInt4Run] + col, first / kGroup % kWordScales, units);
            const Vec factor = reciprocal_or_zero(units * unit);
            for (int k = first; k < min(first + kGroup, depth); k++) {
                const Vec level = nearest_level(load(from[k] + col) * factor);
                store_field<4>(to.words[k / kWordWeights] + col, k % kWordWeights, level);
            }
        }
    }
}

Rows<const float> widen_int4(const Int4Piece& piece, int depth) {
    return widened(piece.words, piece.group_scales, depth);
}

void multiply_int4(const MicroGemm<uint32_t>& p, Rows<const uint32_t> group_scales) {
    if (p.M <= kMaxStreamedRows) {
        for (int row = 0; row < p.M; row += kStreamRows) {
            for (int col = 0; col < p.N; col += kVecs * kLanes) stream_tile<kStreamRows>(p, group_scales, row, col);
        }
        return;
    }
    const int word_rows = p.K / kWordWeights;
    const Piece next{{reinterpret_cast<const float*>(p.b[word_rows]), kPanel}, word_rows, kPanel};
    multiply_and_prefetch({p.c, p.addend, p.a, p.a_step, widened(p.b, group_scales, p.K), p.M, p.N, p.K, p.scales},
                          next);
}

}  // namespace llmc::cpu::LLMC_ISA
