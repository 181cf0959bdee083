// A matrix product on Hopper, in bf16 or FP8, whose epilogue costs no tensor-core time. A block works through 128x256
// tiles, and a cluster of two shares each tile of `b`. Two warpgroups multiply and leave each finished tile, rounded to
// bf16, in shared memory. Other warps run the epilogue on it while the next is multiplied, and one feeds the ring.
#pragma once

#include "llmc/cuda/product.h"
#include "llmc/hopper/tiles.cuh"

namespace llmc::cuda::hopper_matmul {

using namespace hopper;

// A step is one panel deep: 64 values in bf16, and 128 in FP8, which the copy engine moves as 64 pairs.
inline constexpr int kTileRows = 128, kTileColumns = 256, kStages = 3, kMultiplyingWarps = 8;
inline constexpr int kTilePanels = kTileColumns / kPanelColumns, kStripRows = 16, kSideSlots = 4;

// On an H100 one warp issues an instruction about every third cycle, so the three that are spare in the feeding
// warpgroup keep up with a light epilogue only. A heavy one gets eight. Then the launch cannot give each thread the 154
// registers that ptxas wants for a product 256 wide, so it is done in halves, which costs 6%.
template <class Epilogue>
struct Roles {
    static constexpr bool kHeavy = Epilogue::kHeavy;
    static constexpr int kFirstFinisher = kHeavy ? 4 : 1, kFinishers = kHeavy ? 8 : 3;
    static constexpr int kFirstMultiplier = kFirstFinisher + kFinishers,
                         kThreads = 32 * (kFirstMultiplier + kMultiplyingWarps);
};

// The type of `a`. With FP8, `b` is e4m3 and not transposed.
template <class A, bool kTransposed = false>
struct Factors {
    using Left = A;
    static constexpr bool kFp8 = sizeof(A) == 1, kTransposedB = kTransposed;
};

// An epilogue warp's part of a tile: kStripRows rows, in each of which a lane has the same 8 columns.
struct Strip {
    int first_row, tile_column, M, N;

    LLMC_DEVICE int column() const { return tile_column + 8 * lane(); }
    LLMC_DEVICE int own_rows() const { return column() < N ? M - first_row : 0; }  // those below it are in the matrix
    LLMC_DEVICE int64_t index() const { return int64_t{first_row} * N + column(); }
};

// An Epilogue is called as (state, strip, the warp's next strip, results), where State lasts from strip to strip. It
// calls results.await(), and then results(r) gives this lane's packet of row r, inside the matrix or not. Only one that
// says kBiased may be given a product with a bias.
struct Store {
    static constexpr bool kBiased = true, kHeavy = false;
    struct State {};
    bf16* out;

