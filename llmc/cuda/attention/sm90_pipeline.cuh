// The pipeline that Hopper's three attention kernels share: FlashAttention-3-style warp specialisation in a persistent
// kernel, with TMA loads into mbarrier rings and wgmma on the tensor cores.
//
// Work. A sequence is cut into chunks of 64 positions, the height of one wgmma. A work item is kGroups neighbouring
// chunks of one head of one sequence. There is one block for each SM, which takes items from a global counter until
// none is left. Each kernel keeps one side of attention still and streams the other side past it:
//
//                   held, a chunk each     streamed             result, in registers
//   Forward         Q                      K, V                 out
//   QueryBackward   Q, dout, out           K, V                 dQ
//   KeyBackward     K, V                   Q, dout, lse, delta  dK, dV
//
// lse is the logarithm of a query's softmax denominator, which the forward pass saves, and delta is its dout . out.
//
// Roles. A block is kGroups + 1 warpgroups of 128 threads. The first is the producer: one of its threads issues every
// TMA load, and it hands most of its registers to the others (setmaxnreg). Those are the consumers. Each holds one
// chunk of the item, and all of them read the same streamed tiles, so a tile is loaded once for kGroups chunks.
//
// Barriers. Shared memory has two rings of slots, one for held chunks and one for streamed tiles. A slot has two
// mbarriers. `full` completes when TMA has written the bytes that the producer announced, and `empty` when every
// consumer warp has released the slot:
//
//   producer:   wait empty -> announce the bytes on full -> issue TMA loads -> next slot
//   consumer:   wait full  -> wgmma reads the slot -> wait for the wgmma -> arrive on empty -> next slot
//
// Every consumer passes through every slot in order, even one whose tile its mask hides; `skip` does that. Nothing else
// synchronises the warpgroups, so they drift apart, and one's exponentials overlap another's wgmmas. The producer runs
// ahead as far as the rings allow, into the next item too.
//
// Masks. Each kernel is compiled twice. kBounded is for a window or documents, whose tests cost the backward pass 7% on
// an H200 even where they hide nothing.
//
// Registers. A warpgroup is four warps, and a wgmma leaves each with 16 rows of its result, in all columns. A lane has
// two of those rows, r = 0 and 1, and a quarter of their columns, c = 0, 1 and so on; scores.cuh draws which. A left
// operand (Fragments) has the same layout in bf16, two columns to a word, and four words, r first, for 16 columns.
//
// llmc/cuda/sm90/tiles.cuh has the tile types: Panels in shared memory, and Fragments and Accumulator in registers.
#pragma once

#include "llmc/cuda/attention/scores.cuh"
#include "llmc/cuda/sm90/tiles.cuh"

namespace llmc::cuda::sm90_attention {

using namespace sm90;

inline constexpr int kChunk = 64;

// What the query kernel leaves for the key kernel. Past the end, an infinite lse makes every probability 0.
struct alignas(16) ChunkStats {
    float lse_log2[kChunk];  // lse * log2(e) - kProbabilityScaleLog2
    float delta[kChunk];
};

struct Job : Attention<bf16> {
    TensorMap qkv_map, out_map, dout_map;  // for TMA, as (B,T,width): rows past T read as zeros
    int chunks;                            // of a sequence
    Schedule schedule;
    ChunkStats* stats;   // (B,NH,chunks)
    float* column_sums;  // (B,4 * chunks,qkv_width): of each warp's rows of dqkv; or null
    Fp8Out<e5m2> dqkv8;  // takes the place of dqkv
    // Given these, the gradients of queries and keys go back through RoPE and through QK-norm before they are stored.
    const float *rope_frequencies = nullptr, *qk_rstd = nullptr;
    // A zero that the compiler cannot see. Fragments::keep_in_loop uses it to stop ptxas from reusing live registers.
    uint32_t zero = 0;

    explicit Job(const Attention<bf16>& attention) : Attention<bf16>(attention) {}

