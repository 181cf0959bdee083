// A block's weights stream through an mbarrier ring in its shared memory. They depend on no activation, so the loading
// warp runs ahead across phases, layers and tokens, and memory stays busy while the workers wait for other blocks. A
// slot's `full` completes when its bytes have landed, and its `empty` when the four warps that read it have arrived.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

struct RingBarriers {
    PolledMbarrier full[kMaxSlots], empty[kMaxSlots];

    // By the whole block.
    LLMC_DEVICE void init() {
        if (threadIdx.x < kMaxSlots) {
            full[threadIdx.x].init(has_bulk_copies() ? 1 : kAsyncLoaders);
            empty[threadIdx.x].init(kWarpgroupWarps);
        }
        __syncthreads();
    }
};

// A place in the ring, whose length is known only at run time.
struct RingCursor {
    int slot = 0;
    uint32_t parity = 0;  // of the lap

    LLMC_DEVICE void advance(int by, int slots) {
        slot += by;
        if (slot >= slots) slot -= slots, parity ^= 1;
    }
    LLMC_DEVICE uint4* data(int slot_packets) const { return dynamic_shared<uint4>() + slot * slot_packets; }
};

// The producer. Each loading warp walks through the GEMVs in the order that the workers will. With TMA, kTurns of
// them take the slots in turn. That is a constant because every instruction here delays the next copy.
template <int kTurns>
class RingLoader {
  public:
    LLMC_DEVICE RingLoader(const FusedJob& job, RingBarriers& barriers)
        : job_(job),
          barriers_(barriers),
          turn_(warp_index() % kTurns),
          next_{turn_, 0},
          oldest_{job.plan.slots - job.plan.slots_in_flight + turn_, 1} {}

    LLMC_DEVICE void run() {
        for (int step = 0; step < job_.steps; step++) {
            for (int p = 0; p < job_.gemvs(); p++) load_gemv(job_.plan.gemvs[job_.id_of(p)], job_.tensors[p]);
        }
        commit_copies();
        wait_for_copies<0>();
    }

  private:
    static constexpr int kLanesPerRow = kAsyncLoaders / kTileRows;

    LLMC_DEVICE void load_gemv(const GemvShape& shape, const GemvTensors tensors) {
        const bool gated = shape.gated();
        // The biases and the norm's weights bypass the ring. One block prefetches them into L2 for all.
        if (blockIdx.x == 0 && warp_index() == Workers::kWarps) {
            if (tensors.bias) prefetch_to_l2(tensors.bias, (shape.outputs << gated) * sizeof(floatX));
            if (tensors.norm_weight) prefetch_to_l2(tensors.norm_weight, shape.packets * sizeof(x128));
            if (tensors.norm_bias) prefetch_to_l2(tensors.norm_bias, shape.packets * sizeof(x128));
        }
        // The head is the one phase that memory bandwidth bounds. Its first slots are in the ring before it starts. Of
        // the rest, `kept_share` are marked to stay in L2 for the next token, and `credit` spreads those evenly.
        const float kept_share = shape.epilogue == GemvEpilogue::Logits ? job_.plan.kept_share : 0.0f;
        float credit = -kept_share * static_cast<float>(job_.plan.slots);
        // With TMA a lane copies a row, or four where they adjoin: starting a copy takes about 50 ns on an H100.
        // Without it, kLanesPerRow share each row. Gate rows alternate with `up` rows.
        const int chunk = job_.plan.chunk_packets;
        const int run_bits = has_bulk_copies() && !gated && shape.row_packets == chunk ? 2 : 0;
        const int row = has_bulk_copies() ? min(lane_index() << run_bits, kTileRows - 1)
                                          : (static_cast<int>(threadIdx.x) - Workers::kThreads) / kLanesPerRow;
        const OutputRange own(shape);
        const uint4* source =
            tensors.weight + int64_t{own.first + (gated ? row / 2 + row % 2 * shape.outputs : row)} * shape.row_packets;
        for (int first = own.first; first < own.end; first += 1 << shape.tile_bits) {
            const int rows = min(kTileRows, (own.end - first) << gated), own_rows = min(1 << run_bits, rows - row);
            for (int done = 0; done < shape.row_packets; done += chunk) {
                const int packets = min(chunk, shape.row_packets - done);
                const bool keep = (credit += kept_share) >= 1.0f;
                if (keep) credit -= 1.0f;
                if (kTurns > 1 && turn_-- > 0) continue;
                turn_ = kTurns - 1;
                const CopyRun run{next_.data(job_.plan.slot_packets) + row_in_slot(row, chunk), source + done,
                                  own_rows * packets};
                fill_slot(run, ((rows - 1) >> run_bits) + 1, rows * packets, keep);
            }
            source += shape.row_packets << shape.tile_bits;
        }
    }

    // Waits for the slot to be free, and for an earlier copy to land, which limits the bytes in flight.
    LLMC_DEVICE void fill_slot(const CopyRun& own, int runs, int packets, bool keep) {
        spin_until([&] { return barriers_.empty[next_.slot].completed(next_.parity ^ 1); });
        spin_until([&] { return barriers_.full[oldest_.slot].completed(oldest_.parity); });
        __syncwarp();
        if (has_bulk_copies()) {
            copy_runs_async(own, runs, packets, keep, barriers_.full[next_.slot]);
        } else {
            copy_shared_run_async<kLanesPerRow, kMaxChunkPackets>(own, keep, barriers_.full[next_.slot]);
        }
        next_.advance(kTurns, job_.plan.slots);
        oldest_.advance(kTurns, job_.plan.slots);
    }

    const FusedJob& job_;
    RingBarriers& barriers_;
    int turn_;                  // the slots that come before its next one
    RingCursor next_, oldest_;  // oldest_ is slots_in_flight behind
};

// A consumer's side. The warpgroups take the slots in turn, and there is a whole number of turns in a lap, so a slot
// always has the same warpgroup, which therefore cannot mistake one lap for another.
class RingReader {
  public:
    LLMC_DEVICE explicit RingReader(RingBarriers& barriers)
        : barriers_(barriers), turn_(warp_index() / kWarpgroupWarps), next_{turn_, 0} {}

    // Calls use(index, data) on those of the next `count` slots that fall to this warpgroup.
    template <class Use>
    LLMC_DEVICE void read(const FusedPlan& plan, int count, Use use) {
        const int slots = plan.slots, slot_packets = plan.slot_packets;
        for (; turn_ < count; turn_ += kWarpgroups) {
            spin_until([&] { return barriers_.full[next_.slot].completed(next_.parity); });
            use(turn_, next_.data(slot_packets));
            __syncwarp();
            if (lane_index() == 0) barriers_.empty[next_.slot].arrive();
            next_.advance(kWarpgroups, slots);
        }
        turn_ -= count;
    }

  private:
    RingBarriers& barriers_;
    int turn_;
    RingCursor next_;
};

}  // namespace llmc::cuda
