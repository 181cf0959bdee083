// Attention backward on Hopper in five products, for heads of 64. A block takes a whole key head, so that no other
// block adds to its dq. In each pass its two warpgroups hold 128 keys, and visit the tiles of 128 queries that see
// them. They swap score gradients through shared memory, and a visit later each has dq for half of the tile. That is
// summed over the passes in global memory, every element by one thread, so the order is fixed.
#pragma once

#include "llmc/attention/hopper_frame.cuh"

namespace llmc::cuda::hopper_attention::one_pass {

inline constexpr int kHeadSize = 64, kTile = 2 * kChunk, kConsumerWarps = 8;
inline constexpr int kTileSums = kTile * kHeadSize / 4;  // as float4

using Square = Panels<kChunk, kHeadSize>;
using Scores = Accumulator<kTile>;  // transposed: a row is a key
using Gradient = Accumulator<kHeadSize>;

// This fills the block's share, so it counts on a launch's shared memory starting on a multiple of 1024.
struct Shared {
    struct Held {
        Square keys[2], values[2];
    } held[2];
    struct Streamed {
        Panels<kTile, kHeadSize> queries, dout;
    } streamed[3];
    Square dscores[2][2][2];  // slot, half of the queries, half of the keys
    ChunkStats stats[2][2];
    RingBarriers<2> held_ring, dscore_ring, stats_ring;
    RingBarriers<3> stream_ring;
};

struct Pass {
    int b, kv, index;

    // Passes go up and down in turn, so that each starts on the tiles that are still in L2.
    LLMC_DEVICE int tile(const Job& job, int step) const {
        return index % 2 == 0 ? index + step : job.chunks / 2 - 1 - step;
    }
    LLMC_DEVICE int steps(const Job& job) const { return job.chunks / 2 - index; }
};

template <class Body>
LLMC_DEVICE void for_each_pass(const Job& job, Body body) {
    for (int head = blockIdx.x; head < job.B * job.heads.NKV; head += gridDim.x) {
        const int b = head / job.heads.NKV;
        for (int index = 0; index < job.chunks / 2; index++) body(Pass{b, head - b * job.heads.NKV, index});
    }
}

LLMC_DEVICE void produce(const Job& job, Shared& shared) {
    RingCursor<2> held_cursor, stats_cursor;
    RingCursor<3> stream_cursor;
    for_each_pass(job, [&](const Pass& pass) {
        const int slot = held_cursor.claim(shared.held_ring);
        Barrier& landed = shared.held_ring.full[slot];
        landed.arrive_expecting(sizeof(Shared::Held));
        for (int half = 0; half < 2; half++) {
            const int first = pass.index * kTile + half * kChunk;
            shared.held[slot].keys[half].fetch(job.qkv_map, job.key_column(pass.kv), first, pass.b, landed);
            shared.held[slot].values[half].fetch(job.qkv_map, job.value_column(pass.kv), first, pass.b, landed);
        }
        for (int h = pass.kv * job.group.divisor, end = h + job.group.divisor; h < end; h++) {
            for (int step = 0; step < pass.steps(job); step++) {
                const int tile = pass.tile(job, step), at = stream_cursor.claim(shared.stream_ring);
                Barrier& streamed = shared.stream_ring.full[at];
                streamed.arrive_expecting(sizeof(Shared::Streamed));
                shared.streamed[at].queries.fetch(job.qkv_map, h * kHeadSize, tile * kTile, pass.b, streamed);
                shared.streamed[at].dout.fetch(job.dout_map, h * kHeadSize, tile * kTile, pass.b, streamed);
                const int stats_at = stats_cursor.claim(shared.stats_ring);
                shared.stats_ring.full[stats_at].arrive_expecting(sizeof shared.stats[0]);
                fetch_bytes(shared.stats[stats_at], job.stats_of(pass.b, h, 2 * tile), sizeof shared.stats[0],
                            shared.stats_ring.full[stats_at]);
            }
        }
    });
}

class Consumer {
  public:
    LLMC_DEVICE Consumer(const Job& job, Shared& shared, int warp)
        : job_(job), shared_(shared), half_(warp / 4), warp_(warp % 4) {}

    LLMC_DEVICE void run() {
        for_each_pass(job_, [&](const Pass& pass) { run_pass(pass); });
        Gradient dq;
        const int slot = start_late_product(dq);
        commit_products();
        finish_late_product(dq, slot);
    }

  private:
    // The visit whose dq is still to be made. `tile` is negative before the first.
    struct Late {
        int b = 0, h = 0, tile = -1, pass = 0, held_slot = 0;
        bool ends_pass = false;
    };

