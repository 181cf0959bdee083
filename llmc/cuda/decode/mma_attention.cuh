// Grouped decoding attention on the tensor cores, for 16-bit heads of 64 or 128. attention.cuh serves the rest.
//
// Tiles. Up to 8 query heads of one group are the rows of an mma.sync, so their keys are read and multiplied once. A
// work item is one split of the keys of one such set of heads. A block's four warps take its keys in turn, 8 KiB at a
// time, each with an online softmax of its own.
//
// Pipeline. It is mostly occupancy: 12 or 16 warps on an SM each have their 8 KiB in flight, straight into
// registers. That needs no shared memory, because the order of columns within a head is free. A lane's 16 bytes of a
// key go in as they are. The values are multiplied as out^T = V^T P^T: the scores' accumulator is already laid out as
// that right operand, and byte permutations turn two rows of V into the left one. With programmatic dependent launch
// (PDL), a warp's first tile is loaded while the kernels that make its query still run.
//
// Barriers. The warps' results are merged through shared memory. Where a row has several splits, the block that
// finishes last merges them, in their order, so a result depends neither on timing nor on the other rows.
#pragma once

#include "llmc/base/fastdiv.h"
#include "llmc/cuda/common/mma.cuh"
#include "llmc/cuda/common/row_ptx.cuh"
#include "llmc/cuda/decode/warp_attention.cuh"

namespace llmc::cuda::mma_decode {

inline constexpr int kWarps = 4, kHeads = 8;

// A few long rows need many splits to fill the GPU, and many rows are fastest with few, since each item starts with a
// wait for memory. So there are up to 8 splits of 512 keys, which then grow to 2,048 keys, and only then become more.
LLMC_HOST_DEVICE int splits_of(int keys) {
    const int short_ones = (keys - 1) / 512 + 1, long_ones = (keys - 1) / 2048 + 1;
    return short_ones <= 8 ? short_ones : long_ones <= 8 ? 8 : long_ones <= 32 ? long_ones : 32;
}
LLMC_HOST_DEVICE constexpr int blocks_per_sm(int HS) { return HS == 64 ? 4 : 3; }  // that the registers allow

template <class E>
struct Job {
    E* out;
    const E* qkv;
    KvCache cache;
    DecodeRows rows;
    Heads heads;
    HeadShape shape;
    FastDiv sets_per_group, sets;  // of up to kHeads query heads: in a group, and in a row
    int group, max_splits;
    float* partials;     // (N, NH, max_splits) partial results
    unsigned* finished;  // (N, sets) counts splits
    int early_keys;      // of its first item, that a block loads or prefetches while the kernels before it end
};

// One block's work.
struct Item {
    int row, set, split, splits;
    int position, first_key, end_key;
};

// The keys that a row's newest token sees.
struct KeyRange {
    int first, end;

    template <class E>
    LLMC_DEVICE KeyRange(const Job<E>& job, int row) : end(job.rows.positions[row] + 1) {
        first = job.heads.mask(job.rows.slots[row]).first_key(end - 1);
    }
    LLMC_DEVICE int splits() const { return splits_of(end - first); }
};

// By a whole warp.
template <class E>
LLMC_DEVICE int count_items(const Job<E>& job) {
    int splits = 0;
#pragma unroll 1
    for (int row = lane_index(); row < job.rows.N; row += kWarpSize) splits += KeyRange(job, row).splits();
    return warp_reduce(splits, Sum{}) * job.sets.divisor;
}

// By a whole warp, for an index below count_items. A split's sets are adjacent. The rows' first splits come first, and
// need no search: a block that had to wait for room on its SM is on the step's critical path from its first
// instruction. The other splits follow by row, and rows differ in how many they have, so the warp counts through them.
template <class E>
LLMC_DEVICE Item find_item(const Job<E>& job, int index) {
    int row = job.sets.quotient(index), split = 0;
    const int set = index - row * job.sets.divisor;
    if (row >= job.rows.N) {
        split = row - job.rows.N;
#pragma unroll 1
        for (row = 0;; row += kWarpSize) {
            const int own = row + lane_index(), others = own < job.rows.N ? KeyRange(job, own).splits() - 1 : 0;
            const Prefix<int> earlier = warp_prefix(others);
            if (split < earlier.total) {
                const int lane =
                    __popc(static_cast<unsigned>(__ballot_sync(kAllLanes, earlier.before + others <= split)));
                row += lane, split += 1 - __shfl_sync(kAllLanes, earlier.before, lane);
                break;
            }
            split -= earlier.total;
        }
    }
    const KeyRange keys(job, row);
    Item item{row, set, split, keys.splits(), keys.end - 1, keys.first, keys.end};
    if (item.splits == 1) return item;
    // Splits meet at the borders of pages.
    const int first_page = keys.first / kPagePositions, pages = item.position / kPagePositions + 1 - first_page;
    const auto border = [&](int s) { return (first_page + pages * s / item.splits) * kPagePositions; };
    item.first_key = max(keys.first, border(split)), item.end_key = min(keys.end, border(split + 1));
    return item;
}

// A warp's online softmax. Lane (g, t) has the scores of head g, and the outputs of heads 2t and 2t + 1.
template <class E, int HS>
class WarpSoftmax {
  public:
    static constexpr int kKeys = 2048 / HS;  // in a tile, which lies within one page