    template <class Results>
    LLMC_DEVICE void operator()(State&, const Strip& strip, const Strip&, Results& results) const {
        bf16* const corner = out + strip.index();
        results.await();
#pragma unroll 8
        for (int r = 0; r < kStripRows; r++) store128_if(r < strip.own_rows(), corner + r * strip.N, results(r));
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
    const float* unscale;  // FP8: the product's factor is *unscale * scale, a power of two
    float scale;
    Epilogue epilogue;
};

template <class Types>
struct Shared {
    struct Stage {
        Panels<64, 64> a[2];
        std::conditional_t<Types::kTransposedB, Panels<64, kTileColumns>, Panels<kTileColumns, 64>> b;
    } stages[kStages];
    WarpStage results[kMultiplyingWarps][kTilePanels];
    uint4 side[kMultiplyingWarps][kSideSlots][32];  // for a heavy epilogue's own copies, a packet to a lane
    uint4 bias[kStages][kTileColumns / 8];          // comes with a tile's first stage
    RingBarriers<kStages> ring;
    RingBarriers<1> result_rings[kMultiplyingWarps];
};

// Sums in bf16 start from the bias, so that they are rounded once. FP8 leaves it to the epilogue's warps.
template <class Types, class Epilogue>
inline constexpr bool kStartsFromBias = Epilogue::kBiased && !Types::kFp8;

template <class Types, class Epilogue>
LLMC_DEVICE void produce(const Job<Epilogue>& job, Shared<Types>& shared) {
    RingCursor<kStages> cursor;
    int2 next = job.order.corner(blockIdx.x / 2);
    for (int n = blockIdx.x / 2; n < job.order.count(); n += gridDim.x / 2) {
        const int2 corner = next;
        next = job.order.corner(n + gridDim.x / 2);
        // Three stages do not cover the way from memory, so an operand's first user sends for it a tile ahead.
        const bool sends_for_a = next.y == 0 && next.x < job.M;
        const bool sends_for_b = job.order.band > 1 && next.x / (2 * kTileRows) % job.order.band == 0;
        for (int k = 0; k < job.steps * 64; k += 64) {
            const int slot = cursor.claim(shared.ring);
            auto& stage = shared.stages[slot];
            Barrier& landed = shared.ring.full[slot];
            const bool with_bias = kStartsFromBias<Types, Epilogue> && k == 0 && job.bias;
            const int bias_bytes = with_bias ? 2 * min(+kTileColumns, job.N - corner.y) : 0;
            landed.arrive_expecting(sizeof stage + bias_bytes);
            if (with_bias) fetch_bytes(shared.bias[slot], job.bias + corner.y, bias_bytes, landed);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                stage.a[half].fetch(job.a, k, corner.x + 64 * half, 0, landed);
                const int panel = blockIdx.x % 2 * 2 + half, column = corner.y + panel * kPanelColumns;
                fetch_panel_for_pair(reinterpret_cast<char*>(&stage.b) + panel * kPanelBytes, job.b,
                                     Types::kTransposedB ? column : k, Types::kTransposedB ? k : column, landed);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int column = next.y + (blockIdx.x % 2 * 2 + half) * kPanelColumns;
                if (sends_for_a) prefetch_panel(job.a, k, next.x + 64 * half);
                if (sends_for_b)
                    prefetch_panel(job.b, Types::kTransposedB ? column : k, Types::kTransposedB ? k : column);
            }
        }
    }
}

// In both blocks of the pair, since either's copies fill the slot.
template <int kSlots>
LLMC_DEVICE void release_in_pair(RingBarriers<kSlots>& ring, int slot) {
    if (lane() < 2) ring.empty[slot].arrive_in_block(lane());
}

template <class Types, int kParts, bool kAdd>
LLMC_DEVICE void start_step(Accumulator<kTileColumns>& sums, const typename Shared<Types>::Stage& stage, int group) {
    begin_products();
#pragma unroll
    for (int i = 0; i < 4 * kParts; i++) {
        constexpr int kGroups = kTileColumns / 8 / kParts;
        const int k = i / kParts, part = i % kParts;
        auto& d = reinterpret_cast<float(&)[kGroups][4]>(sums.at[0][part * kGroups]);
        const uint64_t a = stage.a[group].columns16(k);
        const uint64_t b =
            (Types::kTransposedB ? stage.b.rows16(k) : stage.b.columns16(k)) + part * sizeof stage.b / 2 / 16;
        const auto start = [&](auto add) {
            if constexpr (Types::kFp8) {
                wgmma_fp8<add(), typename Types::Left, e4m3>(d, a, b);
            } else {
                wgmma<add(), Types::kTransposedB>(d, a, b);
            }
        };
        k == 0 ? start(std::bool_constant<kAdd>{}) : start(std::true_type{});
    }
    commit_products();
}

LLMC_DEVICE void start_from_bias(Accumulator<kTileColumns>& sums, const uint4* bias) {
#pragma unroll
    for (int first = 0; first < kTileColumns / 8; first += 4) {
        uint32_t pairs[4];
        load_matrices(pairs, bias + first + lane() / 8);  // all rows of a matrix are the same
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const float2 pair = unpack_pair<bf16>(pairs[i / 4]);
            sums.at[0][first + i / 4][i % 4] = i % 2 == 0 ? pair.x : pair.y;
        }
    }
}

