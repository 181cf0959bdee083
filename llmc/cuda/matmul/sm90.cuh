// A persistent, warp-specialised GEMM for Hopper, in bf16 or FP8, whose epilogue overlaps the next tile's main loop.
//
// Tiles. There is one block for each SM, and it works through 128x256 tiles of the result. A step of the main loop adds
// 64 terms (128 in FP8) from one stage of shared memory: 128 rows of `a` and 256 of `b`, 48 KiB in all. Blocks come in
// clusters of two, one tile above the other, so both need the same `b`. Each loads half of it and sends it to both by
// TMA multicast, which saves a third of the reads from L2.
//
// Roles. One thread of the first warpgroup is the producer, and issues every TMA load. The other two warpgroups are the
// consumers. Each multiplies 64x256 of the tile by wgmma, into 128 accumulator registers a thread.
//
// Barriers. The four stages form an mbarrier ring. A stage's `full` completes when its bytes have landed, from either
// block. Its `empty` takes an arrival from each consumer warp of both blocks, since a multicast overwrites the stage in
// both. The bias has one buffer, which lands with a tile's first stage and has an `empty` barrier of its own.
//
// Schedule. As a rule it is static: the clusters take pairs of tiles round-robin. During the backward pass NCCL may
// hold some SMs, and the schedule is then dynamic: clusters draw their pairs from a counter, so that one which starts
// late finds nothing left, and the producer tells the consumers with each tile's first stage. A tile has the same bits
// whoever computes it. That costs 1% on an H200, and so is a kernel of its own.
//
// Epilogue. A finished tile is rounded to bf16 and stays in 64 more registers, and the next tile starts at once. While
// a step of that one is in the tensor cores, the warp does a sixteenth of the old tile's epilogue. So the tensor cores
// do not stand idle for it. sm90_epilogue.cuh has the interface.
#pragma once

#include "llmc/cuda/common/cluster.cuh"
#include "llmc/cuda/common/gemm.h"
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/sm90_epilogue.cuh"
#include "llmc/ops/kernel_choice.h"

namespace llmc::cuda::sm90_gemm {

// A step is one panel deep: 64 values in bf16, and 128 in FP8, which TMA moves as 64 pairs.
inline constexpr int kStages = 4, kConsumerWarps = 8;

// The type of `a`. With FP8, `b` is e4m3 and not transposed.
template <class A, bool kTransposed = false>
struct OperandTypes {
    using Left = A;
    static constexpr bool kFp8 = sizeof(A) == 1, kTransposedB = kTransposed;
    static constexpr bool kOfGradient = kTransposed || std::is_same_v<A, e5m2>;
};

// The order of the tiles, also called rasterisation or a swizzle. They go down a band of rows and then across, so that
// the tiles in flight share their operands in L2. It counts pairs of tiles, one for each block of a cluster.
struct TileOrder {
    int pairs_down, across, band;

