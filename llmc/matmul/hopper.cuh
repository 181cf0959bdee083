// A bf16 matrix product on Hopper whose epilogue costs no tensor-core time. A block works through 128x256 tiles, and a
// cluster of two shares each tile of `b`. When a tile is finished its warps round it into spare registers, start the
// next tile's products, and hand the old one to the epilogue a packet at a time while those run.
#pragma once

#include "llmc/cuda/product.h"
#include "llmc/hopper/tiles.cuh"

namespace llmc::cuda::hopper_matmul {

using namespace hopper;

inline constexpr int kTileRows = 128, kTileColumns = 256, kStep = 64, kStages = 4, kConsumerWarps = 8;
inline constexpr int kTilePanels = kTileColumns / kPanelColumns;

// Where an epilogue is: packet j (of 4) of a lane, in panel `panel` of its warp's 16 rows.
struct Spot {
    int warp_row, tile_column, panel, j;
    int M, N;

    LLMC_DEVICE int row() const { return warp_row + WarpStage::row(j); }
    LLMC_DEVICE int panel_column() const { return tile_column + panel * kPanelColumns; }
    LLMC_DEVICE int column() const { return panel_column() + WarpStage::column(); }
    LLMC_DEVICE bool inside() const { return row() < M && column() < N; }
    LLMC_DEVICE int64_t index() const { return int64_t{row()} * N + column(); }
};

// An Epilogue has a per-thread State, and is called with every packet of the rounded product, inside the matrix or not:
//   operator()(State&, const Spot&, packet, side packet)
// If kReadsSide, the side packet comes from the same place in its matrix `side`, and the product takes no bias.
struct EpilogueDefaults {
    static constexpr bool kReadsSide = false;
    struct State {};
    template <class AnyState>
    LLMC_DEVICE void begin(AnyState&, const Spot&) const {}  // before a tile's first packet
};

struct Store : EpilogueDefaults {
    bf16* out;

    LLMC_DEVICE void operator()(State&, const Spot& spot, Packed128<bf16> packet, Packed128<bf16>) const {
        if (spot.inside()) store128(out + spot.index(), packet);
    }
};

// Tiles go down a band of rows and then across, so that the tiles in flight share their operands in L2.
struct TileOrder {
    int pairs_down, across, band;

    LLMC_HOST_DEVICE int count() const { return pairs_down * across; }
    LLMC_DEVICE int2 corner(int n) const {
        if (n >= count()) return {pairs_down * 2 * kTileRows, 0};
        const int first = n / (band * across) * band, within = n - first * across, size = min(band, pairs_down - first);
        return {(2 * (first + within % size) + static_cast<int>(blockIdx.x % 2)) * kTileRows,
                within / size * kTileColumns};
    }
};

template <class Epilogue>
struct Job {
    TensorMap a, b;
    int M, N, steps;
    TileOrder order;
    const bf16* bias;
    Epilogue epilogue;
};

template <bool kTransposedB>
struct Shared {
    struct Stage {
        Panels<64, kStep> a[2];
        std::conditional_t<kTransposedB, Panels<kStep, kTileColumns>, Panels<kTileColumns, kStep>> b;
    } stages[kStages];
    WarpStage results[kConsumerWarps];
    uint4 side[kConsumerWarps][4][32];  // each lane's next four side packets, or the next tile's bias
    RingBarriers<kStages> ring;
};

template <bool kTransposedB, class Epilogue>
LLMC_DEVICE void produce(const Job<Epilogue>& job, Shared<kTransposedB>& shared) {
    RingCursor<kStages> cursor;
    for (int n = blockIdx.x / 2; n < job.order.count(); n += gridDim.x / 2) {
        const int2 corner = job.order.corner(n);
        for (int k = 0; k < job.steps * kStep; k += kStep) {
            const int slot = cursor.claim(shared.ring);
            auto& stage = shared.stages[slot];
            Barrier& landed = shared.ring.full[slot];
            landed.arrive_expecting(sizeof stage);
            for (int half = 0; half < 2; half++) {
                stage.a[half].fetch(job.a, k, corner.x + 64 * half, 0, landed);
                const int panel = blockIdx.x % 2 * 2 + half, column = corner.y + panel * kPanelColumns;
                fetch_panel_for_pair(reinterpret_cast<char*>(&stage.b) + panel * kPanelBytes, job.b,
                                     kTransposedB ? column : k, kTransposedB ? k : column, landed);
            }
        }
    }
}

template <bool kTransposedB, class Epilogue>
class Consumer {
  public:
    LLMC_DEVICE Consumer(const Job<Epilogue>& job, Shared<kTransposedB>& shared, int warp)
        : job_(job), shared_(shared), warp_(warp) {}

