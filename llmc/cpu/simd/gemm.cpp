// GEMMs in fp32, blocked for the caches. The right operand is packed piece by piece into the panels that the
// microkernel of tile.h reads, and the next piece is prefetched while this one is multiplied.
#include <utility>

#include "llmc/cpu/simd/subnormals.h"
#include "llmc/cpu/simd/tile.h"
#include "llmc/cpu/threads.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

// The rows [row, end) of one tile's width.
template <int Vecs>
void multiply_tiles(const MicroGemm<float>& p, int row, int end, int col, Prefetches prefetches = {}) {
    if constexpr (Vecs > 1) {
        if (p.N - col <= (Vecs - 1) * kLanes) return multiply_tiles<Vecs - 1>(p, row, end, col);
    }
    for (; row + kTileRows <= end; row += kTileRows) multiply_tile<kTileRows, Vecs, false>(p, row, col, prefetches);
    const int left = end - row;
    if (left >= 4) multiply_tile<4, Vecs, false>(p, row, col);
    if (left == 2 || left == 3) multiply_tile<2, Vecs, false>(p, row, col);
    if (left % 2 == 1) multiply_tile<1, Vecs, false>(p, end - 1, col);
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

// Deals a piece out in equal shares, as runs of kPanel floats.
class RunDealer {
  public:
    RunDealer(const Piece& piece, int shares)
        : piece_(piece), share_((piece.rows * static_cast<int>(ceil_div(piece.cols, kPanel)) + shares - 1) / shares) {}

    LLMC_INLINE const float** deal(const float** to, const float** end) {
        for (int i = 0; i < share_ && row_ < piece_.rows && to < end; i++) {
            *to++ = piece_.from[row_] + col_;
            col_ += kPanel;
            if (col_ >= piece_.cols) col_ = 0, row_++;
        }
        return to;
    }

  private:
    const Piece piece_;
    const int share_;
    int row_ = 0, col_ = 0;
};

// rows x cols from (row, col) of an operand of that height and width.
Piece piece_of(const Operand& operand, int64_t height, int64_t width, int64_t row, int64_t col, int rows, int cols) {
    if (operand.transposed) return {{operand.data + col * height + row, height}, cols, rows};
    return {{operand.data + row * width + col, width}, rows, cols};
}

}  // namespace

void store_cut_tile(Rows<float> c, Rows<const float> addend, const float* sums, int rows, int width, int cols) {
    for (int r = 0; r < rows; r++) {
        for_each_vector(cols, [&](int64_t i, int n) {
            Vec total = load(sums + r * width + i);
            if (addend.data) total += load(addend[r] + i, n);
            store(c[r] + i, total, n);
        });
    }
}

void multiply(const MicroGemm<float>& p) {
    for (int col = 0; col < p.N; col += kTileCols) multiply_tiles<kTileVecs>(p, 0, p.M, col);
}

void multiply_and_prefetch(const MicroGemm<float>& p, const Piece& first, const Piece& second) {
    constexpr int kAcross = kPanel / kTileCols, kRunsPerTile = kDepth / kPrefetchSpacing;
    const int shares = max(1, p.M / kTileRows);
    RunDealer first_runs(first, shares), second_runs(second, shares);
    for (int row = 0; row < p.M; row += kTileRows) {
        const int end = min(row + kTileRows, p.M);
        const float *runs[kAcross * kRunsPerTile], **last = runs, **const limit = runs + kAcross * kRunsPerTile;
        for (int r = row; r < end; r++) *last++ = p.c[r];
        last = second_runs.deal(first_runs.deal(last, limit), limit);
        const float** next = runs;
        for (int col = 0; col < p.N; col += kTileCols, next += kRunsPerTile) {
            multiply_tiles<kTileVecs>(p, row, end, col, {next, last});
        }
    }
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
    const FlushSubnormals flush;
    // a is read where it lies, unless its rows are whole pages apart and so compete for the same cache sets.
    const bool copy_a = (gemm.a.transposed ? gemm.M : gemm.K) % 1024 == 0;
    const int64_t side = round_up(max(block.rows, kDepth), 2 * kLineFloats) + kLineFloats, end = block.col + block.cols;
    auto* scratch = static_cast<float*>(thread_scratch((kDepth * kPanel + side * side) * sizeof(float)));
    const Rows<float> panel{scratch, kPanel}, a_copy{panel[kDepth], side}, c{gemm.c + block.row * gemm.N, gemm.N};
    const auto depth_at = [&](int64_t k) { return static_cast<int>(min<int64_t>(kDepth, gemm.K - k)); };
    const auto cols_at = [&](int64_t col) { return static_cast<int>(min<int64_t>(kPanel, end - col)); };
    const auto a_at = [&](int64_t k) {
        return k < gemm.K ? piece_of(gemm.a, gemm.M, gemm.K, block.row, k, block.rows, depth_at(k)) : Piece{};
    };
    const auto b_at = [&](int64_t k, int64_t col) {
        return k < gemm.K ? piece_of(gemm.b, gemm.K, gemm.N, k, col, depth_at(k), cols_at(col)) : Piece{};
    };
    for (int64_t k = 0; k < gemm.K; k += kDepth) {
        const Rows<const float> addend = k > 0 || gemm.accumulate ? c : Rows<const float>{gemm.bias, 0};
        const Piece a = a_at(k);
        if (copy_a) copy_rows(a_copy, a.from, a.rows, a.cols);
        const Rows<const float> stored = copy_a ? a_copy : a.from;
        const Rows<const float> a_rows{stored.data, gemm.a.transposed ? 1 : stored.stride};
        const int64_t a_step = gemm.a.transposed ? stored.stride : 1;
        for (int64_t col = block.col; col < end; col += kPanel) {
            const Piece b = b_at(k, col);
            (gemm.b.transposed ? transpose : copy_rows)(panel, b.from, b.rows, b.cols);
            const bool last = col + kPanel >= end;
            multiply_and_prefetch(
                {c.from(0, col), addend.from(0, col), a_rows, a_step, panel, block.rows, cols_at(col), depth_at(k)},
                last ? b_at(k + kDepth, block.col) : b_at(k, col + kPanel), last ? a_at(k + kDepth) : Piece{});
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