    LLMC_HOST_DEVICE int count() const { return pairs_down * across; }
    // The first row and column of this block's tile of pair n.
    LLMC_DEVICE int2 corner(int n) const {
        const int first = n / (band * across) * band, within = n - first * across, size = min(band, pairs_down - first);
        return {(2 * (first + within % size) + static_cast<int>(blockIdx.x % 2)) * kTileRows,
                within / size * kTileColumns};
    }
};

template <class Epilogue>
struct Job {
    TensorMap a, b;
    int M, N, steps;  // steps of K
    TileOrder order;
    unsigned* counter;  // of a dynamic schedule
    const bf16* bias;
    const float* unscale;  // FP8: the result is multiplied by *unscale * scale, which bf16 must hold
    float scale;
    Epilogue epilogue;
};

// A block's shared memory: 192 KiB of stages, and 32 KiB through which the epilogue stores.
template <class Types>
struct Shared {
    struct Stage {
        Panels<64, 64> a[2];  // one for each consumer warpgroup
        std::conditional_t<Types::kTransposedB, Panels<64, kTileColumns>, Panels<kTileColumns, 64>> b;
    } stages[kStages];
    WarpStage warp_stages[kConsumerWarps][2];
    uint4 bias[kTileColumns / 8];  // lands with a tile's first stage
    Mbarrier bias_empty;
    RingBarriers<kStages> ring;
    int2 corners[kStages];  // of the tile that starts in each stage; x < 0: there are no more
    float2 drawn[2];        // the pair that the cluster's first block has drawn, double-buffered
    ClusterBarrier drawn_full[2];
};

// Sums in bf16 start from the bias, so that they are rounded once. FP8 sums keep too few bits for that.
template <class Types, class Epilogue>
inline constexpr bool kStartsFromBias = Epilogue::kBiased && !Types::kFp8 && !Types::kTransposedB;

// The pair of tiles that this cluster takes at its turn. The ring keeps the two producers within kStages steps of each
// other, so with that many in a tile, two buffers are enough.
template <bool kDynamic, class Types, class Epilogue>
LLMC_DEVICE int next_pair(const Job<Epilogue>& job, Shared<Types>& shared, int turn) {
    if (!kDynamic) return static_cast<int>(blockIdx.x / 2 + gridDim.x / 2 * turn);
    if (blockIdx.x % 2 == 1) {
        dsmem_wait(&shared.drawn_full[turn % 2], 1, turn / 2);
        return __float_as_int(shared.drawn[turn % 2].x);
    }
    // Each cluster draws one number too many, and the last of all wraps the counter to zero.
    const int n = static_cast<int>(atomicInc(job.counter, job.order.count() + gridDim.x / 2 - 1));
    dsmem_send(1, &shared.drawn[turn % 2], {__int_as_float(n), 0}, &shared.drawn_full[turn % 2]);
    return n;
}

// The producer thread. In each step it loads both halves of this block's `a`, and two of the four panels of `b`.
template <bool kDynamic, class Types, class Epilogue>
LLMC_DEVICE void produce(const Job<Epilogue>& job, Shared<Types>& shared) {
    RingCursor<kStages> cursor;
    for (int turn = 0, n = 0; (n = next_pair<kDynamic>(job, shared, turn)) < job.order.count(); turn++) {
        const int2 corner = job.order.corner(n);
        for (int k = 0; k < job.steps * 64; k += 64) {
            const int slot = cursor.wait_empty(shared.ring);
            auto& stage = shared.stages[slot];
            Mbarrier& full = shared.ring.full[slot];
            const bool with_bias = kStartsFromBias<Types, Epilogue> && k == 0 && job.bias;
            const int bias_bytes = with_bias ? 2 * min(+kTileColumns, job.N - corner.y) : 0;
            if (kDynamic && k == 0) shared.corners[slot] = corner;
            // The whole stage counts here, including the half of `b` that the other block sends.
            full.arrive_expecting(sizeof stage + bias_bytes);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                stage.a[half].tma_load(job.a, k, corner.x + 64 * half, 0, full);
                const int panel = blockIdx.x % 2 * 2 + half;
                const int column = Epilogue::kInterleavesHalves
                                       ? (half * job.N + corner.y) / 2 + panel / 2 * kPanelColumns
                                       : corner.y + panel * kPanelColumns;
                tma_multicast_panel(reinterpret_cast<char*>(&stage.b) + panel * kPanelBytes, job.b,
                                    Types::kTransposedB ? column : k, Types::kTransposedB ? k : column, full);
            }
            if (!with_bias) continue;
            shared.bias_empty.wait(~turn & 1);
            tma_load_bytes(shared.bias, job.bias + corner.y, bias_bytes, full);
        }
    }
    if (!kDynamic) return;
    const int slot = cursor.wait_empty(shared.ring);
    shared.corners[slot] = {-1, 0};
    shared.ring.full[slot].arrive();
}

// Frees a slot in both blocks of the cluster, since either's multicast fills it.
template <int kSlots>
LLMC_DEVICE void release_in_pair(RingBarriers<kSlots>& ring, int slot) {
    if (lane() < 2) ring.empty[slot].arrive_in_block(lane());
}