    LLMC_DEVICE void run_pass(const Pass& pass) {
        const int held_slot = held_cursor_.take(shared_.held_ring);
        Gradient dk, dv;
        for (int h = pass.kv * job_.group.divisor, end = h + job_.group.divisor; h < end; h++) {
            for (int step = 0; step < pass.steps(job_); step++) {
                visit({pass.b, h, pass.tile(job_, step), pass.index, held_slot,
                       h + 1 == end && step + 1 == pass.steps(job_)},
                      dk, dv);
            }
        }
        dk.each([&](int r, int c) { dk(r, c) *= job_.scale * kUnlift, dv(r, c) *= kUnlift; });
        WarpStage& stage = stage_in(shared_.held[held_slot].values[half_]);
        store_gradient(job_, stage, pass.b, 2 * pass.index + half_, warp_, job_.key_column(pass.kv), dk);
        store_gradient(job_, stage, pass.b, 2 * pass.index + half_, warp_, job_.value_column(pass.kv), dv);
    }

    LLMC_DEVICE void visit(const Late& now, Gradient& dk, Gradient& dv) {
        const int slot = stream_cursor_.take(shared_.stream_ring);
        const Shared::Streamed& tile = shared_.streamed[slot];
        Scores p, ds;
        begin_products();
        p.start_dots(shared_.held[now.held_slot].keys[half_], tile.queries);
        commit_products();
        ds.start_dots(shared_.held[now.held_slot].values[half_], tile.dout);
        commit_products();
        const float slope = slope_per_scale(job_, now.h), scale = job_.scale_log2();
        const int stats_slot = stats_cursor_.take(shared_.stats_ring);
        const ChunkStats* stats = shared_.stats[stats_slot];
        wait_for_products<1>();
        p.pin_all();
        bias_and_mask<-1>(p, slope, now.tile == now.pass, (now.pass - now.tile) * kTile + half_ * kChunk + 16 * warp_);
        Scores::each([&](int r, int c) {
            p(r, c) = exp2_approx(fmaf(p(r, c), scale, -of_column(stats[c / 16].lse_log2, c % 16)));
        });
        wait_for_products<0>();
        ds.pin_all();
        Scores::each([&](int r, int c) { ds(r, c) = p(r, c) * (ds(r, c) - of_column(stats[c / 16].delta, c % 16)); });
        Fragments<kTile> rounded_p, rounded_ds;
        rounded_p.round(p);
        rounded_ds.round(ds);
        arrive_as_warp(shared_.stats_ring.empty[stats_slot]);
        share(rounded_ds);

        Gradient dq;
        rounded_p.pin_all();
        rounded_ds.pin_all();
        dk.pin_all();
        dv.pin_all();
        const int late_slot = start_late_product(dq);
        commit_products();
        dv.start_adding(rounded_p, tile.dout);
        dk.start_adding(rounded_ds, tile.queries);
        commit_products();
        finish_late_product<1>(dq, late_slot);
        wait_for_products<0>();
        dk.pin_all();
        dv.pin_all();
        arrive_as_warp(shared_.stream_ring.empty[slot]);
        late_ = now;
    }

    LLMC_DEVICE void share(const Fragments<kTile>& dscores) {
        const int slot = share_cursor_.claim(shared_.dscore_ring);
#pragma unroll
        for (int queries = 0; queries < 2; queries++)
            stage_in(shared_.dscores[slot][queries][half_]).put(dscores, queries);
        publish_shared();
        arrive_as_warp(shared_.dscore_ring.full[slot]);
    }

    // The first visit multiplies whatever is there and drops it: a product under a condition would stall the others.
    LLMC_DEVICE int start_late_product(Gradient& dq) {
        const int slot = late_.tile < 0 ? 1 : late_cursor_.take(shared_.dscore_ring);
        const Square *dscores = shared_.dscores[slot][half_], *keys = shared_.held[late_.held_slot].keys;
        begin_products();
        dq.start_transposed<false>(dscores[0], keys[0]);
        dq.start_transposed<true>(dscores[1], keys[1]);
        return slot;
    }

    template <int kPending = 0>
    LLMC_DEVICE void finish_late_product(Gradient& dq, int slot) {
        wait_for_products<kPending>();
        dq.pin_all();
        if (late_.tile < 0) return;
        if (late_.ends_pass) {
            publish_shared();  // the values served as a stage
            arrive_as_warp(shared_.held_ring.empty[late_.held_slot]);
        }
        const int64_t tile =
            (int64_t{blockIdx.x} * job_.group.divisor + job_.group.remainder(late_.h)) * (job_.chunks / 2);
        float4* sums = job_.dq_sums + (tile + late_.tile) * kTileSums + half_ * kTileSums / 2 + 32 * warp_ + lane();
        const auto own = [&](int i) { return float4{dq.at[0][i][0], dq.at[0][i][1], dq.at[0][i][2], dq.at[0][i][3]}; };
        if (late_.tile == late_.pass) {
            store_dq(dq, sums, slot);
        } else if (late_.pass == 0) {
#pragma unroll
            for (int i = 0; i < 8; i++) __stcg(sums + i * kWarpgroup, own(i));
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++) add_in_memory(sums + i * kWarpgroup, own(i));
        }
        arrive_as_warp(shared_.dscore_ring.empty[slot]);
    }