    // A head's first column in a row of qkv, as TMA wants it.
    LLMC_DEVICE int key_column(int kv) const { return (heads.NH + kv) * heads.HS; }
    LLMC_DEVICE int value_column(int kv) const { return (heads.NH + heads.NKV + kv) * heads.HS; }
    LLMC_DEVICE ChunkStats* stats_of(int b, int h, int chunk) const {
        return stats + (int64_t{b} * heads.NH + h) * chunks + chunk;
    }
};

// A block's shared memory. `Kernel` is Forward, QueryBackward or KeyBackward, and gives:
//   kGroups                     the consumer warpgroups
//   Held, kHeldSlots            what one warpgroup holds, and the depth of that ring
//   Streamed, kStreamSlots      a streamed tile, and the depth of that ring, which takes the memory that is left
//   kStatsSlots                 kStreamSlots if statistics come with each tile, and otherwise 1
//   load_held, stream           the producer's part of an item
//   compute                     a consumer's part
template <class Kernel>
struct Shared {
    typename Kernel::Held held[Kernel::kHeldSlots][Kernel::kGroups];
    typename Kernel::Streamed streamed[Kernel::kStreamSlots];
    WarpStage stages[4 * Kernel::kGroups];  // each consumer warp's own, for storing results
    ChunkStats streamed_stats[Kernel::kStatsSlots];
    Item items[Kernel::kHeldSlots];  // tells the consumers which item a held slot belongs to
    RingBarriers<Kernel::kHeldSlots> held_ring;
    RingBarriers<Kernel::kStreamSlots> stream_ring;
};

// The producer's end of the ring of streamed tiles.
template <class Kernel>
struct Producer {
    Shared<Kernel>& shared;
    RingCursor<Kernel::kStreamSlots> cursor;

    // Waits for the next slot to be empty. fill(slot, its `full` barrier) must start TMA loads of exactly that many
    // bytes.
    template <class Fill>
    LLMC_DEVICE void stream(int bytes, Fill fill) {
        const int slot = cursor.wait_empty(shared.stream_ring);
        shared.stream_ring.full[slot].arrive_expecting(bytes);
        fill(slot, shared.stream_ring.full[slot]);
    }
};

// A consumer warp's end of both rings.
template <class Kernel>
struct Consumer {
    Shared<Kernel>& shared;
    int warp;   // among the consumers
    int place;  // which of the item's kGroups chunks this warpgroup has
    int held_slot;
    RingCursor<Kernel::kStreamSlots> cursor;

    LLMC_DEVICE auto& held() const { return shared.held[held_slot][place]; }
    // A wgmma gives each of the four warps 16 of the chunk's 64 rows.
    LLMC_DEVICE int warp_row() const { return warp % 4 * 16; }
    // Waits until the next streamed tile has landed, and returns its slot.
    LLMC_DEVICE int wait_full() { return cursor.wait_full(shared.stream_ring); }
    LLMC_DEVICE void release(int slot) const { arrive_as_warp(shared.stream_ring.empty[slot]); }
    LLMC_DEVICE void release_held() const { arrive_as_warp(shared.held_ring.empty[held_slot]); }
    // Passes over tiles that only other warpgroups need.
    LLMC_DEVICE void skip(int slots) {
        for (int i = 0; i < slots; i++) release(wait_full());
    }

    LLMC_DEVICE WarpStage& stage() const { return shared.stages[warp]; }
};

// Stores a warp's first `rows` rows of a result, which are `stride` apart, as bf16 or as FP8 times `scale`. A lane's
// accumulators are scattered pairs, so they pass through shared memory to leave as coalesced 128-bit stores. The other
// rows must be zeros if `column_sums` is given.
template <int HS, class Out>
LLMC_DEVICE void store_rows(Out* to, int stride, int rows, const Accumulator<HS>& result, WarpStage& stage,
                            float* column_sums = nullptr, float scale = 1.0f) {
    Fragments<HS> rounded;
    rounded.round(result);
    to += WarpStage::row(0) * stride + WarpStage::column();
#pragma unroll
    for (int panel = 0; panel < HS / kPanelColumns; panel++) {
        stage.put(rounded, panel);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            Out* packet = to + 4 * j * stride + panel * kPanelColumns;
            if constexpr (sizeof(Out) == 1) {
                store_bits_if(WarpStage::row(j) < rows, packet, pack_fp8x8<Out>(stage.packet(j), scale));
            } else {
                store128_if(WarpStage::row(j) < rows, packet, stage.packet(j));
            }
        }
        if (column_sums) stage.store_column_sums(column_sums + panel * kPanelColumns);
    }
}

// Stores one head's gradient for the 16 rows of a chunk that belong to warp 0 to 3, with their share of the bias
// gradient.
template <int HS>
LLMC_DEVICE void store_gradient(const Job& job, WarpStage& stage, int b, int chunk, int warp, int column,
                                const Accumulator<HS>& result) {
    const int width = job.heads.qkv_width(), first = chunk * kChunk + 16 * warp;
    const int64_t corner = (int64_t{b} * job.T + first) * width + column;
    float* sums = job.column_sums;
    if (sums) sums += ((int64_t{b} * job.chunks + chunk) * 4 + warp) * width + column;
    if (job.dqkv8.data)
        return store_rows(job.dqkv8.data + corner, width, job.T - first, result, stage, sums, job.dqkv8.scale);
    store_rows(job.dqkv + corner, width, job.T - first, result, stage, sums);
}