// Issues one step: four wgmmas, each 32 bytes deep. Unless kAdd, the first overwrites the sums, so they need no
// clearing.
template <class Types, bool kAdd>
LLMC_DEVICE void start_step(Accumulator<kTileColumns>& sums, const typename Shared<Types>::Stage& stage, int group) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const uint64_t a = stage.a[group].columns16(k);
        const uint64_t b = Types::kTransposedB ? stage.b.rows16(k) : stage.b.columns16(k);
        const auto start = [&](auto add) {
            if constexpr (Types::kFp8) {
                wgmma_fp8<add(), typename Types::Left, e4m3>(sums.at[0], a, b);
            } else {
                wgmma<add(), Types::kTransposedB>(sums.at[0], a, b);
            }
        };
        k == 0 ? start(std::bool_constant<kAdd>{}) : start(std::true_type{});
    }
    wgmma_commit();
}

// Sets every row of the sums to the bias.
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

// The strip that a warp has multiplied and not yet stored. In FP8 it is still to be scaled, and to get its bias.
template <class Types, class Epilogue>
struct HeldStrip {
    const Job<Epilogue>& job;
    EpilogueWarp me;
    StripWords words{};
    typename Epilogue::State state{};
    uint32_t scale = 0;     // FP8: twice, as bf16
    uint32_t bias[4] = {};  // FP8: lane (g, t) has columns 2t and the next of groups 4g to 4g + 3, of 8 columns each

    // The strip that was being multiplied becomes the held one.
    LLMC_DEVICE void begin_next() {
        me.held = me.next;
        job.epilogue.begin(state, me.held);
#pragma unroll
        for (int i = 0; i < 4 && Types::kFp8 && Epilogue::kBiased; i++) {
            const int column = me.held.tile_column + lane() / 4 * 32 + 8 * i + lane() % 4 * 2;
            if (job.bias && column < job.N) bias[i] = *reinterpret_cast<const uint32_t*>(job.bias + column);
        }
    }

    LLMC_DEVICE void unscale(int piece) {
#pragma unroll
        for (int w = 0; w < 4; w += 2) {
            const int group = 2 * piece + w / 2;
            const uint32_t pair =
                Epilogue::kBiased ? __shfl_sync(kAllLanes, bias[group % 4], group / 4 * 4 + lane() % 4) : 0;
            words.at[piece][w] = fma_bf16x2(words.at[piece][w], scale, pair);
            words.at[piece][w + 1] = fma_bf16x2(words.at[piece][w + 1], scale, pair);
        }
    }

    // Runs one piece of the epilogue, and stores a panel after its last piece.
    LLMC_DEVICE void finish(int piece) {
        if (Types::kFp8 && piece % Epilogue::kPiecesAhead == 0) {
#pragma unroll
            for (int ahead = 0; ahead < Epilogue::kPiecesAhead; ahead++) unscale(piece + ahead);
        }
        job.epilogue.piece(state, me, piece, words);
        if ((piece + 1) % Epilogue::kPiecesPerFlush != 0) return;
        __syncwarp();
        job.epilogue.flush(state, me, piece / Epilogue::kPiecesPerFlush);
        __syncwarp();
        if (piece + 1 == kPieces) job.epilogue.end(state, me.held);
    }
};

