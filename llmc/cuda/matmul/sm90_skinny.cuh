// skinny.cuh's GEMM on Hopper, for bf16 weights. At 64 rows that kernel is bound by moving its operands through shared
// memory and registers, at about the speed of an H100's memory, and so can never catch up after a pause.
//
// The tiles, the splits and the early start are the same. Here one thread loads the weights by TMA into an mbarrier
// ring, another the activations, and one warpgroup multiplies by wgmma, straight from shared memory. The activations
// are always its 64 rows, since TMA fills those that do not exist with zeros.
//
// Until the kernels ahead have ended, weights are asked for no faster than memory brings them. A burst would fill its
// queues, and those kernels' few loads would wait behind it. On an H200, pacing and evicting the weights first each
// gain 3 to 4% of a step.
//
// Two ops need no kernel after this one. A gated activation is an epilogue, where the sum is not split. For RoPE, a
// tile's splits are a thread block cluster, and add up their sums through distributed shared memory.
#pragma once

#include "llmc/cuda/common/cluster.cuh"
#include "llmc/cuda/matmul/skinny_epilogues.cuh"
#include "llmc/cuda/sm90/tiles.cuh"

namespace llmc::cuda::sm90_skinny {

using namespace sm90;
using skinny::kTileOutputs;

struct Stage {
    Panels<kTileOutputs, 64> weights;
    Panels<64, 64> inputs;
};

template <int kStages>
struct Shared {
    Stage stages[kStages];
    RingBarriers<kStages> ring;
    volatile bool started, ended;  // the kernels ahead have ended; this block has
};

// The arguments of matmul_rope_forward.
struct Rope {
    bf16* qkv;
    const bf16* bias;
    const float* table;
    const int* positions;
    int HS, rotated_columns;  // the rest are values
};

struct Job {
    TensorMap weights, inputs;
    skinny::Job common;
    // With `act` (N,H) set, the sum is not split, and a tile is 64 gates and their ups, which give 64 of its columns.
    bf16* act;
    Activation activation;
    Rope rope;
};

// A `full` barrier takes an arrival from each of these two.
template <int kStages>
LLMC_DEVICE void load_weights(const Job& job, const skinny::BlockShare& share, Shared<kStages>& shared) {
    RingCursor<kStages> cursor;
    for (int run = share.first_run; run < share.end_run; run++) {
        const int slot = cursor.wait_empty(shared.ring);
        shared.ring.full[slot].arrive_expecting(sizeof(Stage::weights));
        for (int half = 0; half < 2; half++) {
            const int row =
                job.act ? (share.first_output + half * job.common.weights.OC) / 2 : share.first_output + 64 * half;
            tma_stream_panel(&shared.stages[slot].weights.at[0][64 * half], job.weights, 64 * run, row,
                             shared.ring.full[slot]);
        }
        // A sleep lasts up to twice as long as was asked. Three quarters is the best on an H100 and an H200.
        if (!shared.started && job.common.pause > 0) __nanosleep(job.common.pause * 3 / 4);
    }
    // The first blocks prefetch for all, at the same pace as if all took part: the others may have to wait for room
    // until attention has ended. One in eight was the best on an H100.
    constexpr int kShare = 8, kPiece = kShare * sizeof(Stage::weights) / 16;
    const int blocks = (gridDim.x * gridDim.y - 1) / kShare + 1, block = blockIdx.y * gridDim.x + blockIdx.x;
    if (block >= blocks) return;
    for (int at = block * kPiece; at < job.common.next_packets && !shared.ended; at += blocks * kPiece) {
        prefetch_l2(job.common.next + at, 16 * min(kPiece, job.common.next_packets - at));
        __nanosleep(job.common.pause);
    }
}

template <int kStages>
LLMC_DEVICE void load_inputs(const Job& job, const skinny::BlockShare& share, Shared<kStages>& shared) {
    prefetch_tensor_map(job.inputs);
    pdl_wait();
    shared.started = true;
    RingCursor<kStages> cursor;
    for (int run = share.first_run; run < share.end_run; run++) {
        const int slot = cursor.wait_empty(shared.ring);
        shared.ring.full[slot].arrive_expecting(sizeof(Stage::inputs));
        shared.stages[slot].inputs.tma_load(job.inputs, 64 * run, 0, 0, shared.ring.full[slot]);
    }
}

// The sums pass through shared memory, as (64,kStride), to leave in coalesced rows, which the warps take in turn.
inline constexpr int kStride = kTileOutputs + 8;  // puts the rows of a half warp on different banks

LLMC_DEVICE void stage_sums(float* tile, Accumulator<kTileOutputs>& sums) {
    named_barrier(1, kWarpgroup);  // every warp has read the ring
    sums.each([&](int r, int c) {
        float* const to = tile + (16 * warp_in_block() + sums.row(r)) * kStride + sums.column(c);
        if (c % 2 == 0) *reinterpret_cast<float2*>(to) = {sums(r, c), sums(r, c + 1)};
    });
}

// A gate's `up` is 64 columns further on.
LLMC_DEVICE void store(const Job& job, const skinny::BlockShare& share, const float* tile) {
    const int N = job.common.N, OC = job.common.weights.OC, warp = warp_in_block();
    if (4 * lane() >= share.outputs) return;
    if (job.act == nullptr) {
        float* const parts = job.common.parts + int64_t{blockIdx.x} * N * OC + share.first_output + 4 * lane();
#pragma unroll 4
        for (int row = warp; row < N; row += kWarpgroup / 32)
            store128(parts + int64_t{row} * OC, load128(tile + row * kStride + 4 * lane()));
        return;
    }
    with_activation(job.activation, [&](auto traits) {
        using F = ActivationFunctor<decltype(traits)::kind, bf16>;
        if constexpr (F::gated) {
#pragma unroll 4
            for (int row = warp; row < N; row += kWarpgroup / 32) {
                const float* const gates = tile + row * kStride + 2 * lane();
                const auto value = [&](int i) {
                    return F::value(as_stored<bf16>(gates[i])) * as_stored<bf16>(gates[i + 64]);
                };
                bf16* to = job.act + (row * OC + share.first_output) / 2 + 2 * lane();
                *reinterpret_cast<uint32_t*>(to) = pack_bf16x2(value(0), value(1));
            }
        }
    });
}

// With RoPE, the rows go round the warps of the whole cluster. This is the i-th of this warp.
LLMC_DEVICE int rope_row(int i) { return (i * gridDim.x + blockIdx.x) * (kWarpgroup / 32) + warp_in_block(); }

// What skinny::rope_kernel does. A lane takes four columns, and gets those that lie half a head away by a shuffle.
// Lane i comes with the `position` of rope_row(i).
LLMC_DEVICE void store_rotated(const Job& job, const skinny::BlockShare& share, const float* tile, int position,
                               const f128& bias) {
    constexpr int kRows = 4;  // whose loads are in flight together
    const Rope& rope = job.rope;
    const int N = job.common.N, column = share.first_output + 4 * lane(), half = rope.HS / 2;
    for (int first = 0; rope_row(first) < N; first += kRows) {
        f128 cosines[kRows], sines[kRows], terms[kRows][skinny::kClusterSplits];
#pragma unroll
        for (int r = 0; r < kRows; r++) {
            const float* angles =
                rope.table + int64_t{__shfl_sync(kAllLanes, position, first + r)} * rope.HS + (column & (half - 1));
            cosines[r] = load128(angles), sines[r] = load128(angles + half);
            const float* own = tile + min(rope_row(first + r), N - 1) * kStride + 4 * lane();
#pragma unroll
            for (int s = 0; s < skinny::kClusterSplits; s++)
                terms[r][s] = s < static_cast<int>(gridDim.x) ? as_packed<float>(dsmem_load16(s, own)) : f128{};
        }
#pragma unroll
        for (int r = 0; r < kRows; r++) {
            const f128 result = f128::from([&](int i) {
                float total = bias[i];
#pragma unroll
                for (const f128& term : terms[r]) total += term[i];
                const float x = as_stored<bf16>(total), other = __shfl_xor_sync(kAllLanes, x, half / 4);
                if (column >= rope.rotated_columns) return x;
                const float2 turn{cosines[r][i], sines[r][i]};
                return column & half ? rotated({other, x}, turn).y : rotated({x, other}, turn).x;
            });
            if (const int row = rope_row(first + r); row < N && 4 * lane() < share.outputs)
                skinny::store4(rope.qkv + row * job.common.weights.OC + column, [&](int i) { return result[i]; });
        }
    }
}

template <int kStages, bool kRope>
__global__ void __launch_bounds__(kWarpgroup + 64, kRope ? 2 : 1) kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<kStages>>();
    const skinny::BlockShare share(job.common.weights);
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
        shared.ring.init(kWarpgroup / 32, 2);
        shared.started = shared.ended = false;
    }
    sync_cluster();  // makes the barriers visible to TMA
    if (const int warp = warp_in_block(); warp >= kWarpgroup / 32) {
        if (lane() == 0) warp == kWarpgroup / 32 ? load_weights(job, share, shared) : load_inputs(job, share, shared);
        if (kRope) __syncwarp(), sync_cluster(), sync_cluster();
        return;
    }
    // See DecodeRows on reading positions early.
    const int position = kRope ? job.rope.positions[min(rope_row(lane()), job.common.N - 1)] : 0;
    const bool has_bias = kRope && job.rope.bias && 4 * lane() < share.outputs;
    const f128 bias = has_bias ? skinny::load4(job.rope.bias + share.first_output + 4 * lane()) : f128{};
    pdl_wait();
    RingCursor<kStages> cursor;
    Accumulator<kTileOutputs> sums;
    sums.pin_all();
