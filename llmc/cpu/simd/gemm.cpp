// Matrix products in fp32, whose factors are copied piece by piece into the layout that the tile reads.
#include <utility>

#include "llmc/cpu/simd/subnormals.h"
#include "llmc/cpu/simd/tile.h"
#include "llmc/cpu/threads.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

template <int Vecs>
void multiply_strip(const Product<float>& p, int col) {
    if constexpr (Vecs > 1) {
        if (p.N - col <= (Vecs - 1) * kLanes) return multiply_strip<Vecs - 1>(p, col);
    }
    int row = 0;
    for (; row + kTileRows <= p.M; row += kTileRows) multiply_tile<kTileRows, Vecs, false>(p, row, col);
    const int left = p.M - row;
    if (left >= 4) multiply_tile<4, Vecs, false>(p, row, col);
    if (left == 2 || left == 3) multiply_tile<2, Vecs, false>(p, row, col);
    if (left % 2 == 1) multiply_tile<1, Vecs, false>(p, p.M - 1, col);
}

// Transposes a square in registers: swaps its off-diagonal quarters, then theirs, down to single lanes.
template <int Size, int... Lane>
LLMC_INLINE void swap_quarters(Vec (&square)[kLanes], std::integer_sequence<int, Lane...> lanes) {
    LLMC_UNROLL for (int i = 0; i < kLanes; i++) {
        if ((i & Size) != 0) continue;
        const Vec upper = square[i], lower = square[i + Size];
        square[i] = __builtin_shufflevector(upper, lower, ((Lane & Size) ? kLanes + Lane - Size : Lane)...);
        square[i + Size] = __builtin_shufflevector(upper, lower, ((Lane & Size) ? kLanes + Lane : Lane + Size)...);
    }
    if constexpr (Size > 1) swap_quarters<Size / 2>(square, lanes);
}

LLMC_INLINE void transpose_square(Rows<float> to, Rows<const float> from) {
    Vec square[kLanes];
    LLMC_UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(from[i]);
    swap_quarters<kLanes / 2>(square, std::make_integer_sequence<int, kLanes>{});
    LLMC_UNROLL for (int i = 0; i < kLanes; i++) store(to[i], square[i]);
}

void transpose_cut_square(Rows<float> to, Rows<const float> from, int rows, int cols) {
    float padded[kLanes * kLanes] = {};
    const Rows<float> square{padded, kLanes};
    copy_rows(square, from, rows, cols);
    transpose_square(square, square);
    copy_rows(to, square, cols, kLanes);
}

// Copies rows x cols from (row, col) of a factor of that height and width.
void copy_piece(Rows<float> to, const Factor& factor, int64_t height, int64_t width, int64_t row, int64_t col, int rows,
                int cols) {
    if (factor.transposed) return transpose(to, {factor.data + col * height + row, height}, cols, rows);
    copy_rows(to, {factor.data + row * width + col, width}, rows, cols);
}

}  // namespace

void store_cut_tile(Rows<float> c, Rows<const float> addend, const float* scales, const float* sums, int rows,
                    int width, int cols) {
    for (int r = 0; r < rows; r++) {
        for_each_vector(cols, [&](int64_t i, int n) {
            Vec total = load(sums + r * width + i);
            if (scales) total *= load(scales + i, n);
            if (addend.data) total += load(addend[r] + i, n);
            store(c[r] + i, total, n);
        });
    }
}

void multiply(const Product<float>& product) {
    for (int col = 0; col < product.N; col += kTileCols) multiply_strip<kTileVecs>(product, col);
}

void copy_rows(Rows<float> to, Rows<const float> from, int rows, int cols) {
    for (int r = 0; r < rows; r++) {
        for_each_vector(cols, [&](int64_t i, int n) { store(to[r] + i, load(from[r] + i, n)); });
    }
}

void transpose(Rows<float> to, Rows<const float> from, int rows, int cols) {
    for (int r = 0; r < rows; r += kLanes) {
        for (int c = 0; c < cols; c += kLanes) {
            if (r + kLanes <= rows && c + kLanes <= cols) {
                transpose_square({to[c] + r, to.stride}, {from[r] + c, from.stride});
            } else {
                transpose_cut_square(to.from(c, r), from.from(r, c), min(kLanes, rows - r), min(kLanes, cols - c));
            }
        }
    }
}

void gemm_block(const Gemm& gemm, const Block& block) {
    constexpr int kPaddedDepth = kDepth + 16;  // keeps a tile's rows in different cache sets
    const FlushSubnormals flush;
    auto* scratch = static_cast<float*>(thread_scratch((kDepth * kPanel + block.rows * kPaddedDepth) * sizeof(float)));
    const Rows<float> b{scratch, kPanel}, a{b[kDepth], kPaddedDepth}, c{gemm.c + block.row * gemm.N, gemm.N};
    const Rows<const float> first_addend = gemm.accumulate ? c : Rows<const float>{gemm.bias, 0};
    const int64_t end = block.col + block.cols;
    for (int64_t k = 0; k < gemm.K; k += kDepth) {
        const int depth = static_cast<int>(min<int64_t>(kDepth, gemm.K - k));
        const Rows<const float> addend = k == 0 ? first_addend : c;
        copy_piece(a, gemm.a, gemm.M, gemm.K, block.row, k, block.rows, depth);
        for (int64_t col = block.col; col < end; col += kPanel) {
            const int cols = static_cast<int>(min<int64_t>(kPanel, end - col));
            copy_piece(b, gemm.b, gemm.K, gemm.N, k, col, depth, cols);
            multiply({c.from(0, col), addend.from(0, col), a, 1, b, block.rows, cols, depth});
        }
    }
}

double run_multiply_adds() {
    constexpr int kChains = 12, kRounds = 20000;
    volatile float unknown = 0.5f;
    const Vec half = splat(unknown);
    Vec chains[kChains], total{};
    LLMC_UNROLL for (int i = 0; i < kChains; i++) chains[i] = splat(unknown);
    for (int round = 0; round < kRounds; round++) {
        LLMC_UNROLL for (int i = 0; i < kChains; i++) chains[i] = fma(chains[i], half, half);
    }
    LLMC_UNROLL for (int i = 0; i < kChains; i++) total += chains[i];
    unknown = sum(total);
    return 2.0 * kLanes * kChains * kRounds;
}

}  // namespace llmc::cpu::LLMC_ISA