template <class Types, class Epilogue>
LLMC_DEVICE void multiply_tiles(const Job<Epilogue>& job, Shared<Types>& shared, int warp) {
    constexpr bool kFromBias = kStartsFromBias<Types, Epilogue>;
    RingCursor<kStages> cursor;
    constexpr int kParts = Epilogue::kHeavy ? 2 : 1;
    RingCursor<1> result_cursor;
    for (int n = blockIdx.x / 2; n < job.order.count(); n += gridDim.x / 2) {
        Accumulator<kTileColumns> sums;
        int slot = cursor.take(shared.ring);
        if constexpr (kFromBias) {
            if (job.bias) start_from_bias(sums, shared.bias[slot]);
            sums.pin_all();
        }
        start_step<Types, kParts, kFromBias>(sums, shared.stages[slot], warp / 4);
#pragma unroll 1
        for (int step = 1; step < job.steps; step++) {
            // While a step is late, the one before it should not hold up the copies behind it.
            const int previous = slot;
            const bool is_late = !cursor.can_take(shared.ring);
            if (is_late) {
                wait_for_products<0>();
                release_in_pair(shared.ring, previous);
            }
            slot = cursor.take(shared.ring);
            start_step<Types, kParts, true>(sums, shared.stages[slot], warp / 4);
            wait_for_products<1>();
            if (!is_late) release_in_pair(shared.ring, previous);
        }
        result_cursor.claim(shared.result_rings[warp]);
        wait_for_products<0>();
        sums.pin_all();
        release_in_pair(shared.ring, slot);
#pragma unroll
        for (int k = 0; k < kTileColumns / 16; k++) {
            const float *left = sums.at[0][2 * k], *right = sums.at[0][2 * k + 1];
            store_matrices(packet_in(shared.results[warp][k / 4].rows, lane() % 16, k % 4 * 2 + lane() / 16),
                           pack_bf16x2(left[0], left[1]), pack_bf16x2(left[2], left[3]),
                           pack_bf16x2(right[0], right[1]), pack_bf16x2(right[2], right[3]));
        }
        arrive_as_warp(shared.result_rings[warp].full[0]);
    }
}

template <bool kFp8>
struct Results {
    Barrier* full = nullptr;
    PanelRow* rows = nullptr;  // of this lane's panel
    uint4* side = nullptr;     // this lane's first slot; the others follow 32 apart
    int lap = 0;
    uint32_t scale = 0;  // FP8: twice, as bf16
    Packed128<bf16> bias{};

    LLMC_DEVICE void await() { full->wait(lap); }
    LLMC_DEVICE Packed128<bf16> operator()(int r) const {
        Packed128<bf16> packet = as_packed<bf16>(*packet_in(rows, r, lane() % 8));
#pragma unroll
        for (int w = 0; w < 4 && kFp8; w++) packet.words[w] = fma_bf16x2(packet.words[w], scale, bias.words[w]);
        return packet;
    }
};

template <class Types, class Epilogue>
LLMC_DEVICE void finish_tiles(const Job<Epilogue>& job, Shared<Types>& shared, int warp) {
    Results<Types::kFp8> results;
    if (Types::kFp8) results.scale = pack_bf16x2(*job.unscale * job.scale, *job.unscale * job.scale);
    constexpr int kFinishingWarps = Roles<Epilogue>::kFinishers;
    results.side = &shared.side[warp][0][lane()];
    typename Epilogue::State state{};
    const auto strip_of = [&](int2 corner, int strip) {
        return Strip{corner.x + kStripRows * strip, corner.y, job.M, job.N};
    };
    int2 next = job.order.corner(blockIdx.x / 2);
    for (int n = blockIdx.x / 2; n < job.order.count(); n += gridDim.x / 2, results.lap ^= 1) {
        const int2 corner = next;
        next = job.order.corner(n + gridDim.x / 2);
        if (Types::kFp8 && Epilogue::kBiased && job.bias && corner.y + 8 * lane() < job.N) {
            results.bias = load128(job.bias + corner.y + 8 * lane());
        }
#pragma unroll 1
        for (int strip = warp; strip < kMultiplyingWarps; strip += kFinishingWarps) {
            const bool is_last = strip + kFinishingWarps >= kMultiplyingWarps;
            results.full = shared.result_rings[strip].full;
            results.rows = shared.results[strip][lane() / 8].rows;
            job.epilogue(state, strip_of(corner, strip),
                         is_last ? strip_of(next, warp) : strip_of(corner, strip + kFinishingWarps), results);
            arrive_as_warp(shared.result_rings[strip].empty[0]);
        }
    }
}