    // `query` is null for a head that does not exist.
    LLMC_DEVICE WarpSoftmax(const E* query, float scale, float slope) : scale_(scale), slope_(slope * kLog2E) {
#pragma unroll
        for (int i = 0; i < HS / 32; i++) query_[i] = query ? as_bits(load128(query + 32 * i + 8 * t())) : uint4{};
    }

    // Whether the item has all of the tile at `first`, and the cache does too. Such a tile needs no tests.
    static LLMC_DEVICE bool is_whole(const Item& item, int first) {
        return first >= item.first_key && first + kKeys <= min(item.end_key, item.position);
    }

    // A lane's share of a tile's keys and values, which start at `keys` and `values`.
    struct Tile {
        uint4 k[kKeys / 8][HS / 32], v[kKeys / 4][HS / 64];

        LLMC_DEVICE void load_whole(const E* keys, const E* values) {
            load(keys, values, {keys, values}, [](int) { return true; });
        }
        // The newest token's key and value are in qkv. They also stand in for those that the item does not have, which
        // get a weight of zero, so no load needs a branch.
        LLMC_DEVICE void load_edge(const Item& item, int first, const E* keys, const E* values, NewestToken newest) {
            const int begin = item.first_key - first, end = min(item.end_key, item.position) - first;
            load(keys, values, newest, [&](int key) { return key >= begin && key < end; });
        }

      private:
        // The lane's offsets are added first, so that the rest are constants within the load instructions.
        template <class IsCached>
        LLMC_DEVICE void load(const E* keys, const E* values, NewestToken newest, IsCached is_cached) {
            keys += g() * HS + 8 * t(), newest.own_key += 8 * t();
            values += 2 * t() * HS + 8 * g(), newest.own_value += 8 * g();
#pragma unroll
            for (int n = 0; n < kKeys / 8; n++) {
                const E* const from = is_cached(8 * n + g()) ? keys + 8 * n * HS : newest.own_key;
#pragma unroll
                for (int i = 0; i < HS / 32; i++) k[n][i] = load16_once(from + 32 * i);
            }
#pragma unroll
            for (int n = 0; n < kKeys / 4; n++) {
                const E* const from = is_cached(own_key(n)) ? values + (n / 2 * 8 + n % 2) * HS : newest.own_value;
#pragma unroll
                for (int i = 0; i < HS / 64; i++) v[n][i] = load16_once(from + 64 * i);
            }
        }
    };

