// The gradients of a LoRA adapter, from arch 80 on, for operands of 16 bits or in FP8.
//
// A layer has two sides, each a wide operand (N,columns) with a thin factor: x with A, and dy with B. Each side makes
// two products, and the narrow one (N,rank) is what the other side's gradient needs:
//
//   along its rows      x A^T                   dy B
//   down its columns    dA = (dy B)^T x         dB = dy^T (x A^T)
//
// All four are bound by reading the operand. One kernel therefore makes both products of a side from one read, which
// leaves three passes: the narrower side's rows, all of the wider side, and the narrower side's columns.
//
// A block takes a band of rows and 512 columns, which cp.async brings to shared memory in steps of 16 rows, through
// four stages. A warp has 64 of the columns, and keeps in registers both its part of the factor and that part's
// gradient. ldmatrix hands it each tile twice, as it is and transposed, so no transpose passes through memory. Blocks
// leave partial sums, which two small kernels add in a fixed order.
#pragma once

#include "llmc/cuda/common/mma.cuh"
#include "llmc/cuda/common/spans.cuh"
#include "llmc/ops/lora_shape.h"

namespace llmc::cuda::lora {

inline constexpr int kRanks = 16;  // at a time
inline constexpr int kStepRows = 16, kStages = 4, kWarps = 8, kThreads = 32 * kWarps;
inline constexpr int kWarpColumns = 64, kChunkColumns = kWarps * kWarpColumns;
static_assert(kStepRows * kRanks == kThreads, "a thread adds up one of a step's sums");

// Its rows are whole packets of 16 bytes.
template <class X>
struct Operand {
    const X* values;
    float unscale = 1.0f;
};

// Where one side's columns and factors lie, and how they are dealt to blocks. The grid is (chunks,bands).
struct Side {
    // A part of the adapter. On x's side each has all the columns, and on dy's its own.
    struct Part {
        int first, end;  // columns
        int first_chunk, end_chunk;
        int64_t factor;  // where it starts in the adapter

        // Chunks start on packets, where a part need not.
        LLMC_DEVICE int first_column(int chunk) const {
            return first / 16 * 16 + (chunk - first_chunk) * kChunkColumns;
        }
    };
    Part part[LoraShape::kMaxParts];
    int parts, width, chunks, bands;
    int rank_stride, column_stride;  // within a factor
    int first_rank, ranks;
    int64_t N, padded_N, band_rows;

    LLMC_DEVICE int index_of(int chunk) const {
        return (chunk >= part[0].end_chunk) + (parts > 2 && chunk >= part[1].end_chunk);
    }
    // An index that is not a constant would move this whole struct from the kernel's parameters to local memory.
    LLMC_DEVICE Part part_at(int p) const {
        Part own = part[0];
        if (p == 1) own = part[1];
        if (p == 2) own = part[2];
        return own;
    }
    // The place in the adapter of a part's factor for a column and a rank, or -1 if it has none.
    LLMC_DEVICE int64_t place_of(const Part& own, int column, int r) const {
        if (column < own.first || column >= own.end || r >= ranks) return -1;
        return own.factor + int64_t{first_rank + r} * rank_stride + int64_t{column - own.first} * column_stride;
    }
};

template <class X, class E>
struct Shared {
    // Rows are padded to an odd number of packets, which spreads any eight of them over all the banks.
    struct Stage {
        alignas(16) X wide[kStepRows][kChunkColumns + 16 / sizeof(X)];
        alignas(16) E narrow[kStepRows][kRanks + 8];
    };
    Stage stages[kStages];
    alignas(16) float sums[2][kWarps][kThreads];  // of this step's rows and of the last one's, as fragments
};

// Bytes 0 and 2 of a word of FP8, or 1 and 3, as a pair of bf16. The bits move to their places, and then a
// multiplication corrects the exponent's bias, which is right for subnormals too.
template <class F>
LLMC_DEVICE uint32_t widen_bytes(uint32_t word, int parity) {
    constexpr int kShift = 7 - F::kFractionBits;
    constexpr uint32_t kMagnitudes = 0x007f007fu << kShift, kRebias = ((254u - F::kBias) << 7) * 0x10001u;
    const uint32_t signs = parity == 0 ? word << 8 : word, rest = parity == 0 ? word << kShift : word >> (8 - kShift);
    return multiply_bf16x2((signs & 0x80008000u) | (rest & kMagnitudes), kRebias);
}

// A tile of 16x16 as ldmatrix gives it, in the four registers of a left operand. A word of FP8 holds four columns, so
// there the even columns take the place of the first eight, and the odd ones that of the rest.
template <class X>
LLMC_DEVICE void tile_of(uint32_t (&tile)[4], const uint32_t (&loaded)[4], int index) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (sizeof(X) == 1) {
            tile[i] = widen_bytes<X>(loaded[2 * index + i % 2], i / 2);
        } else {
            tile[i] = loaded[i];
        }
    }
}

