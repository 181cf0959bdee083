// Typed tiles for mma.sync, in bf16, fp16 or TF32: operands in shared memory, results in a warp's registers. mma.cuh
// gives the layout of the fragments.
#pragma once

#include <type_traits>

#include "llmc/cuda/common/mma.cuh"
#include "llmc/cuda_utils.cuh"

namespace llmc::cuda {

// Whether this GPU's tensor cores multiply floatX, as a 16-bit type.
inline bool has_16bit_mma() {
    return dtype_of<floatX> == DType::FP16 || (dtype_of<floatX> == DType::BF16 && device_limits().arch >= 80);
}

// Rows are padded to an odd number of packets, which spreads any eight of them over all the banks.
template <class E, int kRows, int kColumns>
struct SharedTile {
    static constexpr int kPacket = Packed128<E>::size, kStride = kColumns + kPacket;
    alignas(16) E at[kRows][kStride];

    // Starts the block's copy of `rows` rows that are `stride` apart. The rest become zeros, and their addresses are
    // not used.
    template <int kThreads>
    LLMC_DEVICE void fetch(const E* from, int stride, int rows) {
        constexpr int kPerRow = kColumns / kPacket, kPackets = kRows * kPerRow;
#pragma unroll
        for (int first = 0; first < kPackets; first += kThreads) {
            // Where the threads cover whole rows, a thread keeps its column and moves down by a constant. The compiler
            // should know that, since an address then takes it one instruction.
            const unsigned packet = kThreads % kPerRow == 0 ? threadIdx.x : first + threadIdx.x;
            const int row = packet / kPerRow, column = packet % kPerRow * kPacket;
            const int down = kThreads % kPerRow == 0 ? first / kPerRow : 0;
            if (first + kThreads > kPackets && row + down >= kRows) return;
            copy16_async(&at[row + down][column], from + (row * stride + column) + int64_t{stride} * down,
                         down < rows - row);
        }
    }

    template <int kSome>
    LLMC_DEVICE const SharedTile<E, kSome, kColumns>& rows(int first) const {
        return *reinterpret_cast<const SharedTile<E, kSome, kColumns>*>(at[first]);
    }
};

// A warp's 16 * kBands rows of K values, as a left operand. `get` gives the fragments for step k of a dot product,
// which is two packets of each row. These are read from shared memory each time.
template <class E, int kBands, int K>
struct SharedRows {
    static constexpr int kPacket = Packed128<E>::size;
    const E* own;  // this lane's address for ldmatrix

    template <int kRows>
    LLMC_DEVICE SharedRows(const SharedTile<E, kRows, K>& tile, int first_row)
        : own(&tile.at[first_row + threadIdx.x % 16][threadIdx.x % 32 / 16 * kPacket]) {}

    LLMC_DEVICE void get(uint32_t (&x)[kBands][4], int k) const {
#pragma unroll
        for (int band = 0; band < kBands; band++) {
            load_matrices(x[band], own + 16 * band * SharedTile<E, 16, K>::kStride + 2 * kPacket * k);
        }
    }
};

// The same, read once and kept in registers.
template <class E, int kBands, int K>
struct RegisterRows {
    static constexpr int kSteps = K / (2 * Packed128<E>::size);
    uint32_t at[kSteps][kBands][4];

    LLMC_DEVICE void load(const SharedRows<E, kBands, K>& rows) {
#pragma unroll
        for (int k = 0; k < kSteps; k++) rows.get(at[k], k);
    }

    LLMC_DEVICE void get(uint32_t (&x)[kBands][4], int k) const {
#pragma unroll
        for (int i = 0; i < 4 * kBands; i++) x[i / 4][i % 4] = at[k][i / 4][i % 4];
    }
};

// An fp32 accumulator of 16 * kBands rows. A lane holds two rows of each band, and two adjacent columns of every eight,
// so the four lanes of a quad hold a whole row between them. (r, c) counts a lane's own rows and columns.
template <int kBands, int kColumns>
struct WarpTile {
    static constexpr int kHeight = 16 * kBands, kWidth = kColumns, kOwnRows = 2 * kBands, kLanesPerRow = 4;
    float at[kBands][kColumns / 8][4] = {};