    LLMC_DEVICE void absorb(const Item& item, int first, const Tile& tile) {
        const auto& k = tile.k;
        float p[kKeys / 4], row_max = row_max_;  // of the keys at own_key
#pragma unroll
        for (int n = 0; n < kKeys / 8; n++) {
            float dots[4] = {};
#pragma unroll
            for (int i = 0; i < HS / 32; i++) {
                mma_16bit<E>(dots, {query_[i].x, 0, query_[i].y, 0}, k[n][i].x, k[n][i].y);
                mma_16bit<E>(dots, {query_[i].z, 0, query_[i].w, 0}, k[n][i].z, k[n][i].w);
            }
#pragma unroll
            for (int i = 2 * n; i < 2 * n + 2; i++) {
                const int key = first + own_key(i);
                p[i] = seen(item, key) ? fmaf(dots[i % 2], scale_, slope_ * static_cast<float>(key - item.position))
                                       : -INFINITY;
                row_max = fmaxf(row_max, p[i]);
            }
        }
        rescale_to(warp_reduce<4>(row_max, Max{}));
#pragma unroll
        for (float& weight : p) sum_ += weight = exp2_approx(weight - row_max_);
#pragma unroll
        for (int i = 0; i < kKeys / 4; i += 4) add_values(p + i, tile.v + i);
    }

    // Writes (kHeads) partial results, as warp_attention.cuh lays them out, `stride` floats apart.
    LLMC_DEVICE void store(float* partials, int stride) const {
#pragma unroll
        for (int i = 0; i < HS / 4; i++) {
            const int column = i / 16 * 64 + 8 * g() + i % 16 / 2;
            partials[(2 * t() + i % 2) * stride + column] = out_[i / 4][i % 4];
        }
        const float sum = warp_reduce<4>(sum_, Sum{});
        if (t() == 0) partials[g() * stride + HS] = row_max_, partials[g() * stride + HS + 1] = sum;
    }

  private:
    static LLMC_DEVICE int g() { return lane_index() / 4; }
    static LLMC_DEVICE int t() { return lane_index() % 4; }
    static LLMC_DEVICE int own_key(int i) { return i / 2 * 8 + 2 * t() + i % 2; }
    static LLMC_DEVICE bool seen(const Item& item, int key) { return key >= item.first_key && key < item.end_key; }

    LLMC_DEVICE void rescale_to(float row_max) {
        const float factor = exp2_approx(row_max_ - row_max);
        const float of_output[2] = {__shfl_sync(kAllLanes, factor, 8 * t()),
                                    __shfl_sync(kAllLanes, factor, 8 * t() + 4)};
        row_max_ = row_max, sum_ *= factor;
#pragma unroll
        for (int i = 0; i < HS / 4; i++) out_[i / 4][i % 4] *= of_output[i % 2];
    }

    // 16 keys. The tensor cores have time to spare, so each weight goes in as two 16-bit terms, and loses no accuracy.
    LLMC_DEVICE void add_values(const float* p, const uint4 (*v)[HS / 64]) {
        uint32_t high[2], low[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float2 rounded = unpack_pair<E>(high[i] = pack_pair<E>(p[2 * i], p[2 * i + 1]));
            low[i] = pack_pair<E>(p[2 * i] - rounded.x, p[2 * i + 1] - rounded.y);
        }
#pragma unroll
        for (int w = 0; w < HS / 16; w++) {
            const auto word = [&](int key) { return as_packed<E>(v[key][w / 4]).words[w % 4]; };
            const uint32_t columns[4] = {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                                         __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
            mma_16bit<E>(out_[w], columns, low[0], low[1]);
            mma_16bit<E>(out_[w], columns, high[0], high[1]);
        }
    }

    uint4 query_[HS / 32];
    float scale_, slope_;
    float row_max_ = AttentionMask::kInitialMax, sum_ = 0, out_[HS / 16][4] = {};
};

// An item's query heads, and where their results go.
template <class E>
struct HeadSet {
    int kv_head, skipped, first, count;  // `skipped` heads of the group are in earlier sets
    E* out;                              // (count,HS)
    float* of_splits;                    // (count,max_splits) partial results

