// Typed bf16 tiles for Hopper, so that a kernel reads like its mathematics, and the mbarrier ring that feeds them.
//
//   Panels        an operand in shared memory, which TMA fills
//   Fragments     a left operand in registers
//   Accumulator   an fp32 result in registers; its start_ members issue wgmmas
//   WarpStage     shared memory through which a result becomes coalesced stores
#pragma once

#include "llmc/cuda/common/warp_tiles.cuh"
#include "llmc/cuda/sm90/wgmma_ptx.cuh"

namespace llmc::cuda::sm90 {

inline constexpr int kWarpgroup = 128, kPanelColumns = 64;
inline constexpr uint32_t kTwoOnes = 0x3f803f80;  // in bf16

LLMC_DEVICE int lane() { return threadIdx.x % 32; }
// Through a shuffle, which tells the compiler that the whole warp agrees.
LLMC_DEVICE int warp_in_block() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0); }

template <bool kStreaming = false>
LLMC_DEVICE void store128_if(bool wanted, bf16* to, const Packed128<bf16>& packet) {
    store_bits_if<kStreaming>(wanted, to, as_bits(packet));
}

// A row of a panel, as eight packets. packet_in finds one through the swizzle of tensor_map.h.
struct PanelRow {
    uint4 packets[8];
};
LLMC_DEVICE uint4* packet_in(PanelRow* rows, int row, int packet) { return &rows[row].packets[packet ^ row % 8]; }

// A (kRows,kColumns) tile, as panels of 64 columns.
template <int kRows, int kColumns>
struct alignas(1024) Panels {
    PanelRow at[kColumns / kPanelColumns][kRows];

    // Starts loading the tile whose corner is there. Its bytes count towards `full`.
    LLMC_DEVICE void tma_load(const TensorMap& map, int column, int row, int plane, Mbarrier& full) {
#pragma unroll
        for (int p = 0; p < kColumns / kPanelColumns; p++) {
#pragma unroll
            for (int r = 0; r < kRows; r += kPanelRows) {
                tma_load_panel(&at[p][r], map, column + p * kPanelColumns, row + r, plane, full);
            }
        }
    }

    // wgmma's descriptor of the operand made of columns, or of rows, 16k to 16k + 15.
    LLMC_DEVICE uint64_t columns16(int k) const {
        return matrix_descriptor(at, 16) + (k / 4 * sizeof at[0] + k % 4 * 32) / 16;
    }
    LLMC_DEVICE uint64_t rows16(int k) const { return matrix_descriptor(at, sizeof at[0]) + k * kPanelRowBytes; }
};

// A warp's 16 rows of a left operand, in registers.
template <int kColumns>
struct Fragments {
    uint32_t at[kColumns / 16][4];

    LLMC_DEVICE const auto& columns16(int k) const { return at[k]; }

    // By ldmatrix, each warp its own 16 of the 64 rows.
    LLMC_DEVICE void load(Panels<64, kColumns>& from) {
        const int row = threadIdx.x % kWarpgroup / 32 * 16 + lane() % 16;
#pragma unroll
        for (int k = 0; k < kColumns / 16; k++) {
            load_matrices(at[k], packet_in(from.at[k / 4], row, k % 4 * 2 + lane() / 16));
        }
    }

    // Rounds an accumulator to bf16. The two have the same layout, so no value changes lanes.
    LLMC_DEVICE void round(const WarpTile<1, kColumns>& from) {
#pragma unroll
        for (int i = 0; i < kColumns / 4; i++) {
            const float* pair = &from.at[0][i / 2][i % 2 * 2];
            at[i / 4][i % 4] = pack_bf16x2(pair[0], pair[1]);
        }
    }

    // See `pin` in wgmma_ptx.cuh.
    LLMC_DEVICE void pin_all() {
#pragma unroll
        for (int i = 0; i < kColumns / 4; i++) pin(at[i / 4][i % 4]);
    }

    // CUDA 13.0's ptxas hands the registers of an operand that a loop never changes to other values of that loop. So
    // such a loop changes them each time round, by a zero that the compiler cannot see.
    LLMC_DEVICE void keep_in_loop(uint32_t hidden_zero) {
#pragma unroll
        for (int i = 0; i < kColumns / 4; i++) at[i / 4][i % 4] += hidden_zero;
        pin_all();
    }
};

// A warp's 16 rows of a result. It may be read only after wgmma_wait and pin_all.
template <int kColumns>
struct Accumulator : WarpTile<1, kColumns> {
    using WarpTile<1, kColumns>::at;

    LLMC_DEVICE void pin_all() {
        this->each([&](int r, int c) { pin((*this)(r, c)); });
    }

    // Starts = a * b^T. `a` is Fragments<K> or Panels<64,K>.
    template <class A, int K>
    LLMC_DEVICE void start_dots(const A& a, const Panels<kColumns, K>& b) {
        wgmma<false, false>(at[0], a.columns16(0), b.columns16(0));
#pragma unroll
        for (int k = 1; k < K / 16; k++) wgmma<true, false>(at[0], a.columns16(k), b.columns16(k));
    }