// A consumer warp. `last` starts as a strip below the matrix, whose stores are all masked, so that the first tile needs
// no code of its own.
template <bool kDynamic, class Types, class Epilogue>
LLMC_DEVICE void consume(const Job<Epilogue>& job, Shared<Types>& shared, int warp) {
    constexpr bool kFromBias = kStartsFromBias<Types, Epilogue>;
    const Strip below{job.M, 0, job.M, job.N};
    HeldStrip<Types, Epilogue> last{job, {shared.warp_stages[warp], below, below}};
    if (Types::kFp8) last.scale = pack_bf16x2(*job.unscale * job.scale, *job.unscale * job.scale);
    RingCursor<kStages> cursor;
    for (int n = blockIdx.x / 2; kDynamic || n < job.order.count(); n += gridDim.x / 2) {
        int slot = cursor.wait_full(shared.ring), step = 0;
        Accumulator<kTileColumns> sums;  // (16,256) fp32 for this warp
        if constexpr (kFromBias) {
            if (job.bias) start_from_bias(sums, shared.bias);
            sums.pin_all();
        }
        start_step<Types, kFromBias>(sums, shared.stages[slot], warp / 4);
        if (kFromBias) arrive_as_warp(shared.bias_empty);
        // Only now does it look which tile this is, so that the tensor cores need not wait for that. The shuffle tells
        // the compiler that the lanes agree.
        const auto told = [&](int value) { return __shfl_sync(kAllLanes, value, 0); };
        const int2 corner =
            kDynamic ? int2{told(shared.corners[slot].x), told(shared.corners[slot].y)} : job.order.corner(n);
        if (kDynamic && corner.x < 0) {
            wgmma_wait<0>();
            sums.pin_all();
            break;
        }
        last.me.next = {corner.x + kStripRows * warp, corner.y, job.M, job.N};
        // One step at a time frees its slot soonest, and the other warpgroup keeps the tensor cores busy meanwhile.
        const auto go_on_to = [&](int wanted) {
#pragma unroll 1
            for (; step < wanted; step++) {
                wgmma_wait<0>();
                release_in_pair(shared.ring, slot);
                slot = cursor.wait_full(shared.ring);
                start_step<Types, true>(sums, shared.stages[slot], warp / 4);
            }
        };
// The main loop, cut into kPieces runs of steps with a piece of the last tile's epilogue before each. It is
// unrolled because a piece's registers must be indexed by a constant.
#pragma unroll
        for (int piece = 0; piece < kPieces; piece++) {
            last.finish(piece);
            go_on_to(piece + 1 < kPieces ? (piece + 1) * job.steps / kPieces : job.steps - 1);
        }
        // The old strip is stored, so its registers can take this tile.
        last.begin_next();
        wgmma_wait<0>();
        sums.pin_all();
        release_in_pair(shared.ring, slot);
        last.words.round(sums);
        last.words.pin_all();
    }
    // The block's last tile has nothing to hide behind.
    last.me.next = below;
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) last.finish(piece);
    wait_for_copies<0>();
}

template <class Types, class Epilogue, bool kDynamic>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Job<Epilogue> job) {
    auto& shared = aligned_shared<Shared<Types>>();
    if (threadIdx.x == 0) {
        shared.ring.init(2 * kConsumerWarps);
        shared.bias_empty.init(kConsumerWarps);
        for (int i = 0; kDynamic && i < 2; i++) init_cluster_barrier(&shared.drawn_full[i]);
    }
    sync_cluster();
    pdl_wait();
    pdl_launch_dependents();
    // No block may exit while the other can still arrive at its barriers, so both roles end with sync_cluster.
    const int warp = warp_in_block() - 4;
    if (warp < 0) {
        shrink_registers<40>();
        if (threadIdx.x == 0) produce<kDynamic>(job, shared);
        __syncwarp();
        sync_cluster();
    } else {
        grow_registers<232>();
        consume<kDynamic>(job, shared, warp);
        sync_cluster();
    }
}

inline int64_t row_bytes(const Gemm& p) { return p.K * (p.is_fp8() ? 1 : 2); }

// Whether this kernel can do a GEMM, and has tiles for at least half of the SMs. The epilogue takes the place of `out`.
inline bool supports(const Gemm& p) {
    const DeviceLimits& limits = device_limits();
    return limits.arch == 90 && p.type == DType::BF16 && !p.a.transposed && !(p.b.transposed && p.bias) &&
           p.N % (p.is_fp8() ? 16 : 8) == 0 && row_bytes(p) % 16 == 0 && p.M < (1 << 30) && p.N < (1 << 26) &&
           aligned16(p.a.data, p.b.data, p.bias, p.out) &&
           2 * ceil_div(p.M, kTileRows) * ceil_div(p.N, kTileColumns) >= limits.sm_count;
}