template <class Types, class Epilogue>
__global__ void __launch_bounds__(Roles<Epilogue>::kThreads, 1) kernel(const __grid_constant__ Job<Epilogue> job) {
    auto& shared = aligned_shared<Shared<Types>>();
    if (threadIdx.x == 0) shared.ring.init(2 * kMultiplyingWarps);
    if (threadIdx.x < kMultiplyingWarps) shared.result_rings[threadIdx.x].init(1);
    sync_cluster();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int warp = warp_in_block();
    using Warps = Roles<Epilogue>;
    if (warp < Warps::kFirstFinisher) {
        if (Warps::kHeavy) shrink_registers<32>();
        if (threadIdx.x == 0) produce(job, shared);
        __syncwarp();
        sync_cluster();
    } else if (warp < Warps::kFirstMultiplier) {
        if (Warps::kHeavy) shrink_registers<64>();
        finish_tiles(job, shared, warp - Warps::kFirstFinisher);
        wait_for_copies<0>();
        sync_cluster();
    } else {
        if (Warps::kHeavy) grow_registers<160>();
        multiply_tiles(job, shared, warp - Warps::kFirstMultiplier);
        sync_cluster();
    }
}

inline int64_t row_bytes(const Product& p) { return p.K * (p.is_fp8() ? 1 : 2); }

// Whether this kernel can do a product, and has the tiles to fill the card. The epilogue takes the place of `out`.
inline bool suits(const Product& p) {
    const DeviceLimits& limits = device_limits();
    return limits.arch == 90 && p.type == DType::BF16 && !p.a.transposed && p.N % 8 == 0 && row_bytes(p) % 16 == 0 &&
           p.M < (1 << 30) && p.N < (1 << 26) && aligned16(p.a.data, p.b.data, p.bias, p.out) &&
           2 * ceil_div(p.M, kTileRows) * ceil_div(p.N, kTileColumns) >= limits.sm_count;
}

// A `b` that does not stay in L2 should serve more rows each time it is read. The best of 1 to 32 on an H100.
inline int choose_band(const Product& p) { return p.N * row_bytes(p) > device_limits().l2_bytes / 4 ? 8 : 4; }

template <class Types, class Epilogue>
void multiply(const Product& p, const Epilogue& epilogue, cudaStream_t stream) {
    const int64_t pairs = row_bytes(p) / 2;
    const Job<Epilogue> job{
        make_tensor_map(p.a.data, pairs, p.M),
        Types::kTransposedB ? make_tensor_map(p.b.data, p.N, p.K) : make_tensor_map(p.b.data, pairs, p.N),
        static_cast<int>(p.M),
        static_cast<int>(p.N),
        static_cast<int>(ceil_div(pairs, 64)),
        {static_cast<int>(ceil_div(p.M, 2 * kTileRows)), static_cast<int>(ceil_div(p.N, kTileColumns)), choose_band(p)},
        static_cast<const bf16*>(p.bias),
        p.unscale,
        p.blend.scale,
        epilogue};
    const auto blocks = static_cast<unsigned>(2 * std::min(job.order.count(), device_limits().sm_count / 2));
    launch(kernel<Types, Epilogue>, {blocks, Roles<Epilogue>::kThreads, kSharedBytes<Shared<Types>>, stream, true, 2},
           job);
}

// Whether it also beats cuBLASLt with no epilogue to save. On an H100 it does in FP8, and in bf16 on short sums, where
// storing a tile takes much of the time; given whole tiles, and enough rounds of them for the last not to matter.
inline bool wins_plainly(const Product& p) {
    const bool fills =
        p.N % kTileColumns == 0 && ceil_div(p.M, kTileRows) * (p.N / kTileColumns) >= 8 * device_limits().sm_count;
    return suits(p) && p.out_type == DType::BF16 && (p.is_fp8() || (fills && p.K <= 1024));
}

template <class E>
void multiply_plainly(const Product& p, cudaStream_t stream) {
    const Store store{static_cast<E*>(p.out)};
    if (p.a.fp8 == Fp8Format::E4M3) return multiply<Factors<e4m3>>(p, store, stream);
    if (p.a.fp8 == Fp8Format::E5M2) return multiply<Factors<e5m2>>(p, store, stream);
    p.b.transposed ? multiply<Factors<E, true>>(p, store, stream) : multiply<Factors<E>>(p, store, stream);
}

}  // namespace llmc::cuda::hopper_matmul