    // One more round than there are tiles: the last only drains the epilogue.
    LLMC_DEVICE void run() {
        const int stride = gridDim.x / 2, count = job_.order.count();
        Fragments<kTileColumns> finished = {};
        int2 finished_corner = job_.order.corner(count), corner = job_.order.corner(blockIdx.x / 2);
        fetch_bias(corner);
        for (int n = blockIdx.x / 2; n < count + stride; n += stride) {
            const int2 next_corner = job_.order.corner(n + stride);
            const int steps = n < count ? job_.steps : 0;
            Accumulator<kTileColumns> sums;
            start_from_bias(sums);
            fetch_bias(next_corner);
            typename Epilogue::State state{};
            job_.epilogue.begin(state, spot(finished_corner, 0, 0));
            int step = 0, in_use = -1;
#pragma unroll
            for (int part = 0; part <= 2 * kTilePanels; part++) {
                const int end = (steps * (part + 1) + 2 * kTilePanels) / (2 * kTilePanels + 1);
#pragma unroll 1
                for (; step < end; step++) in_use = multiply(sums, in_use);
                if (part < 2 * kTilePanels) finish_half_panel(finished, state, part, finished_corner, corner);
            }
            wait_for_products<0>();
            sums.pin_all();
            release(in_use);
            finished.round(sums);
            finished_corner = corner;
            corner = next_corner;
        }
    }

  private:
    // Starts one step, and releases the stage of the step before it.
    LLMC_DEVICE int multiply(Accumulator<kTileColumns>& sums, int previous) {
        const int slot = cursor_.take(shared_.ring);
        const auto& stage = shared_.stages[slot];
        begin_products();
        if constexpr (kTransposedB) {
            sums.start_adding(stage.a[warp_ / 4], stage.b);
        } else {
            sums.start_adding_dots(stage.a[warp_ / 4], stage.b);
        }
        commit_products();
        wait_for_products<1>();
        release(previous);
        return slot;
    }

    LLMC_DEVICE void release(int slot) {
        if (slot >= 0 && lane() < 2) shared_.ring.empty[slot].arrive_in_block(lane());
    }

    LLMC_DEVICE Spot spot(int2 corner, int panel, int j) const {
        return {corner.x + 16 * warp_, corner.y, panel, j, job_.M, job_.N};
    }

    LLMC_DEVICE void finish_half_panel(const Fragments<kTileColumns>& finished, typename Epilogue::State& state,
                                       int part, int2 corner, int2 next_corner) {
        const int panel = part / 2;
        WarpStage& stage = shared_.results[warp_];
        if (part % 2 == 0) stage.put(finished, panel);
#pragma unroll
        for (int j = part % 2 * 2; j < part % 2 * 2 + 2; j++) {
            uint4& side = shared_.side[warp_][j][lane()];
            if constexpr (Epilogue::kReadsSide) wait_for_copies<3>();
            job_.epilogue(state, spot(corner, panel, j), stage.packet(j), as_packed<bf16>(side));
            if constexpr (Epilogue::kReadsSide) {
                const Spot next = panel + 1 < kTilePanels ? spot(corner, panel + 1, j) : spot(next_corner, 0, j);
                copy16_async(&side, job_.epilogue.side + (next.inside() ? next.index() : 0), next.inside());
                commit_copies();
            }
        }
    }