#pragma unroll 1
    for (int run = share.first_run, previous = -1; run < share.end_run; run++) {
        const int slot = cursor.wait_full(shared.ring);
        wgmma_fence();
        sums.start_adding_dots(shared.stages[slot].inputs, shared.stages[slot].weights);
        wgmma_commit();
        wgmma_wait<1>();
        if (previous >= 0) arrive_as_warp(shared.ring.empty[previous]);
        previous = slot;
    }
    shared.ended = true;
    wgmma_wait<0>();
    sums.pin_all();
    auto* const tile = reinterpret_cast<float*>(shared.stages);
    stage_sums(tile, sums);
    if constexpr (kRope) {
        sync_cluster();
        store_rotated(job, share, tile, position, bias);
        sync_cluster();  // the other blocks read this one's tile
    } else {
        named_barrier(1, kWarpgroup);
        store(job, share, tile);
    }
}

// Four stages let two blocks share an SM.
inline constexpr int kDeepRing = 7, kShallowRing = 4;

template <int kStages>
Launch launch_shape(dim3 grid, int cluster, cudaStream_t stream) {
    return {grid, kWarpgroup + 64, kSharedBytes<Shared<kStages>>, stream, true, cluster};
}

inline Job with_maps(const skinny::Job& job, bf16* act, Activation activation, const Rope& rope = {}) {
    const WeightRows& weights = job.weights;
    return {make_tensor_map(weights.packets, weights.C, weights.OC),
            make_tensor_map(job.inp, weights.C, job.N),
            job,
            act,
            activation,
            rope};
}