    LLMC_DEVICE HeadSet(const Job<E>& job, const Item& item)
        : kv_head(job.sets_per_group.quotient(item.set)),
          skipped(job.sets_per_group.remainder(item.set) * kHeads),
          first(kv_head * job.group + skipped),
          count(min(+kHeads, job.group - skipped)),
          out(job.out + (int64_t{item.row} * job.heads.NH + first) * job.heads.HS),
          of_splits(job.partials +
                    (int64_t{item.row} * job.heads.NH + first) * job.max_splits * job.shape.partial_floats()) {}
};

template <int HS, class E>
LLMC_DEVICE void merge_warps(const Job<E>& job, const Item& item, const float* of_warps) {
    constexpr int kFloats = HS + 2;
    const HeadSet<E> set(job, item);
    for (int i = threadIdx.x; i < set.count * HS; i += blockDim.x) {
        const MergedColumn merged(of_warps + i / HS * kWarps * kFloats, kWarps, job.shape, i % HS);
        if (item.splits == 1) {
            set.out[i] = merged.output();
            continue;
        }
        float* partial = set.of_splits + (i / HS * job.max_splits + item.split) * kFloats;
        partial[i % HS] = merged.weighted[0];
        if (i % HS == 0) partial[HS] = merged.row_max, partial[HS + 1] = merged.sum;
    }
}

// Counts the block's splits as done, and merges the sets of which it has done the last. This comes after all its items,
// because a fence takes microseconds on an SM that has loads in flight. Each warp takes items of its own.
template <int HS, class E>
LLMC_DEVICE void merge_splits(const Job<E>& job, int items) {
    __threadfence();
    for (int index = blockIdx.x + warp_index() * gridDim.x; index < items; index += kWarps * gridDim.x) {
        const Item item = find_item(job, index);
        const auto last = static_cast<unsigned>(item.splits - 1);
        unsigned* const finished = job.finished + item.row * job.sets.divisor + item.set;
        if (last == 0 || !__any_sync(kAllLanes, lane_index() == 0 && atomicInc(finished, last) == last)) continue;
        __threadfence();
        const HeadSet<E> set(job, item);
        // Nothing else runs by now, so each trip to L2 counts. A lane takes 8 columns, of a head that HS / 8 share.
        constexpr int kLanes = HS / 8;
#pragma unroll 1
        for (int head = lane_index() / kLanes; head < set.count; head += kWarpSize / kLanes) {
            const int column = lane_index() % kLanes;
            const MergedColumns<8, 8> merged(set.of_splits + head * job.max_splits * (HS + 2), item.splits, job.shape,
                                             column, kLanes);
#pragma unroll
            for (int i = 0; i < 8; i++) set.out[head * HS + column + i * kLanes] = merged.output(i);
        }
    }
}

// Returns whether the item is one of several splits. A block's first item starts before the kernels ahead have ended.
template <int HS, bool kFirst, class E>
LLMC_DEVICE bool attend(const Job<E>& job, int index, float (&of_warps)[kHeads][kWarps][HS + 2]) {
    using Softmax = WarpSoftmax<E, HS>;
    constexpr int kRound = kWarps * Softmax::kKeys;
    const Item item = find_item(job, index);
    const HeadSet<E> set(job, item);
    Heads heads = job.heads;
    heads.HS = HS;  // as a constant, it turns the addresses' 64-bit multiplies into shifts
    const KvView cache(job.cache, heads, job.rows.slots[item.row], set.kv_head);
    // In place of KvView::value, which would take more registers and a second look at the page table.
    const auto values_of = [&](const E* keys) { return job.cache.values + (keys - job.cache.keys); };
    const auto prefetch = [&](int at) {
        const int bytes = min(+Softmax::kKeys, item.end_key - at) * HS * static_cast<int>(sizeof(E));
        if (lane_index() > 0 || bytes <= 0) return;
        const E* const keys = cache.key(at);
        prefetch_l2(keys, bytes), prefetch_l2(values_of(keys), bytes);
    };
    int first = (item.first_key / Softmax::kKeys + warp_index()) * Softmax::kKeys;
    typename Softmax::Tile tile{};
    bool loaded = kFirst && Softmax::is_whole(item, first);
    if constexpr (kFirst) {
        if (loaded) tile.load_whole(cache.key(first), values_of(cache.key(first)));
        const int end = min(item.end_key, item.first_key + job.early_keys);
#pragma unroll 1
        for (int at = first + loaded * kRound; at < end; at += kRound) prefetch(at);
        pdl_wait();
    }

    const E* const token = job.qkv + int64_t{item.row} * heads.qkv_width();
    const E* const key = token + (job.heads.NH + set.kv_head) * HS;
    const NewestToken newest{key, key + job.heads.NKV * HS};
    const bool real = lane_index() / 4 < set.count;
    const int head = set.first + lane_index() / 4;
    Softmax softmax(real ? token + head * HS : nullptr, job.shape.scale,
                    real && job.heads.alibi ? job.heads.alibi[head] : 0.0f);
    // The last warp, which has the fewest tiles, caches the newest token. Half of its lanes take the value.
    if (const int c = lane_index() / 2 * 8;
        warp_index() == kWarps - 1 && c < HS && set.skipped == 0 && item.end_key > item.position) {
        const bool is_value = lane_index() % 2 == 1;
        E* const to = cache.key(item.position, c);
        store128(is_value ? values_of(to) : to, load128((is_value ? newest.own_value : newest.own_key) + c));
    }
#pragma unroll 1
    for (; first < item.end_key; first += kRound, loaded = false) {
        const E* const keys = cache.key(first);
        if (!Softmax::is_whole(item, first)) {
            tile.load_edge(item, first, keys, values_of(keys), newest);
        } else if (!loaded) {
            tile.load_whole(keys, values_of(keys));
        }
        if (HS == 128) prefetch(first + kRound);  // its fewer warps need this: 5% of a step on an H100
        softmax.absorb(item, first, tile);
    }
    softmax.store(of_warps[0][warp_index()], kWarps * (HS + 2));
    __syncthreads();
    merge_warps<HS>(job, item, of_warps[0][0]);
    __syncthreads();
    return item.splits > 1;
}

template <class E, int HS>
__global__ void __launch_bounds__(kWarps* kWarpSize, blocks_per_sm(HS)) kernel(const __grid_constant__ Job<E> job) {
    __shared__ float of_warps[kHeads][kWarps][HS + 2];
    pdl_launch_dependents();
    if (job.heads.documents.spans) pdl_wait();  // an op of this pass writes them
    const int items = count_items(job);
    int index = blockIdx.x;
    if (index >= items) return;  // the first block never does, so the grid still waits
    bool any_split = attend<HS, true>(job, index, of_warps);
    while ((index += gridDim.x) < items) any_split |= attend<HS, false>(job, index, of_warps);
    if (any_split) merge_splits<HS>(job, items);
}

inline int sets_per_group(const Heads& heads) { return static_cast<int>(ceil_div(heads.group(), kHeads)); }
inline size_t workspace_bytes(int N, const Heads& heads, const KvCache& cache) {
    return splits_of(cache.capacity) == 1 ? 0
                                          : sizeof(float) * N * heads.NH * splits_of(cache.capacity) * (heads.HS + 2);
}

// `counters` is one zero for each set of each row, and is left so.
template <class E>
void run(E* out, const E* qkv, const KvCache& cache, const DecodeRows& rows, const Heads& heads, void* workspace,
         unsigned* counters, cudaStream_t stream) {
    const int sets = heads.NKV * sets_per_group(heads);
    const auto blocks = static_cast<int>(std::min<int64_t>(int64_t{rows.N} * sets * splits_of(cache.capacity),
                                                           blocks_per_sm(heads.HS) * device_limits().sm_count));
    const int early_keys = device_limits().l2_bytes * 2 / 5 / blocks / (2 * heads.HS * static_cast<int>(sizeof(E)));
    const Job<E> job{out,
                     qkv,
                     cache,
                     rows,
                     heads,
                     HeadShape(heads.HS),
                     FastDiv(sets_per_group(heads)),
                     FastDiv(sets),
                     heads.group(),
                     splits_of(cache.capacity),
                     static_cast<float*>(workspace),
                     counters,
                     early_keys};
    launch(heads.HS == 64 ? kernel<E, 64> : kernel<E, 128>, {dim3(blocks), kWarps * kWarpSize, 0, stream, true}, job);
}

}  // namespace llmc::cuda::mma_decode