    LLMC_DEVICE void fetch_bias(int2 corner) {
        if (Epilogue::kReadsSide || !job_.bias) return;
        const int column = corner.y + 8 * lane();
        __syncwarp();
        copy16_async(&shared_.side[warp_][0][lane()], job_.bias + (column < job_.N ? column : 0), column < job_.N);
        commit_copies();
    }

    LLMC_DEVICE void start_from_bias(Accumulator<kTileColumns>& sums) {
        if (!Epilogue::kReadsSide && job_.bias) {
            wait_for_copies<0>();
            __syncwarp();
            const auto* pairs = reinterpret_cast<const uint32_t*>(shared_.side[warp_][0]) + lane() % 4;
            sums.each([&](int r, int c) {
                const float2 pair = unpack_pair<bf16>(pairs[c / 2 * 4]);
                sums(r, c) = c % 2 == 0 ? pair.x : pair.y;
            });
        }
        sums.pin_all();
    }

    const Job<Epilogue>& job_;
    Shared<kTransposedB>& shared_;
    const int warp_;
    RingCursor<kStages> cursor_;
};

template <bool kTransposedB, class Epilogue>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Job<Epilogue> job) {
    auto& shared = aligned_shared<Shared<kTransposedB>>();
    if (threadIdx.x == 0) shared.ring.init(2 * kConsumerWarps);
    sync_cluster();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int warp = warp_in_block();
    if (warp < 4) {
        shrink_registers<24>();
        if (threadIdx.x == 0) produce(job, shared);
        __syncwarp();
        sync_cluster();
    } else {
        grow_registers<240>();
        Consumer<kTransposedB, Epilogue>(job, shared, warp - 4).run();
        wait_for_copies<0>();
        sync_cluster();
    }
}

// Whether this kernel can do a product, and has the tiles to fill the card. The epilogue takes the place of `out`.
inline bool suits(const Product& p) {
    const DeviceLimits& limits = device_limits();
    return limits.arch == 90 && p.type == DType::BF16 && !p.a.transposed && p.N % 8 == 0 && p.K % 8 == 0 &&
           p.M < (1 << 30) && aligned16(p.a.data, p.b.data, p.bias, p.out) &&
           2 * ceil_div(p.M, kTileRows) * ceil_div(p.N, kTileColumns) >= limits.sm_count;
}

// A `b` that stays in L2 is best swept across; a larger one should serve many rows each time it is read.
inline int choose_band(const Product& p) { return p.N * p.K * 2 > device_limits().l2_bytes / 4 ? 16 : 1; }

template <bool kTransposedB, class Epilogue>
void multiply(const Product& p, const Epilogue& epilogue, cudaStream_t stream, int band = 0) {
    const Job<Epilogue> job{make_tensor_map(p.a.data, sizeof(bf16), p.K, p.M),
                            make_tensor_map(p.b.data, sizeof(bf16), kTransposedB ? p.N : p.K, kTransposedB ? p.K : p.N),
                            static_cast<int>(p.M),
                            static_cast<int>(p.N),
                            static_cast<int>(ceil_div(p.K, kStep)),
                            {static_cast<int>(ceil_div(p.M, 2 * kTileRows)),
                             static_cast<int>(ceil_div(p.N, kTileColumns)), band > 0 ? band : choose_band(p)},
                            static_cast<const bf16*>(p.bias),
                            epilogue};
    const auto blocks = static_cast<unsigned>(2 * std::min(job.order.count(), device_limits().sm_count / 2));
    launch(kernel<kTransposedB, Epilogue>,
           {blocks, 3 * kWarpgroup, kSharedBytes<Shared<kTransposedB>>, stream, true, 2}, job);
}

}  // namespace llmc::cuda::hopper_matmul