    // Starts += a * b^T.
    template <class A, int K>
    LLMC_DEVICE void start_adding_dots(const A& a, const Panels<kColumns, K>& b) {
#pragma unroll
        for (int k = 0; k < K / 16; k++) wgmma<true, false>(at[0], a.columns16(k), b.columns16(k));
    }

    // Starts += a * b.
    template <class A, int K>
    LLMC_DEVICE void start_adding(const A& a, const Panels<K, kColumns>& b) {
#pragma unroll
        for (int k = 0; k < K / 16; k++) wgmma<true, true>(at[0], a.columns16(k), b.rows16(k));
    }

    // Starts += a^T * b.
    template <int K>
    LLMC_DEVICE void start_adding_transposed(const Panels<K, 64>& a, const Panels<K, kColumns>& b) {
#pragma unroll
        for (int k = 0; k < K / 16; k++) wgmma<true, true, true>(at[0], a.rows16(k), b.rows16(k));
    }
};

// One warp's 16x64 piece of shared memory, through which fragments become whole packets of rows: packet j of a lane is
// at row(j) and column(), so that a warp's store covers four whole lines.
struct alignas(128) WarpStage {
    PanelRow rows[16];

    static LLMC_DEVICE int row(int j) { return 4 * j + lane() / 8; }
    static LLMC_DEVICE int column() { return lane() % 8 * 8; }

    // Columns 16k to 16k + 15, as the words of a fragment.
    LLMC_DEVICE void put(const uint32_t (&words)[4], int k) {
        store_matrices(packet_in(rows, lane() % 16, 2 * k + lane() / 16), words[0], words[1], words[2], words[3]);
    }
    LLMC_DEVICE void get(uint32_t (&words)[4], int k) {
        load_matrices(words, packet_in(rows, lane() % 16, 2 * k + lane() / 16));
    }

    template <int kColumns>
    LLMC_DEVICE void put(const Fragments<kColumns>& from, int panel) {
        __syncwarp();
#pragma unroll
        for (int k = 0; k < 4; k++) put(from.at[4 * panel + k], k);
        __syncwarp();
    }

    LLMC_DEVICE uint4* place_of(int j) { return packet_in(rows, row(j), lane() % 8); }
    LLMC_DEVICE Packed128<bf16> packet(int j) { return as_packed<bf16>(*place_of(j)); }

    // The sums of all 16 rows, on the tensor cores: the transpose times a column of ones. A lane gets those of
    // summed_column() and of the column 8 further on.
    static LLMC_DEVICE int summed_column() { return lane() % 4 * 16 + lane() / 4; }
    LLMC_DEVICE float2 column_sums() {
        float sums[4] = {};
#pragma unroll
        for (int k = 0; k < 4; k++) {
            uint32_t transposed[4];
            load_matrices_transposed(transposed, packet_in(rows, lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
            const uint32_t picks = lane() / 8 == k ? kTwoOnes : 0;
            mma_bf16(sums, transposed, picks, picks);
        }
        return {sums[0], sums[2]};
    }
    LLMC_DEVICE void store_column_sums(float* to) {
        const float2 sums = column_sums();
        to[summed_column()] = sums.x;
        to[summed_column() + 8] = sums.y;
    }
};

// One arrival for a whole warp, once all its lanes are done.
LLMC_DEVICE void arrive_as_warp(Mbarrier& barrier) {
    __syncwarp();
    if (lane() == 0) barrier.arrive();
}

// The mbarriers of a ring of slots in shared memory. The producer waits on `empty`, and its one arrival on `full`
// announces the bytes that TMA will bring. Every consumer warp waits on `full`, reads the slot, and arrives on `empty`.
template <int kSlots>
struct RingBarriers {
    Mbarrier full[kSlots], empty[kSlots];

    LLMC_DEVICE void init(int consumer_warps, int producers = 1) {
        for (int slot = 0; slot < kSlots; slot++) {
            full[slot].init(producers);
            empty[slot].init(consumer_warps);
        }
    }
};

// One thread's place in a ring. Each call waits for the next slot, moves on, and returns that slot. A barrier goes
// through one phase in each lap, so the lap's parity says which phase to wait for. The producer waits for the previous
// lap's release, which a new barrier counts as done.
template <int kSlots>
class RingCursor {
  public:
    LLMC_DEVICE int wait_empty(RingBarriers<kSlots>& ring) {
        ring.empty[slot_].wait(lap_ ^ 1);
        return advance();
    }
    LLMC_DEVICE int wait_full(RingBarriers<kSlots>& ring) {
        ring.full[slot_].wait(lap_);
        return advance();
    }

  private:
    LLMC_DEVICE int advance() {
        const int taken = slot_++;
        if (slot_ == kSlots) slot_ = 0, lap_ ^= 1;
        return taken;
    }
    int slot_ = 0, lap_ = 0;
};

// Swizzled panels must start on a multiple of 1024 bytes, which a launch's shared memory need not.
template <class Shared>
inline constexpr size_t kSharedBytes = sizeof(Shared) + 1024;

template <class Shared>
LLMC_DEVICE Shared& aligned_shared() {
    char* base = dynamic_shared<char>();
    return *reinterpret_cast<Shared*>(base + (0u - shared_address(base)) % 1024);
}

}  // namespace llmc::cuda::sm90