// Which of a tile's columns is this lane's element e of that half.
template <class X>
LLMC_DEVICE int tile_column(int half, int e) {
    const int t = threadIdx.x % 4;
    return sizeof(X) == 1 ? 4 * t + 2 * e + half : 8 * half + 2 * t + e;
}

// Makes row_sums (chunks,padded_N,kRanks) = wide * the factor, unless that is null. Given the other side's
// narrow (parts,padded_N,kRanks), it makes column_sums (bands,chunks * kChunkColumns,kRanks) = wide^T * narrow.
template <class X, class E>
__global__ void __launch_bounds__(kThreads, 2)
    products_kernel(float* row_sums, float* column_sums, const X* wide, const E* narrow, const E* adapter, Side side) {
    constexpr int kPacket = 16 / sizeof(X), kRowPackets = kChunkColumns / kPacket;
    constexpr int kTiles = kWarpColumns / 16, kTilesPerLoad = 2 / sizeof(X);
    Shared<X, E>& shared = *dynamic_shared<Shared<X, E>>();
    const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, chunk = blockIdx.x,
              p = side.index_of(chunk);
    const Side::Part part = side.part_at(p);
    const int first_column = part.first_column(chunk), columns = part.end - first_column;
    const int64_t first_row = blockIdx.y * side.band_rows, rows_left = side.N - first_row;
    const int rows = static_cast<int>(rows_left < side.band_rows ? rows_left : side.band_rows);
    const int steps = (rows + kStepRows - 1) / kStepRows;
    pdl_launch_dependents();
    pdl_wait();

    const X* const corner = wide + first_row * side.width + first_column;
    const auto fetch = [&](int step) {
        if (step < steps) {
            auto& stage = shared.stages[step % kStages];
            const int column = thread % kRowPackets * kPacket;
#pragma unroll
            for (int i = 0; i < kStepRows; i += kThreads / kRowPackets) {
                const int own = i + thread / kRowPackets, row = step * kStepRows + own;
                const bool inside = row < rows && column < columns;
                copy16_async(&stage.wide[own][column], inside ? corner + int64_t{row} * side.width + column : wide,
                             inside);
            }
            if (narrow && warp == 0) {
                const int64_t row = p * side.padded_N + first_row + step * kStepRows;
                copy16_async(&stage.narrow[lane / 2][lane % 2 * 8], narrow + row * kRanks + lane * 8);
            }
        }
        commit_copies();
    };
    for (int step = 0; step < kStages - 1; step++) fetch(step);

    uint32_t factor[kTiles][2][2] = {};  // right operands: by tile, by eight ranks, and by half
    if (row_sums) {
#pragma unroll
        for (int i = 0; i < 4 * kTiles; i++) {
            const auto element = [&](int e) {
                const int column = first_column + warp * kWarpColumns + i / 4 * 16 + tile_column<X>(i % 2, e);
                const int64_t place = side.place_of(part, column, i / 2 % 2 * 8 + lane / 4);
                return place < 0 ? 0.0f : to_float(adapter[place]);
            };
            factor[i / 4][i / 2 % 2][i % 2] = pack_pair<E>(element(0), element(1));
        }
    }

    // Adds the warps' sums for a step's rows.
    const auto store_rows = [&](int step) {
        float sum = 0.0f;
#pragma unroll
        for (int w = 0; w < kWarps; w++) sum += w * kWarpColumns < columns ? shared.sums[step % 2][w][thread] : 0.0f;
        const int holder = thread / 4 % 32, row = holder / 4 + thread / 2 % 2 * 8;
        const int r = thread / 128 * 8 + holder % 4 * 2 + thread % 2;
        row_sums[(chunk * side.padded_N + first_row + step * kStepRows + row) * kRanks + r] = sum;
    };

    float gradient[kTiles][2][4] = {};  // (kRanks,8) for each half of each tile
    for (int step = 0; step < steps; step++) {
        wait_for_copies<kStages - 2>();
        __syncthreads();  // this step's stage is full, and all warps have left the last one's
        fetch(step + kStages - 1);
        if (row_sums && step > 0) store_rows(step - 1);
        if (warp * kWarpColumns >= columns) continue;
        const auto& stage = shared.stages[step % kStages];
        const X* const own = &stage.wide[lane % 16][warp * kWarpColumns + lane / 16 * kPacket];
        uint32_t loaded[4], tile[4];
        if (row_sums) {
            float sums[2][4] = {};
#pragma unroll
            for (int k = 0; k < kTiles; k++) {
                if (k % kTilesPerLoad == 0) load_matrices(loaded, own + 16 * k);
                tile_of<X>(tile, loaded, k % kTilesPerLoad);
#pragma unroll
                for (int j = 0; j < 2; j++) mma_16bit<E>(sums[j], tile, factor[k][j][0], factor[k][j][1]);
            }
#pragma unroll
            for (int j = 0; j < 2; j++) {
                store_span(&shared.sums[step % 2][warp][128 * j + 4 * lane],
                           Span<4>{{sums[j][0], sums[j][1], sums[j][2], sums[j][3]}});
            }
        }
        if (narrow) {
            uint32_t left[4];
            load_matrices_transposed(left, &stage.narrow[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
#pragma unroll
            for (int k = 0; k < kTiles; k++) {
                if (k % kTilesPerLoad == 0) load_matrices_transposed(loaded, own + 16 * k);
                tile_of<X>(tile, loaded, k % kTilesPerLoad);
#pragma unroll
                for (int half = 0; half < 2; half++)
                    mma_16bit<E>(gradient[k][half], left, tile[2 * half], tile[2 * half + 1]);
            }
        }
    }
    __syncthreads();
    if (row_sums) store_rows(steps - 1);
    if (!narrow) return;
    float* const to =
        column_sums + ((int64_t{blockIdx.y} * side.chunks + chunk) * kWarps + warp) * kWarpColumns * kRanks;
#pragma unroll
    for (int i = 0; i < 8 * kTiles; i++) {
        const int column = i / 8 * 16 + tile_column<X>(i / 4 % 2, i % 2), r = i / 2 % 2 * 8 + lane / 4;
        to[column * kRanks + r] = gradient[i / 8][i / 4 % 2][i % 4];
    }
}

// narrow = scale * the sum of row_sums over each part's chunks. A thread has eight ranks of a row.
template <class E>
__global__ void sum_chunks_kernel(E* narrow, const float* row_sums, float scale, Side side) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t size = side.padded_N * kRanks, at = global_thread() * 8;
    if (at >= size) return;
    const int p = blockIdx.y;
    const Side::Part part = side.part_at(p);
    Span<8> sum{};
#pragma unroll 4
    for (int chunk = part.first_chunk; chunk < part.end_chunk; chunk++)
        sum += load_span<8>(row_sums + chunk * size + at);
#pragma unroll
    for (int i = 0; i < 8; i++) sum[i] *= scale;
    store_span(narrow + p * size + at, sum);
}

// The factors' gradients = scale * the sum of column_sums over the bands. A thread has one value.
template <int = 0>
__global__ void sum_bands_kernel(float* dadapter, const float* column_sums, float scale, bool accumulate, Side side) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t size = int64_t{side.chunks} * kChunkColumns * kRanks, at = global_thread();
    const auto chunk = static_cast<int>(at / (kChunkColumns * kRanks));
    const Side::Part part = side.part_at(side.index_of(chunk));
    const int column = part.first_column(chunk) + static_cast<int>(at / kRanks % kChunkColumns);
    const int64_t place = side.place_of(part, column, static_cast<int>(at % kRanks));
    if (place < 0) return;
    float sum = 0.0f;
#pragma unroll 16
    for (int band = 0; band < side.bands; band++) sum += column_sums[band * size + at];
    dadapter[place] = scale * sum + (accumulate ? dadapter[place] : 0.0f);
}