inline bool supports(const WeightRows& weights) {
    return dtype_of<floatX> == DType::BF16 && device_limits().arch == 90 && weights.format == WeightFormat::Native;
}

// Given `act`, which needs a gated activation and one split, it stores that in place of job.parts.
template <class E>
void launch_gemm([[maybe_unused]] const skinny::Job& job, [[maybe_unused]] dim3 grid, [[maybe_unused]] E* act,
                 [[maybe_unused]] Activation activation, [[maybe_unused]] cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        const Job all = with_maps(job, act, activation);
        if (skinny::shares_sms(grid))
            return launch(kernel<kShallowRing, false>, launch_shape<kShallowRing>(grid, 1, stream), all);
        launch(kernel<kDeepRing, false>, launch_shape<kDeepRing>(grid, 1, stream), all);
    }
}

// Stores qkv in place of job.parts. False, with nothing done, unless a tile is whole heads and the clusters all run at
// once.
template <class E>
bool launch_with_rope([[maybe_unused]] const skinny::Job& job, [[maybe_unused]] dim3 grid, [[maybe_unused]] E* qkv,
                      [[maybe_unused]] const E* bias, [[maybe_unused]] const float* table,
                      [[maybe_unused]] const int* positions, [[maybe_unused]] const Heads& heads,
                      [[maybe_unused]] cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (kTileOutputs % heads.HS != 0 || grid.x > skinny::kClusterSplits) return false;
        const Launch how = launch_shape<kDeepRing>(grid, static_cast<int>(grid.x), stream);
        if (resident_clusters(kernel<kDeepRing, true>, how) < static_cast<int>(grid.y)) return false;
        launch(kernel<kDeepRing, true>, how,
               with_maps(job, nullptr, {}, {qkv, bias, table, positions, heads.HS, (heads.NH + heads.NKV) * heads.HS}));
    }
    return dtype_of<E> == DType::BF16;
}

}  // namespace llmc::cuda::sm90_skinny
