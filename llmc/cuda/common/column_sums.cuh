// Bias gradients: sums down the columns of an (N,width) tensor. Each block sums a band of rows into one row of partial
// sums, and a second kernel adds those up. Atomics would save that kernel, but their order varies, and so would the
// bits.
#pragma once

#include "llmc/cuda/common/spans.cuh"

namespace llmc::cuda {

// A block's shape: x runs along a row, so that a warp's loads are coalesced, and y runs down the band.
inline constexpr int kColumnLanes = 32, kRowLanes = 8;

// Adds up the values of the kRowLanes threads that share a threadIdx.x. The result is in those with threadIdx.y 0.
template <int W, int kRows>
LLMC_DEVICE Span<W> sum_over_row_lanes(Span<W> sum) {
    __shared__ float lanes[kRows][W][kColumnLanes];
#pragma unroll
    for (int i = 0; i < W; i++) lanes[threadIdx.y][i][threadIdx.x] = sum[i];
    __syncthreads();
    if (threadIdx.y > 0) return sum;
    for (int row = 1; row < kRows; row++) {
#pragma unroll
        for (int i = 0; i < W; i++) sum[i] += lanes[row][i][threadIdx.x];
    }
    return sum;
}

// The grid is (groups of columns, bands), and `partial` (bands,width) may be null. source.at<W>(index) gives the
// values. It may compute and store them as it goes, which fuses an elementwise op with its bias gradient.
template <int W, class Source>
__global__ void sum_bands_kernel(float* partial, Source source, int64_t N, int width, int64_t band_rows) {
    const int64_t column = (int64_t{blockIdx.x} * kColumnLanes + threadIdx.x) * W;
    const int64_t end = column < width ? min(N, (blockIdx.y + 1) * band_rows) : 0;
    pdl_launch_dependents();
    pdl_wait();
    Span<W> sum{};
#pragma unroll 4
    for (int64_t row = blockIdx.y * band_rows + threadIdx.y; row < end; row += kRowLanes) {
        sum += source.template at<W>(row * width + column);
    }
    sum = sum_over_row_lanes<W, kRowLanes>(sum);
    if (partial && threadIdx.y == 0 && column < width) store_span(partial + int64_t{blockIdx.y} * width + column, sum);
}

template <int kRows>
__global__ void add_partial_sums_kernel(float* total, const float* partial, int64_t rows, int width) {
    const int64_t column = int64_t{blockIdx.x} * kColumnLanes + threadIdx.x;
    pdl_launch_dependents();
    pdl_wait();
    Span<1> sum{};
#pragma unroll 4
    for (int64_t row = threadIdx.y; row < rows && column < width; row += kRows) sum[0] += partial[row * width + column];
    sum = sum_over_row_lanes<1, kRows>(sum);
    if (threadIdx.y == 0 && column < width) total[column] += sum[0];
}

// total (width) += the column sums of partial (rows,width).
inline void add_partial_sums(float* total, const float* partial, int64_t rows, int width, cudaStream_t stream) {
    constexpr int kRows = 32;
    const Launch how{static_cast<unsigned>(ceil_div(width, kColumnLanes)), {kColumnLanes, kRows}, 0, stream, true};
    launch(add_partial_sums_kernel<kRows>, how, total, partial, rows, width);
}

// Bands have at least 32 rows. They depend on N alone, so the bits do not depend on the GPU.
inline constexpr int kMaxColumnBands = 512;
inline int64_t column_band_rows(int64_t N) {
    return round_up(std::max<int64_t>(32, ceil_div(N, kMaxColumnBands)), kRowLanes);
}
inline size_t column_sums_workspace(int64_t N, int width) {
    return ceil_div(N, column_band_rows(N)) * width * sizeof(float);
}

// total (width) += the column sums of `source`, which is visited whole even if `total` is null.
template <int W, class Source>
void add_column_sums(float* total, Source source, int64_t N, int width, void* workspace, cudaStream_t stream) {
    const int64_t band_rows = column_band_rows(N), bands = ceil_div(N, band_rows);
    const dim3 grid(static_cast<unsigned>(ceil_div(width, kColumnLanes * W)), static_cast<unsigned>(bands));
    float* partial = total ? static_cast<float*>(workspace) : nullptr;
    launch(sum_bands_kernel<W, Source>, {grid, {kColumnLanes, kRowLanes}, 0, stream, true}, partial, source, N, width,
           band_rows);
    if (total) add_partial_sums(total, partial, bands, width, stream);
}

template <class E>
struct StoredValues {
    const E* values;

    template <int W>
    LLMC_DEVICE Span<W> at(int64_t index) const {
        return load_span<W>(values + index);
    }
};

// dbias (width) += the column sums of dout (N,width).
template <class E>
void bias_backward(float* dbias, const E* dout, int64_t N, int width, void* workspace, cudaStream_t stream) {
    const auto run = [&](auto W) { add_column_sums<W()>(dbias, StoredValues<E>{dout}, N, width, workspace, stream); };
    with_span_width<E>(run, width, dout);
}

}  // namespace llmc::cuda