// ---- The launches

// Its bands fill the GPU with one wave of two blocks an SM.
inline Side plan_side(const LoraShape& shape, bool of_inputs, int64_t N, int sm_count) {
    Side side{};
    side.parts = shape.parts, side.width = of_inputs ? shape.C : shape.OC;
    side.rank_stride = of_inputs ? shape.C : 1, side.column_stride = of_inputs ? 1 : shape.rank;
    for (int p = 0; p < shape.parts; p++) {
        const int first = of_inputs ? 0 : shape.part[p].first_row, columns = of_inputs ? shape.C : shape.part[p].rows;
        const int end_chunk = side.chunks + static_cast<int>(ceil_div(first % 16 + columns, kChunkColumns));
        side.part[p] = {first, first + columns, side.chunks, end_chunk,
                        of_inputs ? shape.a_offset(p) : shape.b_offset(p)};
        side.chunks = end_chunk;
    }
    side.N = N, side.padded_N = round_up(N, kStepRows);
    // A band's sums are 64 bytes a column, so short bands would write as much as they read. The limit is not tuned.
    constexpr int64_t kMinBandRows = 128;
    side.band_rows = std::max(kMinBandRows, round_up(ceil_div(N, std::max(1, 2 * sm_count / side.chunks)), kStepRows));
    side.bands = static_cast<int>(ceil_div(N, side.band_rows));
    return side;
}