// A `b` that does not stay in L2 should serve more rows each time it is read. The best of 1 to 32 on an H100.
inline int choose_band(const Gemm& p) { return p.N * row_bytes(p) > device_limits().l2_bytes / 4 ? 8 : 4; }

// Launches as many clusters as the GPU holds at once, or as there are pairs of tiles. A tensor map counts in 2-byte
// elements, so a row is given in `pairs` of bytes. TMA fills with zeros beyond an edge, so the main loop has no tail.
template <class Types, class Epilogue>
void run_gemm(const Gemm& p, const Epilogue& epilogue, cudaStream_t stream) {
    note_kernel("GEMM", "wgmma");
    const int64_t pairs = row_bytes(p) / 2;
    const Job<Epilogue> job{
        make_tensor_map(p.a.data, pairs, p.M),
        Types::kTransposedB ? make_tensor_map(p.b.data, p.N, p.K) : make_tensor_map(p.b.data, pairs, p.N),
        static_cast<int>(p.M),
        static_cast<int>(p.N),
        static_cast<int>(ceil_div(pairs, 64)),
        {static_cast<int>(ceil_div(p.M, 2 * kTileRows)), static_cast<int>(ceil_div(p.N, kTileColumns)), choose_band(p)},
        counters(),
        static_cast<const bf16*>(p.bias),
        p.unscale,
        p.alpha_beta.alpha,
        epilogue};
    const bool dynamic = Types::kOfGradient && sms_shared() && job.steps >= kStages;
    const int sms = dynamic ? device_limits().sm_count : reliable_sms(device_limits().sm_count);
    const auto blocks = static_cast<unsigned>(2 * std::min(job.order.count(), sms / 2));
    launch(dynamic ? kernel<Types, Epilogue, Types::kOfGradient> : kernel<Types, Epilogue, false>,
           {blocks, 3 * kWarpgroup, kSharedBytes<Shared<Types>>, stream, true, 2}, job);
}

// Whether the tiles overhang the result by at most one part in `parts`, and fill the GPU at least `waves` times.
inline bool tiles_well(const Gemm& p, int parts, int waves) {
    const int64_t across = ceil_div(p.N, kTileColumns);
    return parts * (across * kTileColumns - p.N) <= p.N &&
           ceil_div(p.M, kTileRows) * across >= waves * device_limits().sm_count;
}

// Whether it also beats cuBLASLt with no epilogue to save. On an H100 it does in FP8, and in bf16 with a small K, where
// storing a tile takes much of the time. While SMs are shared, its dynamic schedule counts for more than that.
inline bool wins_without_epilogue(const Gemm& p) {
    return supports(p) && p.out_type == DType::BF16 &&
           (p.is_fp8() || (sms_shared() ? tiles_well(p, 50, 2) : tiles_well(p, 50, 8) && p.K <= 2048));
}

// cuBLASLt stalls to read a residual, which this kernel prefetches. On an H100 that pays even for tiles that fit worse,
// such as on GPT-2 1558M's 1,600 columns.
inline bool wins_with_residual(const Gemm& p) { return supports(p) && tiles_well(p, 8, 4) && p.K <= 8192; }

template <class E>
void run_without_epilogue(const Gemm& p, cudaStream_t stream) {
    const Store store{{}, static_cast<E*>(p.out)};
    if (p.a.fp8 == Fp8Format::E4M3) return run_gemm<OperandTypes<e4m3>>(p, store, stream);
    if (p.a.fp8 == Fp8Format::E5M2) return run_gemm<OperandTypes<e5m2>>(p, store, stream);
    p.b.transposed ? run_gemm<OperandTypes<E, true>>(p, store, stream) : run_gemm<OperandTypes<E>>(p, store, stream);
}

// out = residual + the GEMM, whose `b` is not transposed.
template <class E>
void run_with_residual(const Gemm& p, const E* residual, cudaStream_t stream) {
    const AddResidual add{{}, static_cast<E*>(p.out), residual};
    p.is_fp8() ? run_gemm<OperandTypes<e4m3>>(p, add, stream) : run_gemm<OperandTypes<E>>(p, add, stream);
}

}  // namespace llmc::cuda::sm90_gemm