    static LLMC_DEVICE int row(int r) { return 8 * r + threadIdx.x % 32 / 4; }
    static LLMC_DEVICE int column(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
    LLMC_DEVICE float& operator()(int r, int c) { return at[r / 2][c / 2][r % 2 * 2 + c % 2]; }

    // Calls visit(r, c) for this lane's values, which are at row(r) and column(c).
    template <class Visit>
    static LLMC_DEVICE void each(Visit visit) {
#pragma unroll
        for (int r = 0; r < kOwnRows; r++) {
#pragma unroll
            for (int c = 0; c < kColumns / 4; c++) visit(r, c);
        }
    }

    // += a * b^T, such as the scores Q K^T. `a` is SharedRows or RegisterRows.
    template <class Rows, class E, int K>
    LLMC_DEVICE void add_dots(const Rows& a, const SharedTile<E, kColumns, K>& b) {
        constexpr int kPacket = Packed128<E>::size;
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int k = 0; k < K; k += 2 * kPacket) {
            uint32_t x[kBands][4], y[4];
            a.get(x, k / (2 * kPacket));
#pragma unroll
            for (int n = 0; n < kColumns / 8; n += 2) {
                load_matrices(y, &b.at[8 * n + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * kPacket]);
                multiply<E>(n, x, y[0], y[1]);
                multiply<E>(n + 1, x, y[2], y[3]);
            }
        }
    }

    // += weights * b, such as P V. An accumulator's layout is that of a left operand, so the weights stay in registers.
    template <int K, class E, std::enable_if_t<sizeof(E) == 2, int> = 0>
    LLMC_DEVICE void add_weighted(const WarpTile<kBands, K>& weights, const SharedTile<E, K, kColumns>& b) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int k = 0; k < K; k += 16) {
            uint32_t x[kBands][4], y[4];
#pragma unroll
            for (int i = 0; i < 4 * kBands; i++) {
                const float* pair = &weights.at[i / 4][k / 8 + i % 4 / 2][i % 2 * 2];
                x[i / 4][i % 4] = pack_pair<E>(pair[0], pair[1]);
            }
#pragma unroll
            for (int n = 0; n < kColumns / 8; n += 2) {
                load_matrices_transposed(y, &b.at[k + lane % 16][8 * n + lane / 16 * 8]);
                multiply<E>(n, x, y[0], y[1]);
                multiply<E>(n + 1, x, y[2], y[3]);
            }
        }
    }

    // TF32 wants a lane's terms four apart and a result has them adjacent, so b's rows are taken in that order too.
    template <int K>
    LLMC_DEVICE void add_weighted(const WarpTile<kBands, K>& weights, const SharedTile<float, K, kColumns>& b) {
#pragma unroll
        for (int k = 0; k < K; k += 8) {
            uint32_t x[kBands][4];
#pragma unroll
            for (int i = 0; i < 4 * kBands; i++) {
                x[i / 4][i % 4] = __float_as_uint(weights.at[i / 4][k / 8][i % 2 * 2 + i % 4 / 2]);
            }
#pragma unroll
            for (int n = 0; n < kColumns / 8; n++) {
                multiply<float>(n, x, __float_as_uint(b.at[k + column(0)][8 * n + row(0)]),
                                __float_as_uint(b.at[k + column(1)][8 * n + row(0)]));
            }
        }
    }

    // Writes the first `rows` rows, each value times scale(r). A lane's values are scattered pairs, so they pass
    // through the warp's own rows of `stage`, to leave as coalesced 128-bit stores.
    template <class E, int kRows, class Scale>
    LLMC_DEVICE void store(SharedTile<E, kRows, kColumns>& stage, int first_row, E* to, int stride, int rows,
                           Scale scale) {
        each([&](int r, int c) {
            if (c % 2 == 1) return;
            const float low = (*this)(r, c) * scale(r), high = (*this)(r, c + 1) * scale(r);
            E* pair = &stage.at[first_row + row(r)][column(c)];
            if constexpr (dtype_of<E> == DType::FP32) {
                *reinterpret_cast<float2*>(pair) = {low, high};
            } else {
                *reinterpret_cast<uint32_t*>(pair) = pack_pair<E>(low, high);
            }
        });
        __syncwarp();
        constexpr int kPacket = Packed128<E>::size, kPerRow = kColumns / kPacket;
#pragma unroll
        for (int first = 0; first < kHeight * kPerRow; first += 32) {
            const int r = (first + threadIdx.x % 32) / kPerRow, c = (first + threadIdx.x % 32) % kPerRow * kPacket;
            if (r < rows) store128(to + r * stride + c, load128(&stage.at[first_row + r][c]));
        }
    }

  private:
    template <class E>
    LLMC_DEVICE void multiply(int n, const uint32_t (&x)[kBands][4], uint32_t y0, uint32_t y1) {
#pragma unroll
        for (int band = 0; band < kBands; band++) {
            if constexpr (dtype_of<E> == DType::FP32) {
                constexpr uint32_t kHalf = 0x1000;  // of TF32's last place: the tensor cores cut, and we want to round
                const uint32_t* a = x[band];
                mma_tf32(at[band][n], {a[0] + kHalf, a[1] + kHalf, a[2] + kHalf, a[3] + kHalf}, y0 + kHalf, y1 + kHalf);
            } else {
                mma_16bit<E>(at[band][n], x[band], y0, y1);
            }
        }
    }
};

}  // namespace llmc::cuda