template <class E>
struct Job {
    float* dadapter;
    const E* adapter;
    LoraShape shape;
    int64_t N;
    bool accumulate;
};

template <class E, class X, class Dy>
class Launcher {
  public:
    Launcher(const Job<E>& job, Operand<X> x, Operand<Dy> dy)
        : job_(job),
          x_(x),
          dy_(dy),
          inputs_(plan_side(job.shape, true, job.N, device_limits().sm_count)),
          outputs_(plan_side(job.shape, false, job.N, device_limits().sm_count)) {}

    size_t workspace_bytes() const { return sizeof(float) * (row_sums() + column_sums()) + sizeof(E) * narrow(); }
    int64_t bytes_read() const {
        const int64_t C = job_.shape.C, OC = job_.shape.OC;
        return ceil_div(job_.shape.rank, kRanks) * job_.N * (C + OC + std::min(C, OC)) * int64_t{sizeof(X)};
    }

    void run(void* workspace, cudaStream_t stream) const {
        for (int first_rank = 0; first_rank < job_.shape.rank; first_rank += kRanks) {
            Side inputs = inputs_, outputs = outputs_;
            inputs.first_rank = outputs.first_rank = first_rank;
            inputs.ranks = outputs.ranks = std::min(kRanks, job_.shape.rank - first_rank);
            const bool inputs_twice = inputs.width <= outputs.width;
            for (int pass = 0; pass < 3; pass++) {
                if ((pass != 1) == inputs_twice) {
                    run_pass(x_, inputs, pass<2, pass> 0, workspace, stream);
                } else {
                    run_pass(dy_, outputs, pass<2, pass> 0, workspace, stream);
                }
            }
        }
    }

  private:
    // The sizes of the workspace's three arrays.
    int64_t row_sums() const { return std::max(inputs_.chunks, outputs_.chunks) * inputs_.padded_N * kRanks; }
    int64_t column_sums() const {
        return int64_t{std::max(inputs_.chunks * inputs_.bands, outputs_.chunks * outputs_.bands)} * kChunkColumns *
               kRanks;
    }
    int64_t narrow() const { return inputs_.parts * inputs_.padded_N * kRanks; }

    template <class T>
    void run_pass(Operand<T> wide, const Side& side, bool along_rows, bool down_columns, void* workspace,
                  cudaStream_t stream) const {
        float *const of_rows = static_cast<float*>(workspace), *const of_columns = of_rows + row_sums();
        E* const handed_on = reinterpret_cast<E*>(of_columns + column_sums());
        launch(products_kernel<T, E>, {dim3(side.chunks, side.bands), kThreads, sizeof(Shared<T, E>), stream, true},
               along_rows ? of_rows : nullptr, of_columns, wide.values, down_columns ? handed_on : nullptr,
               job_.adapter, side);
        if (down_columns) {
            launch(sum_bands_kernel<>, with_pdl(thread_per_item(int64_t{side.chunks} * kChunkColumns * kRanks, stream)),
                   job_.dadapter, of_columns, job_.shape.scale * wide.unscale, job_.accumulate, side);
        }
        if (along_rows) {
            Launch how = with_pdl(thread_per_item(side.padded_N * kRanks / 8, stream));
            how.grid.y = side.parts;
            launch(sum_chunks_kernel<E>, how, handed_on, of_rows, wide.unscale, side);
        }
    }

    Job<E> job_;
    Operand<X> x_;
    Operand<Dy> dy_;
    Side inputs_, outputs_;
};

}  // namespace llmc::cuda::lora