// The dynamic scheduler's counter. A block starts with item blockIdx.x, and draws a number after each item. So a launch
// draws as many numbers as it has items, and atomicInc wraps the counter round to 0 for the next launch.
template <class Kernel>
__device__ unsigned items_drawn = 0;

// The producer thread. For each item it loads the held chunks, and then streams the tiles. An item with b < 0 passes
// through the held ring too, with no bytes, and ends the consumers.
template <class Kernel>
LLMC_DEVICE void produce(const Job& job, Shared<Kernel>& shared) {
    Producer<Kernel> producer{shared, {}};
    RingCursor<Kernel::kHeldSlots> cursor;
    for (int n = blockIdx.x;; n = gridDim.x + atomicInc(&items_drawn<Kernel>, job.schedule.count() - 1)) {
        const Item item = job.schedule.item(n);
        const int slot = cursor.wait_empty(shared.held_ring);
        Mbarrier& full = shared.held_ring.full[slot];
        shared.items[slot] = item;
        if (item.b < 0) return full.arrive();
        full.arrive_expecting(sizeof shared.held[slot]);
        for (int place = 0; place < Kernel::kGroups; place++) {
            Kernel::load_held(job, item, place, shared.held[slot][place], full);
        }
        Kernel::stream(job, item, producer);
    }
}

// A consumer warp. Shuffling the item's fields tells the compiler that the warp agrees on them, so that what depends on
// them may use uniform registers and branches.
template <class Kernel>
LLMC_DEVICE void consume(const Job& job, Shared<Kernel>& shared, int warp) {
    Consumer<Kernel> consumer{shared, warp, warp / 4, 0, {}};
    RingCursor<Kernel::kHeldSlots> cursor;
    for (;;) {
        consumer.held_slot = cursor.wait_full(shared.held_ring);
        const Item& posted = shared.items[consumer.held_slot];
        const auto agreed = [](int value) { return __shfl_sync(kAllLanes, value, 0); };
        const Item item{agreed(posted.b), agreed(posted.head), agreed(posted.index)};
        if (item.b < 0) return;
        Kernel::compute(job, item, consumer);
        // Under a causal mask an item's chunks have unequal work, so the warpgroups take turns at the longest.
        consumer.place = Kernel::kGroups - 1 - consumer.place;
    }
}

// The job is a __grid_constant__ so that TMA can read its tensor maps where they lie. With PDL, the barriers are set up
// while the previous kernel is still finishing.
template <class Kernel>
__global__ void __launch_bounds__((Kernel::kGroups + 1) * kWarpgroup, 1) kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<Kernel>>();
    if (threadIdx.x == 0) {
        shared.held_ring.init(4 * Kernel::kGroups);
        shared.stream_ring.init(4 * Kernel::kGroups);
    }
    sync_cluster();  // publishes the barriers; a cluster here is one block
    pdl_wait();
    pdl_launch_dependents();
    const int warp = warp_in_block();
    // Registers a thread, out of the SM's 65,536: 128 * (32 + 3 * 160) or 128 * (40 + 2 * 232).
    if (warp < 4) {
        shrink_registers<Kernel::kGroups == 3 ? 32 : 40>();
        if (threadIdx.x == 0) produce(job, shared);
    } else {
        grow_registers<Kernel::kGroups == 3 ? 160 : 232>();
        consume(job, shared, warp - 4);
    }
}

// `heads` is NH for the kernels that hold queries, and NKV for the one that holds keys.
template <class Kernel>
void launch_kernel(Job job, int heads, cudaStream_t stream) {
    job.schedule = {heads, job.B * heads, static_cast<int>(ceil_div(job.chunks, Kernel::kGroups))};
    const auto blocks = static_cast<unsigned>(std::min(job.schedule.count(), device_limits().sm_count));
    launch(kernel<Kernel>, {blocks, (Kernel::kGroups + 1) * kWarpgroup, kSharedBytes<Shared<Kernel>>, stream, true},
           job);
}

// The chunk of queries at a place in an item. Items are counted from the end of the sequence, so that index 0 has the
// most keys to see, and an item with too few chunks is also the cheapest. The chunk of an idle warpgroup is negative.
template <int kGroups>
LLMC_DEVICE int query_chunk(const Job& job, const Item& item, int place) {
    return job.chunks - (item.index + 1) * kGroups + place;
}

// Counting in tiles of `keys`, the first that a chunk of queries sees. An idle warpgroup counts as chunk 0.
template <bool kBounded>
LLMC_DEVICE int first_tile_of(const Job& job, const Item& item, int chunk, int keys) {
    return kBounded ? first_key_tile(job, item.b, max(chunk, 0) * kChunk, keys) : 0;
}

}  // namespace llmc::cuda::sm90_attention
