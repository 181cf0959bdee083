// The frame of the Hopper attention kernels. A persistent block takes one item after another: a few chunks of 64
// positions of one head. Each consumer warpgroup holds one chunk, while a producer thread streams the other side's
// tiles past them all. Warpgroups meet only in the rings, so one's exponentials overlap another's products.
#pragma once

#include "llmc/cuda/attention/job.cuh"
#include "llmc/cuda/sm90/tiles.cuh"

namespace llmc::cuda::sm90_attention {

using namespace sm90;

inline constexpr int kChunk = 64;

// The backward pass makes its probabilities this much too large, so that exp2_approx flushes none that a float can
// hold.
inline constexpr float kLiftLog2 = 24.0f, kUnlift = 0x1p-24f;

// What the query kernel leaves for the key kernel. Past the end, an infinite lse makes every probability 0.
struct alignas(16) ChunkStats {
    float lse_log2[kChunk], delta[kChunk];
};

struct Item {
    int b, head, index;  // index 0 has the most work of its head; b < 0 ends the block
};

// Heads go in batches that fit in L2, and within a batch the longest items go first. The ragged batch leads, so
// that the launch ends on a whole batch of short items.
struct Schedule {
    static constexpr int kBatch = 48;
    int heads, sequence_heads, per_head;

    LLMC_HOST_DEVICE int count() const { return sequence_heads * per_head; }
    LLMC_DEVICE Item item(int n) const {
        if (n >= count()) return {-1, 0, 0};
        const int ragged = sequence_heads % kBatch, past_ragged = n - ragged * per_head;
        const int first = past_ragged < 0 ? 0 : ragged + past_ragged / (kBatch * per_head) * kBatch;
        const int size = past_ragged < 0 ? ragged : kBatch, within = n - first * per_head;
        const int sequence_head = first + within % size;
        return {sequence_head / heads, sequence_head % heads, within / size};
    }
};

struct Job : Attention<bf16> {
    TensorMap qkv_map, out_map, dout_map;
    int chunks;  // of a sequence
    Schedule schedule;
    ChunkStats* stats;   // (B,NH,chunks)
    float* column_sums;  // (B,4 * chunks,qkv_width): of each warp's rows of dqkv; or null
    Fp8Out<e5m2> dqkv8;  // takes the place of dqkv
    uint32_t zero = 0;   // for keep_in_loop

    explicit Job(const Attention<bf16>& attention) : Attention<bf16>(attention) {}

    LLMC_DEVICE int key_column(int kv) const { return (heads.NH + kv) * heads.HS; }
    LLMC_DEVICE int value_column(int kv) const { return (heads.NH + heads.NKV + kv) * heads.HS; }
    LLMC_DEVICE ChunkStats* stats_of(int b, int h, int chunk) const {
        return stats + (int64_t{b} * heads.NH + h) * chunks + chunk;
    }
};

// Kernel gives kGroups, kHeldSlots, kStreamSlots, and the types Held (one warpgroup's) and Streamed.
template <class Kernel>
struct Shared {
    typename Kernel::Held held[Kernel::kHeldSlots][Kernel::kGroups];
    typename Kernel::Streamed streamed[Kernel::kStreamSlots];
    WarpStage stages[4 * Kernel::kGroups];
    ChunkStats streamed_stats[Kernel::kStatsSlots];
    Item items[Kernel::kHeldSlots];
    RingBarriers<Kernel::kHeldSlots> held_ring;
    RingBarriers<Kernel::kStreamSlots> stream_ring;
};

template <class Kernel>
struct Producer {
    Shared<Kernel>& shared;
    RingCursor<Kernel::kStreamSlots> cursor;

    // fill(slot, barrier) starts copies of exactly that many bytes.
    template <class Fill>
    LLMC_DEVICE void stream(int bytes, Fill fill) {
        const int slot = cursor.wait_empty(shared.stream_ring);
        shared.stream_ring.full[slot].arrive_expecting(bytes);
        fill(slot, shared.stream_ring.full[slot]);
    }
};

template <class Kernel>
struct Consumer {
    Shared<Kernel>& shared;
    int warp;   // among the consumers
    int place;  // of this warpgroup's chunk within the item
    int held_slot;
    RingCursor<Kernel::kStreamSlots> cursor;