    // On a tile's last visit. The score gradients that this warpgroup has just used serve as its stage.
    LLMC_DEVICE void store_dq(const Gradient& dq, const float4* sums, int slot) const {
        Gradient total;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float4 earlier = late_.pass > 0 ? __ldcg(sums + i * kWarpgroup) : float4{};
            const float terms[4] = {earlier.x, earlier.y, earlier.z, earlier.w};
#pragma unroll
            for (int j = 0; j < 4; j++) total.at[0][i][j] = (terms[j] + dq.at[0][i][j]) * (job_.scale * kUnlift);
        }
        named_barrier(1 + half_, kWarpgroup);
        store_gradient(job_, stage_in(shared_.dscores[slot][half_][0]), late_.b, 2 * late_.tile + half_, warp_,
                       late_.h * kHeadSize, total);
    }

    LLMC_DEVICE WarpStage& stage_in(Square& square) const { return reinterpret_cast<WarpStage*>(&square)[warp_]; }

    const Job& job_;
    Shared& shared_;
    const int half_, warp_;
    Late late_;
    RingCursor<2> held_cursor_, stats_cursor_, share_cursor_, late_cursor_;
    RingCursor<3> stream_cursor_;
};

template <class Job>
__global__ void __launch_bounds__(3 * kWarpgroup, 1) kernel(const __grid_constant__ Job job) {
    Shared& shared = *dynamic_shared<Shared>();
    if (threadIdx.x == 0) {
        if (shared_address(&shared) % 1024 != 0) __trap();
        shared.held_ring.init(kConsumerWarps);
        shared.stream_ring.init(kConsumerWarps);
        shared.stats_ring.init(kConsumerWarps);
        shared.dscore_ring.init(kConsumerWarps, kConsumerWarps);
    }
    sync_cluster();
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int warp = warp_in_block();
    if (warp < 4) {
        shrink_registers<24>();
        if (threadIdx.x == 0) produce(job, shared);
    } else {
        grow_registers<240>();
        Consumer(job, shared, warp - 4).run();
    }
}

// A block of 256 threads for each chunk of each head. It goes backwards, to find the end of dout still in L2.
template <class Job>
__global__ void statistics_kernel(const __grid_constant__ Job job) {
    const int block = gridDim.x - 1 - blockIdx.x, h = block % job.heads.NH;
    const int chunk = block / job.heads.NH % job.chunks, b = block / job.heads.NH / job.chunks;
    let_next_kernel_start();
    wait_for_previous_kernel();
    Packed128<bf16> out[2] = {}, dout[2] = {};
    float lse[2] = {INFINITY, INFINITY};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int t = chunk * kChunk + 32 * i + threadIdx.x / 8;
        if (t >= job.T) continue;
        out[i] = load128_streaming(job.out + job.out_at(b, t, h) + threadIdx.x % 8 * 8);
        dout[i] = load128(job.dout + job.out_at(b, t, h) + threadIdx.x % 8 * 8);
        lse[i] = job.lse[job.row_at(b, t, h)] * kLog2E - kLiftLog2;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float dot = 0.0f;
#pragma unroll
        for (int c = 0; c < 8; c++) dot = fmaf(out[i][c], dout[i][c], dot);
        dot = warp_reduce<8>(dot, Sum{});
        if (threadIdx.x % 8 != 0) continue;
        job.stats_of(b, h, chunk)->lse_log2[32 * i + threadIdx.x / 8] = lse[i];
        job.stats_of(b, h, chunk)->delta[32 * i + threadIdx.x / 8] = dot;
    }
}

// As many as take the heads in the fewest equal rounds.
inline int blocks(const Heads& heads, int B) {
    const int64_t count = int64_t{B} * heads.NKV;
    return static_cast<int>(ceil_div(count, ceil_div(count, device_limits().sm_count)));
}

// Whole heads are coarse work, so it wins only where they keep most of the card busy.
inline bool suits(const Heads& heads, int B) {
    const int64_t count = int64_t{B} * heads.NKV;
    return heads.HS == kHeadSize && count >= 0.7 * round_up(count, device_limits().sm_count);
}

inline size_t dq_sums_bytes(const Heads& heads, int B, int T) {
    return sizeof(float4) * kTileSums * ceil_div(T, kTile) * heads.group() * blocks(heads, B);
}

// job.chunks is even.
template <class Job>
void backward(const Job& job, cudaStream_t stream) {
    launch(statistics_kernel<Job>, {static_cast<unsigned>(job.B * job.chunks * job.heads.NH), 256, 0, stream, true},
           job);
    launch(kernel<Job>, {static_cast<unsigned>(blocks(job.heads, job.B)), 3 * kWarpgroup, sizeof(Shared), stream, true},
           job);
}

}  // namespace llmc::cuda::hopper_attention::one_pass
