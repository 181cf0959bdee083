// Whole decoding steps in one kernel, with one resident block on each multiprocessor. docs/gpu-decoding.md explains it.
#pragma once

#include "llmc/decode/attention_phase.cuh"
#include "llmc/decode/product_phase.cuh"

namespace llmc::cuda {

// Each block starts the columns of the residual stream that it owns.
LLMC_DEVICE void embed(const FusedJob& job, StepPlaces& places, uint32_t tag) {
    const Crew crew(job);
    if (crew.active) {
        const int64_t token = job.rows.tokens[crew.row], position = job.rows.positions[crew.row];
        const int slot = job.rows.slots[crew.row];
        const OutputRange own(job.plan.products[kAttProj]);
        for (int c = own.first + crew.rank; c < own.end; c += crew.size) {
            const float place = job.wpe ? to_float(job.wpe[position * job.C + c]) : 0.0f;
            const floatX value = from_float<floatX>(to_float(job.wte[token * job.C + c]) + place);
            own_stream(job, crew.row)[c - own.first] = to_float(value);
            job.inputs[kQkv].post(crew.row * job.C + c, value, tag);
        }
        if (crew.rank == 0) places.positions[crew.row] = static_cast<int>(position), places.slots[crew.row] = slot;
    }
    Workers::sync();
}

// The two milestones of a step also make its new keys and values visible to the next.
template <class Stopwatch>
LLMC_DEVICE void sample(const FusedJob& job, int step, Stopwatch& stopwatch) {
    job.logits_written.arrive();
    for (int row = static_cast<int>(blockIdx.x); row < job.rows.N; row += static_cast<int>(gridDim.x)) {
        job.logits_written.wait_for((step + 1) * gridDim.x);
        stopwatch.lap(kSample, Stage::Wait);
        sample_row<Workers>(job.rows, row, job.logits + row * job.plan.products[kHead].outputs, job.V,
                            *shared_at<SamplerSpace>(job.plan.workspace_at));
        job.tokens_drawn.arrive();
        stopwatch.lap(kSample, Stage::Compute);
    }
    job.tokens_drawn.wait_for((step + 1) * job.rows.N);
    stopwatch.lap(kSample, Stage::Finish);
}

template <class Stopwatch>
__global__ void __launch_bounds__(kFusedThreads, 1)
    fused_decode_kernel(const __grid_constant__ FusedJob job, Stopwatch stopwatch) {
    __shared__ RingBarriers barriers;
    __shared__ StepPlaces places;
    barriers.init();
    if (warp_index() == Workers::kWarps) return RingLoader(job, barriers).run();

    RingReader ring(barriers);
    uint32_t tag = 0;  // counts the phases
    stopwatch.start();
    for (int step = 0; step < job.steps; step++) {
        embed(job, places, ++tag);
        stopwatch.lap(kEmbed, Stage::Compute);
        for (int product = 0; product < job.products(); product++) {
            ProductPhase(job, product).run(ring, ++tag, stopwatch);
            if (job.id_of(product) == kQkv) attend(job, places, product / kProductsPerLayer, ++tag, stopwatch);
        }
        sample(job, step, stopwatch);
    }
    stopwatch.stop();
}

}  // namespace llmc::cuda
