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
#pragma once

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

struct Job {
    TensorMap weights, inputs;
    skinny::Job common;
    // With `act` (N,H) set, the sum is not split, and a tile is 64 gates and their ups, which give 64 of its columns.
    bf16* act;
    Activation activation;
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
        // A sleep lasts up to twice what was asked. On an H100 and an H200, asking for 0.3 to 0.5 us was best.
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

// The sums pass through shared memory, to leave in coalesced rows, which the warps take in turn. A gate's `up` is 64
// columns further on.
LLMC_DEVICE void store(const Job& job, const skinny::BlockShare& share, Accumulator<kTileOutputs>& sums, float* tile) {
    constexpr int kStride = kTileOutputs + 8;  // puts the rows of a half warp on different banks
    const int N = job.common.N, OC = job.common.weights.OC, warp = warp_in_block();
    named_barrier(1, kWarpgroup);  // every warp has read the ring
    sums.each([&](int r, int c) {
        if (c % 2 == 1) return;
        *reinterpret_cast<float2*>(tile + (16 * warp + sums.row(r)) * kStride + sums.column(c)) = {sums(r, c),
                                                                                                   sums(r, c + 1)};
    });
    named_barrier(1, kWarpgroup);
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

template <int kStages>
__global__ void __launch_bounds__(kWarpgroup + 64) kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<kStages>>();
    const skinny::BlockShare share(job.common.weights);
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
        shared.ring.init(kWarpgroup / 32, 2);
        shared.started = shared.ended = false;
    }
    sync_cluster();  // of this block alone. It makes the barriers visible to TMA
    if (const int warp = warp_in_block(); warp >= kWarpgroup / 32) {
        if (lane() == 0) warp == kWarpgroup / 32 ? load_weights(job, share, shared) : load_inputs(job, share, shared);
        return;
    }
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
    store(job, share, sums, reinterpret_cast<float*>(shared.stages));
}

template <int kStages, class E>
void launch_with(const skinny::Job& job, dim3 grid, E* act, Activation activation, cudaStream_t stream) {
    const WeightRows& weights = job.weights;
    launch(kernel<kStages>, {grid, kWarpgroup + 64, kSharedBytes<Shared<kStages>>, stream, true},
           Job{make_tensor_map(weights.packets, weights.C, weights.OC), make_tensor_map(job.inp, weights.C, job.N), job,
               act, activation});
}

inline bool supports(const WeightRows& weights) {
    return dtype_of<floatX> == DType::BF16 && device_limits().arch == 90 && weights.format == WeightFormat::Native;
}

// Given `act`, which needs a gated activation and one split, it stores that in place of job.parts.
template <class E>
void launch_gemm([[maybe_unused]] const skinny::Job& job, [[maybe_unused]] dim3 grid, [[maybe_unused]] E* act,
                 [[maybe_unused]] Activation activation, [[maybe_unused]] cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        (skinny::shares_sms(grid) ? launch_with<4, E> : launch_with<7, E>)(job, grid, act, activation, stream);
    }
}

}  // namespace llmc::cuda::sm90_skinny
