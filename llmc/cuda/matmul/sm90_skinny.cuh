// skinny.cuh's GEMM on Hopper, for bf16 weights. At 64 rows that kernel is bound by moving its operands through shared
// memory and registers, at about the speed of an H100's memory, and so can never catch up after a pause.
//
// The tiles, the splits and the early start are the same. Here one thread loads by TMA into an mbarrier ring, and one
// warpgroup multiplies by wgmma, straight from shared memory. The activations are always its 64 rows, since TMA fills
// those that do not exist with zeros. A stage's `full` counts both operands, of which the weights may come much
// earlier.
#pragma once

#include "llmc/cuda/matmul/skinny.cuh"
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
};

struct Job {
    TensorMap weights, inputs;
    skinny::Job common;
};

template <int kStages>
__global__ void __launch_bounds__(2 * kWarpgroup) kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<kStages>>();
    const skinny::BlockShare share(job.common.weights);
    const int steps = share.end_run - share.first_run;
    pdl_launch_dependents();
    if (threadIdx.x == 0) shared.ring.init(kWarpgroup / 32);
    sync_cluster();  // of this block alone. It makes the barriers visible to TMA
    RingCursor<kStages> cursor;
    if (warp_in_block() >= kWarpgroup / 32) {
        const int thread = threadIdx.x - kWarpgroup, early = min(steps, kStages);
        const auto load_weights = [&](int step) {
            const int slot = cursor.wait_empty(shared.ring);
            shared.ring.full[slot].arrive_expecting(sizeof(Stage));
            shared.stages[slot].weights.tma_load(job.weights, 64 * (share.first_run + step), share.first_output, 0,
                                                 shared.ring.full[slot]);
        };
        for (int step = 0; step < early && thread == 0; step++) load_weights(step);
        if (thread >= 32) skinny::prefetch_beyond_ring(job.common, share, kStages, thread - 32, kWarpgroup - 32);
        if (thread != 0) return;
        pdl_wait();
        for (int step = 0; step < steps; step++) {
            if (step >= early) load_weights(step);
            shared.stages[step % kStages].inputs.tma_load(job.inputs, 64 * (share.first_run + step), 0, 0,
                                                          shared.ring.full[step % kStages]);
        }
        return;
    }

    Accumulator<kTileOutputs> sums;
    sums.pin_all();
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        const int slot = cursor.wait_full(shared.ring);
        wgmma_fence();
        sums.start_adding_dots(shared.stages[slot].inputs, shared.stages[slot].weights);
        wgmma_commit();
        wgmma_wait<0>();
        arrive_as_warp(shared.ring.empty[slot]);
    }
    sums.pin_all();
    pdl_wait();
    const int N = job.common.N, OC = job.common.weights.OC;
    float* const parts = job.common.parts + int64_t{blockIdx.x} * N * OC + share.first_output;
    sums.each([&](int r, int c) {
        const int row = 16 * warp_in_block() + sums.row(r);
        if (c % 2 == 1 || row >= N || sums.column(c) >= share.outputs) return;
        *reinterpret_cast<float2*>(parts + int64_t{row} * OC + sums.column(c)) = {sums(r, c), sums(r, c + 1)};
    });
}

template <int kStages>
void launch_with(const skinny::Job& job, dim3 grid, cudaStream_t stream) {
    const WeightRows& weights = job.weights;
    launch(
        kernel<kStages>, {grid, 2 * kWarpgroup, kSharedBytes<Shared<kStages>>, stream, true},
        Job{make_tensor_map(weights.packets, weights.C, weights.OC), make_tensor_map(job.inp, weights.C, job.N), job});
}

// skinny::launch_gemm, by this kernel where it can.
template <class E>
void launch_gemm(const skinny::Job& job, dim3 grid, cudaStream_t stream) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (device_limits().arch == 90 && job.weights.format == WeightFormat::Native &&
            job.N > skinny::knob("K_TMA", 0)) {
            return skinny::shares_sms(grid) ? launch_with<4>(job, grid, stream) : launch_with<7>(job, grid, stream);
        }
    }
    skinny::launch_gemm<E>(job, grid, stream);
}

}  // namespace llmc::cuda::sm90_skinny
