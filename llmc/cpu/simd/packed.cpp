// Matrices packed for inference: laying out their panels, and multiplying by them.
#include "llmc/cpu/simd/subnormals.h"
#include "llmc/cpu/simd/tile.h"
#include "llmc/cpu/threads.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

constexpr int kPanelVecs = kPanel / kLanes;
// With more rows than this, widening a piece of the panel once beats widening it in every tile.
constexpr int kMaxStreamedRows = 2 * kTileRows;

template <class Weight>
Rows<Weight> panel_values(const Panels& panels, int64_t panel, int64_t K) {
    return {static_cast<Weight*>(panels.values) + panel * K * kPanel, kPanel};
}

Rows<float> panel_scales(const Panels& panels, int64_t panel, int64_t K) {
    return {panels.scales + panel * ceil_div(K, kInt8Group) * kPanel, kPanel};
}

// ---- Packing

void pack_bf16(Rows<bf16> to, Rows<const float> from, int depth) {
    for (int k = 0; k < depth; k++) {
        for (int col = 0; col < kPanel; col += 2 * kLanes) {
            const float* pair = from[k] + col;
            const BitsVec words =
                BitsVec(rounded<bf16>(load(pair))) >> 16 | BitsVec(rounded<bf16>(load(pair + kLanes)));
            memcpy(to[k] + col, &words, sizeof words);
        }
    }
}

void pack_int8(Rows<int8_t> to, float* scales, Rows<const float> from, int depth) {
    using ByteVec = int8_t __attribute__((vector_size(kLanes)));
    for (int col = 0; col < kPanel; col += kLanes) {
        IntVec peak{};  // compared as integers, so that a NaN wins and reaches the results
        for (int k = 0; k < depth; k++) peak = max(peak, IntVec(abs(load(from[k] + col))));
        const Vec scale = Vec(peak) / 127.0f;
        store(scales + col, scale);
        for (int k = 0; k < depth; k++) {
            const Vec steps = load(from[k] + col) / scale;
            const Vec whole = abs(steps) < 127.5f ? (steps + 0x1.8p23f) - 0x1.8p23f : Vec{};
            const ByteVec bytes = __builtin_convertvector(__builtin_convertvector(whole, IntVec), ByteVec);
            memcpy(to[k] + col, &bytes, sizeof bytes);
        }
    }
}

// ---- Multiplying

// Fewer rows leave registers for more columns, which gives enough independent sums to hide their latency.
template <int TileRows, class Weight>
void stream_rows(const Product<Weight>& p, int row) {
    if constexpr (TileRows > 1) {
        if (p.M - row < TileRows) return stream_rows<TileRows - 1>(p, row);
    }
    constexpr int kVecs = min(kPanelVecs, max(kTileVecs, TileRows == 1 ? 8 : TileRows == 2 ? 4 : 0));
    for (int col = 0; col < p.N; col += kVecs * kLanes) multiply_tile<TileRows, kVecs, true>(p, row, col);
}

template <class Weight>
void multiply_piece(const Product<Weight>& p) {
    if (p.M <= kMaxStreamedRows) {
        for (int row = 0; row < p.M; row += kTileRows) stream_rows<kTileRows>(p, row);
        return;
    }
    const Rows<float> wide{static_cast<float*>(thread_scratch(kDepth * kPanel * sizeof(float))), kPanel};
    for (int k = 0; k < p.K; k++) {
        LLMC_UNROLL for (int v = 0; v < kPanelVecs; v++) store(wide[k] + v * kLanes, load_weights(p.b[k], v));
    }
    multiply({p.c, p.addend, p.a, p.a_step, wide, p.M, p.N, p.K, p.scales});
}

template <class Weight>
void multiply_panels(const Gemm& gemm, const Block& block) {
    constexpr bool kScaled = sizeof(Weight) == 1;
    constexpr int kPiece = kScaled ? kInt8Group : kDepth;
    const Rows<const float> a{gemm.a.data + block.row * gemm.K, gemm.K}, bias{gemm.bias, 0};
    const int64_t end = block.col + block.cols;
    for (int64_t col = block.col; col < end; col += kPanel) {
        const Rows<Weight> values = panel_values<Weight>(*gemm.panels, col / kPanel, gemm.K);
        const Rows<float> c{gemm.c + block.row * gemm.N + col, gemm.N};
        const int cols = static_cast<int>(min<int64_t>(kPanel, end - col));
        for (int64_t k = 0; k < gemm.K; k += kPiece) {
            const int depth = static_cast<int>(min<int64_t>(kPiece, gemm.K - k));
            const float* scales = kScaled ? panel_scales(*gemm.panels, col / kPanel, gemm.K)[k / kPiece] : nullptr;
            multiply_piece<Weight>({c, k == 0 ? bias.from(0, col) : c, a.from(0, k), 1, values.from(k, 0), block.rows,
                                    cols, depth, scales});
        }
    }
}

}  // namespace

void pack_panel(const Panels& panels, int64_t panel, const float* weight, int64_t N, int64_t K) {
    constexpr size_t kPieceBytes = kInt8Group * kPanel * sizeof(float);
    const Rows<float> piece{static_cast<float*>(memset(thread_scratch(kPieceBytes), 0, kPieceBytes)), kPanel};
    const int cols = static_cast<int>(min<int64_t>(kPanel, N - panel * kPanel));
    for (int64_t k = 0; k < K; k += kInt8Group) {
        const int depth = static_cast<int>(min<int64_t>(kInt8Group, K - k));
        transpose(piece, {weight + panel * kPanel * K + k, K}, cols, depth);
        switch (panels.format) {
            case WeightFormat::Native:
                copy_rows(panel_values<float>(panels, panel, K).from(k, 0), piece, depth, kPanel);
                break;
            case WeightFormat::BF16: pack_bf16(panel_values<bf16>(panels, panel, K).from(k, 0), piece, depth); break;
            case WeightFormat::Int8:
                pack_int8(panel_values<int8_t>(panels, panel, K).from(k, 0),
                          panel_scales(panels, panel, K)[k / kInt8Group], piece, depth);
                break;
        }
    }
}

void packed_block(const Gemm& gemm, const Block& block) {
    const FlushSubnormals flush;
    switch (gemm.panels->format) {
        case WeightFormat::Native: return multiply_panels<float>(gemm, block);
        case WeightFormat::BF16: return multiply_panels<bf16>(gemm, block);
        case WeightFormat::Int8: return multiply_panels<int8_t>(gemm, block);
    }
}

}  // namespace llmc::cpu::LLMC_ISA
