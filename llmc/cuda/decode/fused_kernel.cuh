// Whole decoding steps in one kernel, with one resident block on each multiprocessor. docs/gpu-decoding.md explains it.
#pragma once

#include "llmc/cuda/decode/attention_phase.cuh"
#include "llmc/cuda/decode/gemv_phase.cuh"
#include "llmc/cuda/decode/sample_phase.cuh"

namespace llmc::cuda {

template <class Stopwatch>
__global__ void __launch_bounds__(kFusedThreads, 1)
    fused_decode_kernel(const __grid_constant__ FusedJob job, Stopwatch stopwatch) {
    __shared__ RingBarriers barriers;
    __shared__ StepPlaces places;
    barriers.init();
    if (warp_index() == Workers::kWarps) return RingLoader(job, barriers).run();

    RingReader ring(barriers);
    uint32_t tag = 0;  // counts the phases
    load_places(job, places);
    const bool quick = can_sample_quickly(job, places);
    stopwatch.start();
    for (int step = 0; step < job.steps; step++) {
        embed(job, places, ++tag);
        stopwatch.lap(kEmbed, Stage::Compute);
        for (int product = 0; product < job.products(); product++) {
            ProductPhase(job, product).run(ring, ++tag, stopwatch);
            if (job.id_of(product) == kQkv) attend(job, places, product / kProductsPerLayer, ++tag, stopwatch);
        }
        quick ? sample_quickly(job, places, step, stopwatch) : sample_by_one_block(job, places, step, stopwatch);
    }
    stopwatch.stop();
}

}  // namespace llmc::cuda
