// The fused decoder: a megakernel that runs whole decoding steps, from the embedding to the next token, for up to eight
// sequences. At that size every matrix multiplication is a GEMV, and a kernel for each would spend most of its time
// starting and draining. It is a second forward pass: `fusable`, in fused_plan.cuh, says which networks it takes.
//
// Roles. The launch is cooperative and persistent, with one block on each SM. A block is warp-specialised: one or two
// warps load weights, or four without TMA, and 256 workers compute. Each block owns a run of every matrix's outputs,
// and so of its weight rows.
//
// Phases. A layer is five, and a step ends with the head's GEMV and sampling:
//
//   norm, QKV GEMV -> QK-norm, RoPE, attention -> GEMV, residual -> norm, GEMV, activation -> GEMV, residual
//
// Pipeline. Weights depend on no activation, so the loading warp streams them into an mbarrier ring that fills most of
// shared memory, and runs ahead across phases, layers and tokens (weight_ring.cuh). A slot is 8 weight rows by up to 2
// KiB, which one warpgroup multiplies on the tensor cores (tile_gemv.cuh).
//
// Barriers. A phase needs all of the last one's outputs, yet there is no grid barrier between them. Each value is
// written to global memory in one word with the phase's number, its tag, and readers poll until they see that tag
// (ll_buffer.cuh). The blocks wait for each other by a counter only for sampling (sample_phase.cuh).
#pragma once

#include "llmc/cuda/decode/attention_phase.cuh"
#include "llmc/cuda/decode/gemv_phase.cuh"
#include "llmc/cuda/decode/sample_phase.cuh"

namespace llmc::cuda {

// Only with kGeneral does it have code for quantised weights and for page tables, which would slow the small models
// that need neither.
template <bool kGeneral, class Stopwatch>
__global__ void __launch_bounds__(kFusedMaxThreads, 1)
    fused_decode_kernel(const __grid_constant__ FusedJob job, Stopwatch stopwatch) {
    __shared__ RingBarriers barriers;
    __shared__ SequenceStates states;
    barriers.init();
    // The last warps only load weights. From here on the workers use named barriers, which leave them out.
    if (warp_index() >= Workers::kWarps) {
        if (kGeneral && has_bulk_copies() && job.plan.bulk_loaders == 2) return RingLoader<2>(job, barriers).run();
        if (!has_bulk_copies() || warp_index() == Workers::kWarps) RingLoader<1>(job, barriers).run();
        return;
    }

    RingReader ring(barriers);
    uint32_t tag = 0;  // counts the phases
    load_states(job, states);
    GridBarrier barrier;
    bool any_filtered = false;
    for (int row = 0; row < job.rows.N; row++) any_filtered |= is_filtered(states.rule(row), job.V);
    stopwatch.start();
    for (int step = 0; step < job.steps; step++) {
        if (job.document_opener >= 0) follow_documents(job, states);
        embed(job, states, ++tag);
        stopwatch.lap(kEmbed, Stage::Compute);
        // All GEMVs run through the same code, which reads their shapes from the plan.
        for (int gemv = 0; gemv < job.gemvs(); gemv++) {
            GemvPhase<kGeneral>(job, gemv).run(ring, ++tag, stopwatch);
            if (job.id_of(gemv) == kQkv) attend<kGeneral>(job, states, gemv / kGemvsPerLayer, ++tag, stopwatch);
        }
        sample(job, states, step, any_filtered, barrier, stopwatch);
    }
    stopwatch.stop();
}

}  // namespace llmc::cuda