    LLMC_DEVICE auto& held() const { return shared.held[held_slot][place]; }
    LLMC_DEVICE int warp_row() const { return warp % 4 * 16; }
    LLMC_DEVICE int wait_full() { return cursor.wait_full(shared.stream_ring); }
    LLMC_DEVICE void release(int slot) const { arrive_as_warp(shared.stream_ring.empty[slot]); }
    LLMC_DEVICE void release_held() const { arrive_as_warp(shared.held_ring.empty[held_slot]); }
    LLMC_DEVICE void skip(int slots) {
        for (int i = 0; i < slots; i++) release(wait_full());
    }

    LLMC_DEVICE WarpStage& stage() const { return shared.stages[warp]; }
};

// Stores a warp's first `rows` rows of a result, which are `stride` apart, as bf16 or as e5m2 times `scale`. The rest
// must be zeros if `column_sums` is given.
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

// The 16 rows of a chunk that belong to warp 0 to 3.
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

// Calls body(score, own, offset). The score's key is own + offset = `ahead` + kSign * (column - row) positions after
// its query, and `offset` is a constant.
template <int kSign, class Scores, class Body>
LLMC_DEVICE void with_distances(Scores& s, int ahead, Body body) {
    const int own = ahead + kSign * (Scores::column(0) - Scores::row(0));
    Scores::each([&](int r, int c) { body(s(r, c), own, kSign * (c / 2 * 8 + c % 2 - 8 * r)); });
}

template <int kSign, class Scores>
LLMC_DEVICE void add_alibi(Scores& s, float slope_per_scale, int ahead) {
    if (slope_per_scale == 0.0f) return;
    with_distances<kSign>(s, ahead, [&](float& score, int own, int offset) {
        score = fmaf(slope_per_scale, static_cast<float>(own) + offset, score);
    });
}

template <int kSign, class Scores>
LLMC_DEVICE void mask_future(Scores& s, float masked, int ahead) {
    with_distances<kSign>(s, ahead, [&](float& score, int own, int offset) { score = own > -offset ? masked : score; });
}

LLMC_DEVICE float slope_per_scale(const Job& job, int h) {
    return job.heads.alibi ? job.heads.alibi[h] / job.scale : 0.0f;
}

// Hands out items. Each launch draws as many numbers as it has items, which wraps the count round to 0 for the next.
template <class Kernel>
__device__ unsigned items_drawn = 0;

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
        consumer.place = Kernel::kGroups - 1 - consumer.place;  // the short chunk and the long one take turns
    }
}

template <class Kernel>
__global__ void __launch_bounds__((Kernel::kGroups + 1) * kWarpgroup, 1) kernel(const __grid_constant__ Job job) {
    auto& shared = aligned_shared<Shared<Kernel>>();
    if (threadIdx.x == 0) {
        shared.held_ring.init(4 * Kernel::kGroups);
        shared.stream_ring.init(4 * Kernel::kGroups);
    }
    sync_cluster();
    pdl_wait();
    pdl_launch_dependents();
    const int warp = warp_in_block();
    if (warp < 4) {
        shrink_registers<Kernel::kGroups == 3 ? 32 : 40>();
        if (threadIdx.x == 0) produce(job, shared);
    } else {
        grow_registers<Kernel::kGroups == 3 ? 160 : 232>();
        consume(job, shared, warp - 4);
    }
}

template <class Kernel>
void launch_kernel(Job job, int heads, cudaStream_t stream) {
    job.schedule = {heads, job.B * heads, static_cast<int>(ceil_div(job.chunks, Kernel::kGroups))};
    const auto blocks = static_cast<unsigned>(std::min(job.schedule.count(), device_limits().sm_count));
    launch(kernel<Kernel>, {blocks, (Kernel::kGroups + 1) * kWarpgroup, kSharedBytes<Shared<Kernel>>, stream, true},
           job);
}

// Items of queries are counted from the end of the sequence, so that a short one is also the cheapest. The chunk of an
// idle warpgroup is negative.
template <int kGroups>
LLMC_DEVICE int query_chunk(const Job& job, const Item& item, int place) {
    return job.chunks - (item.index + 1) * kGroups + place;
}

}  // namespace llmc::cuda::sm90_attention
