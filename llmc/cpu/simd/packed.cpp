// Packed matrices: laying out their panels, multiplying by them, and unpacking them.
#include <type_traits>

#include "llmc/cpu/simd/int4.h"
#include "llmc/cpu/simd/subnormals.h"
#include "llmc/cpu/threads.h"

namespace llmc::cpu::LLMC_ISA {
namespace {

constexpr int kPanelVecs = kPanel / kLanes;
// A streamed tile is at least four vectors wide, as those share their words.
constexpr int kStreamRows = kTileRows * kTileVecs / 4;
// With more rows than this, widening a piece of the panel once beats widening it in every tile.
constexpr int kMaxStreamedRows = 2 * kStreamRows;

template <class Weight>
Rows<Weight> panel_values(const Panels& panels, int64_t panel, int64_t K) {
    return {static_cast<Weight*>(panels.values) + panel * K * kPanel, kPanel};
}

Rows<float> panel_scales(const Panels& panels, int64_t panel, int64_t K) {
    return {panels.scales + panel * ceil_div(K, kDepth) * kPanel, kPanel};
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

// Takes each input's mean and spread out of the first `cols` columns.
void standardise(Rows<float> piece, const float* means, const float* spreads, int depth, int cols) {
    for (int k = 0; k < depth; k++) {
        const float mean = means[k], factor = spreads[k] > 0 ? 1 / spreads[k] : 0;
        for_each_vector(cols, [&](int64_t i, int n) { store(piece[k] + i, (load(piece[k] + i) - mean) * factor, n); });
    }
}

void pack_int8(Rows<int8_t> to, float* scales, Rows<const float> from, int depth) {
    float factors[kPanel];
    for (int col = 0; col < kPanel; col += kLanes) {
        Vec peak = splat(1e-20f);
        for (int k = 0; k < depth; k++) peak = max(abs(load(from[k] + col)), peak);
        store(factors + col, 127.0f / peak);
        store(scales + col, peak * (0x1p-24f / 127));
    }
    for (int k = 0; k < depth; k++) {
        for (int first = 0; first < kPanel; first += 4 * kLanes) {
            BitsVec words{};
            LLMC_UNROLL for (int byte = 0; byte < 4; byte++) {
                const int col = first + byte * kLanes;
                const Vec fraction = to_float(IntVec(words)) / static_cast<float>(1 << 8 * byte);
                const Vec steps = load(from[k] + col) * load(factors + col) - fraction;
                words |= (BitsVec(steps + 0x1.8p23f) & 0xffu) << 8 * byte;  // the sum's low bits are the rounded steps
            }
            memcpy(to[k] + first, &words, sizeof words);
        }
    }
}

// ---- Multiplying

// One row leaves registers for more columns, which gives enough independent sums to hide their latency.
template <int TileRows, class Weight>
void stream_rows(const MicroGemm<Weight>& p, int row) {
    if constexpr (TileRows > 1) {
        if (p.M - row < TileRows) return stream_rows<TileRows - 1>(p, row);
    }
    constexpr int kVecs = min(kPanelVecs, TileRows == 1 ? 8 : 4);
    for (int col = 0; col < p.N; col += kVecs * kLanes) multiply_tile<TileRows, kVecs, true>(p, row, col);
}

Rows<const float> widened(Rows<const float> piece, int) { return piece; }

template <class Weight>
Rows<const float> widened(Rows<const Weight> piece, int depth) {
    const Rows<float> wide{static_cast<float*>(thread_scratch(kDepth * kPanel * sizeof(float))), kPanel};
    for (int k = 0; k < depth; k++) {
        LLMC_UNROLL for (int v = 0; v < kPanelVecs; v++) store(wide[k] + v * kLanes, load_weights(piece[k], v));
    }
    return wide;
}

template <class Weight>
void multiply_piece(const MicroGemm<Weight>& p) {
    if (p.M <= kMaxStreamedRows) {
        for (int row = 0; row < p.M; row += kStreamRows) stream_rows<kStreamRows>(p, row);
        return;
    }
    const auto* following = reinterpret_cast<const float*>(p.b[p.K]);
    const Piece next{{following, kPanel}, static_cast<int>(p.K * sizeof(Weight) / sizeof(float)), kPanel};
    multiply_and_prefetch({p.c, p.addend, p.a, p.a_step, widened(p.b, p.K), p.M, p.N, p.K, p.scales}, next);
}

// Weight is uint32_t for Int4, whose words those are.
template <class Weight>
void multiply_panels(const Gemm& gemm, const Block& block) {
    const Panels& panels = *gemm.panels;
    const Rows<const float> a{gemm.a.data + block.row * gemm.K, gemm.K}, bias{gemm.bias, 0};
    const int64_t end = block.col + block.cols;
    for (int64_t col = block.col; col < end; col += kPanel) {
        const Rows<float> c{gemm.c + block.row * gemm.N + col, gemm.N};
        const int cols = static_cast<int>(min<int64_t>(kPanel, end - col));
        for (int64_t k = 0; k < gemm.K; k += kDepth) {
            const int depth = static_cast<int>(min<int64_t>(kDepth, gemm.K - k));
            MicroGemm<Weight> p{c, k == 0 ? bias.from(0, col) : c, a.from(0, k), 1, {}, block.rows, cols, depth};
            if (panels.scales) p.scales = panel_scales(panels, col / kPanel, gemm.K)[k / kDepth];
            if constexpr (std::is_same_v<Weight, uint32_t>) {
                const Int4Piece piece = int4_piece(panels, col / kPanel, k, gemm.K);
                p.b = piece.words;
                multiply_int4(p, piece.group_scales);
            } else {
                p.b = panel_values<Weight>(panels, col / kPanel, gemm.K).from(k, 0);
                multiply_piece(p);
            }
        }
        for (int r = 0; gemm.row_offsets && r < block.rows; r++) {
            const float offset = gemm.row_offsets[block.row + r];
            for_each_vector(cols, [&](int64_t i, int n) { store(c[r] + i, load(c[r] + i, n) + offset, n); });
        }
    }
}

// A piece of a panel as (depth,kPanel), without its scales.
Rows<const float> widened_piece(const Panels& panels, int64_t panel, int64_t k, int64_t K, int depth) {
    switch (panels.format) {
        case WeightFormat::Native: break;
        case WeightFormat::BF16: return widened<bf16>(panel_values<bf16>(panels, panel, K).from(k, 0), depth);
        case WeightFormat::Int8: return widened<int8_t>(panel_values<int8_t>(panels, panel, K).from(k, 0), depth);
        case WeightFormat::Int4: return widen_int4(int4_piece(panels, panel, k, K), depth);
    }
    return panel_values<float>(panels, panel, K).from(k, 0);
}

}  // namespace

void measure_inputs(const Panels& panels, int64_t first, const float* weight, int64_t N, int64_t K) {
    const int count = static_cast<int>(min<int64_t>(kPanel, K - first));
    const Rows<const float> rows{weight + first, K};
    Vec sums[kPanelVecs] = {}, squares[kPanelVecs] = {};  // of differences from the first row, which keeps them small
    for (int64_t row = 1; row < N; row++) {
        for_each_vector(count, [&](int64_t i, int n) {
            const Vec difference = load(rows[row] + i, n) - load(rows[0] + i, n);
            sums[i / kLanes] += difference;
            squares[i / kLanes] += difference * difference;
        });
    }
    for_each_vector(count, [&](int64_t i, int n) {
        const Vec mean = sums[i / kLanes] / static_cast<float>(N), square = squares[i / kLanes] / static_cast<float>(N);
        store(panels.means + first + i, load(rows[0] + i, n) + mean, n);
        const Vec deviation = sqrt(max(square - mean * mean, square / static_cast<float>(N)));
        store(panels.spreads + first + i, panels.format == WeightFormat::Int4 ? sqrt(deviation) : deviation, n);
    });
}

float spread_input(float* a, const float* inp, const Panels& panels, int64_t K) {
    Vec offset{};
    for_each_vector(K, [&](int64_t i, int n) {
        const Vec x = load(inp + i, n);
        store(a + i, x * load(panels.spreads + i, n), n);
        offset = fma(x, load(panels.means + i, n), offset);
    });
    return sum(offset);
}

void pack_panel(const Panels& panels, int64_t panel, const float* weight, int64_t N, int64_t K) {
    constexpr size_t kBytes = kDepth * kPanel * sizeof(float);
    const Rows<float> piece{static_cast<float*>(memset(thread_scratch(kBytes), 0, kBytes)), kPanel};
    const int cols = static_cast<int>(min<int64_t>(kPanel, N - panel * kPanel));
    for (int64_t k = 0; k < K; k += kDepth) {
        const int depth = static_cast<int>(min<int64_t>(kDepth, K - k));
        transpose(piece, {weight + panel * kPanel * K + k, K}, cols, depth);
        switch (panels.format) {
            case WeightFormat::Native:
                copy_rows(panel_values<float>(panels, panel, K).from(k, 0), piece, depth, kPanel);
                break;
            case WeightFormat::BF16: pack_bf16(panel_values<bf16>(panels, panel, K).from(k, 0), piece, depth); break;
            case WeightFormat::Int8:
                standardise(piece, panels.means + k, panels.spreads + k, depth, cols);
                pack_int8(panel_values<int8_t>(panels, panel, K).from(k, 0), panel_scales(panels, panel, K)[k / kDepth],
                          piece, depth);
                break;
            case WeightFormat::Int4:
                standardise(piece, panels.means + k, panels.spreads + k, depth, cols);
                pack_int4(int4_piece(panels, panel, k, K), panel_scales(panels, panel, K)[k / kDepth], piece, depth);
                break;
        }
    }
}

void unpack_panel(float* weight, const Panels& panels, int64_t panel, int64_t N, int64_t K) {
    const int cols = static_cast<int>(min<int64_t>(kPanel, N - panel * kPanel));
    for (int64_t k = 0; k < K; k += kDepth) {
        const int depth = static_cast<int>(min<int64_t>(kDepth, K - k));
        const Rows<const float> piece = widened_piece(panels, panel, k, K, depth);
        for (int col = 0; col < cols; col++) {
            float* const row = weight + (panel * kPanel + col) * K + k;
            for (int i = 0; i < depth; i++) row[i] = piece[i][col];
            if (!panels.scales) continue;
            const float scale = panel_scales(panels, panel, K)[k / kDepth][col];
            for_each_vector(depth, [&](int64_t i, int n) {
                const Vec standard = load(row + i, n) * scale;
                store(row + i, fma(standard, load(panels.spreads + k + i, n), load(panels.means + k + i, n)), n);
            });
        }
    }
}

void packed_block(const Gemm& gemm, const Block& block) {
    const FlushSubnormals flush;
    switch (gemm.panels->format) {
        case WeightFormat::Native: return multiply_panels<float>(gemm, block);
        case WeightFormat::BF16: return multiply_panels<bf16>(gemm, block);
        case WeightFormat::Int8: return multiply_panels<int8_t>(gemm, block);
        case WeightFormat::Int4: return multiply_panels<uint32_t>(gemm, block);
    }
}

}  // namespace llmc::cpu::LLMC_ISA
