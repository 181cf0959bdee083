// A block's weights stream through a ring in its shared memory. They depend on no activation, so the loading warp runs
// ahead across phases, layers and tokens, and memory stays busy while the workers wait for each other.
#pragma once

#include "llmc/cuda/decode/fused_job.cuh"

namespace llmc::cuda {

struct RingBarriers {
    LapBarrier filled[kMaxSlots], emptied[kMaxSlots];

    // By the whole block.
    LLMC_DEVICE void init() {
        if (threadIdx.x < kMaxSlots) {
            filled[threadIdx.x].init(arrivals_per_copy());
            emptied[threadIdx.x].init(kSquadWarps);
        }
        __syncthreads();
    }
};

struct RingCursor {
    int slot = 0;
    uint32_t parity = 0;  // of the lap

    LLMC_DEVICE void advance(int by, int slots) {
        slot += by;
        if (slot >= slots) slot -= slots, parity ^= 1;
    }
    LLMC_DEVICE uint4* data(const FusedPlan& plan) const { return dynamic_shared<uint4>() + slot * plan.slot_packets; }
};

// One warp.
class RingLoader {
  public:
    LLMC_DEVICE RingLoader(const FusedJob& job, RingBarriers& barriers)
        : job_(job), barriers_(barriers), oldest_{job.plan.slots - job.plan.slots_in_flight, 1} {}

    LLMC_DEVICE void run() {
        for (int step = 0; step < job_.steps; step++) {
            for (int p = 0; p < job_.products(); p++) load_product(job_.plan.products[job_.id_of(p)], job_.tensors[p]);
        }
        commit_copies();
        wait_for_copies<0>();
    }

  private:
    LLMC_DEVICE void load_product(const ProductShape& shape, const ProductTensors tensors) {
        const bool gated = shape.finish == Finish::SwiGlu;
        if (blockIdx.x == 0) {
            if (tensors.bias) prefetch_to_l2(tensors.bias, (shape.outputs << gated) * sizeof(floatX));
            if (tensors.gain) prefetch_to_l2(tensors.gain, shape.packets * sizeof(x128));
            if (tensors.shift) prefetch_to_l2(tensors.shift, shape.packets * sizeof(x128));
        }
        // The head is the one phase that memory bounds. Its start waits in the ring, and slots spread evenly over the
        // rest stay in L2.
        const float kept_share = shape.finish == Finish::Logits ? job_.plan.kept_share : 0.0f;
        float credit = -kept_share * static_cast<float>(job_.plan.slots);
        // A lane copies a row, or four where they adjoin: starting a copy takes about 50 ns on an H100.
        const int chunk = job_.plan.chunk_packets, run_bits = !gated && shape.packets == chunk ? 2 : 0;
        const int row = min(lane_index() << run_bits, kTileRows - 1);  // gate rows alternate with their partners
        const OutputRange own(shape);
        const uint4* source = reinterpret_cast<const uint4*>(tensors.weight) +
                              int64_t{own.first + (gated ? row / 2 + row % 2 * shape.outputs : row)} * shape.packets;
        for (int first = own.first; first < own.end; first += 1 << shape.tile_bits) {
            const int rows = min(kTileRows, (own.end - first) << gated), own_rows = min(1 << run_bits, rows - row);
            for (int done = 0; done < shape.packets; done += chunk) {
                const int packets = min(chunk, shape.packets - done);
                const bool keep = (credit += kept_share) >= 1.0f;
                if (keep) credit -= 1.0f;
                const Run run{next_.data(job_.plan) + row_in_slot(row, chunk), source + done, own_rows * packets};
                fill_slot(run, ((rows - 1) >> run_bits) + 1, rows * packets, keep);
            }
            source += shape.packets << shape.tile_bits;
        }
    }

    LLMC_DEVICE void fill_slot(const Run& own, int runs, int packets, bool keep) {
        spin_until([&] { return barriers_.emptied[next_.slot].completed(next_.parity ^ 1); });
        spin_until([&] { return barriers_.filled[oldest_.slot].completed(oldest_.parity); });
        __syncwarp();
        copy_runs_async(own, runs, packets, keep, barriers_.filled[next_.slot]);
        next_.advance(1, job_.plan.slots);
        oldest_.advance(1, job_.plan.slots);
    }

    const FusedJob& job_;
    RingBarriers& barriers_;
    RingCursor next_, oldest_;  // oldest_ is slots_in_flight behind
};

// A worker's side. Squads take the slots in turn, and there is a whole number of turns in a lap, so a slot always has
// the same squad, which therefore cannot mistake one lap for another.
class RingReader {
  public:
    LLMC_DEVICE explicit RingReader(RingBarriers& barriers)
        : barriers_(barriers), turn_(warp_index() / kSquadWarps), next_{turn_, 0} {}

    // Calls use(index, data) on those of the next `count` slots that fall to this squad.
    template <class Use>
    LLMC_DEVICE void read(const FusedPlan& plan, int count, Use use) {
        for (; turn_ < count; turn_ += kSquads) {
            spin_until([&] { return barriers_.filled[next_.slot].completed(next_.parity); });
            use(turn_, next_.data(plan));
            __syncwarp();
            if (lane_index() == 0) barriers_.emptied[next_.slot].arrive();
            next_.advance(kSquads, plan.slots);
        }
        turn_ -= count;
    }

  private:
    RingBarriers& barriers_;
    int turn_;
    RingCursor next_;
};

}  // namespace llmc::cuda
