// Decoding attention as a kernel of its own: split-KV, as in Flash-Decoding, for one new token in each row.
// It needs no tensor cores, and serves the types and head sizes that mma_attention.cuh does not.
//
// A few rows and heads would leave most SMs idle, so a sequence's keys are cut into splits of up to 320, or into 16
// splits if there are more. A block takes one split of one key head. Its warps serve all the query heads of that head's
// group (GQA), so the keys leave memory once, and up to four warps share each query head's keys. Each warp runs
// warp_attention.cuh's online softmax straight from global memory. After one __syncthreads, their partial results are
// merged from shared memory. A second kernel merges the splits of the rows that have several.
//
// The same launch stores the new token's key and value in the cache. The group size is a run-time value.
#pragma once

#include <algorithm>

#include "llmc/base/fastdiv.h"
#include "llmc/cuda/decode/warp_attention.cuh"

namespace llmc::cuda {

inline constexpr int kDecodeMaxWarps = 16, kDecodeMaxWarpsPerHead = 4;
inline constexpr int kDecodeKeysPerSplit = 320, kDecodeMaxSplits = 16;

// The query heads that a block serves: the whole group, or the largest equal part of it that has a warp for each.
constexpr int heads_per_block(int group) {
    int heads = std::min(group, kDecodeMaxWarps);
    while (group % heads != 0) heads--;
    return heads;
}

// Divisor divides by the group size. The trainer's is FastDiv, and dev/cuda/attention_decode.cu benchmarks others.
template <class Divisor>
struct DecodeAttention {
    floatX* out;
    const floatX* qkv;
    KvCache cache;
    const int *positions, *slots;
    Heads heads;
    HeadShape shape;
    Divisor group;
    int max_splits;
    float* partials;  // (N, NH, max_splits) partial results, of the rows that have more than one split

    LLMC_DEVICE KeySplits splits(int64_t row) const {
        const int position = positions[row];
        return {heads.mask(slots[row]).first_key(position), position, kDecodeKeysPerSplit, max_splits};
    }
    LLMC_DEVICE float* partials_of(int64_t row, int head) const {
        return partials + (row * heads.NH + head) * max_splits * shape.partial_floats();
    }
};

// A block is (lanes, its heads, the warps that share each head's keys), and the grid (rows, NH / its heads,
// max_splits).
template <bool kPacked, class Divisor>
__global__ void __launch_bounds__(kDecodeMaxWarps* kWarpSize) attention_decode_kernel(DecodeAttention<Divisor> op) {
    const int HS = op.shape.HS, floats = op.shape.partial_floats();
    const int member = threadIdx.y, slice = threadIdx.z, slices = blockDim.z;
    const int head = blockIdx.y * blockDim.y + member, kv_head = op.group.quotient(head), split = blockIdx.z;
    const int64_t row = blockIdx.x;
    pdl_launch_dependents();
    pdl_wait();

    const int position = op.positions[row];
    const KvView cache(op.cache, op.heads, op.slots[row], kv_head);
    const KeySplits splits = op.splits(row);
    if (split >= splits.count) return;  // the grid is sized for a full cache
    const floatX* token = op.qkv + row * op.heads.qkv_width();

    WarpAttention<kPacked> attention(op.shape, position, op.heads.alibi ? op.heads.alibi[head] : 0.0f);
    attention.set_query(token + head * HS);
    // One warp of each head takes the new token, and one of each group stores it.
    if (split == 0 && slice == slices - 1) {
        const floatX *key = token + (op.heads.NH + kv_head) * HS, *value = key + op.heads.NKV * HS;
        attention.absorb_newest(key, value);
        const bool first_of_group = head == kv_head * static_cast<int>(op.group.divisor);
        for (int c = lane_index(); first_of_group && c < HS; c += kWarpSize) {
            *cache.key(position, c) = key[c];
            *cache.value(position, c) = value[c];
        }
    }
    // The warps of a head interleave their loads over the split.
    const int per_load = op.shape.keys_per_load(), first = splits.start(split);
    attention.absorb_run(cache, first + slice * per_load, slices * per_load, min(first + splits.length, position));
    float* head_partials = dynamic_shared<float>() + member * slices * floats;
    attention.store_partial(head_partials + slice * floats);
    __syncthreads();

    // Merges the head's warps. A row with one split is then finished.
    for (int c = slice * kWarpSize + lane_index(); c < HS; c += slices * kWarpSize) {
        const MergedColumn merged(head_partials, slices, op.shape, c);
        if (splits.count == 1) {
            op.out[(row * op.heads.NH + head) * HS + c] = merged.output();
        } else {
            float* partial = op.partials_of(row, head) + split * floats;
            partial[c] = merged.weighted[0];
            if (c == 0) partial[HS] = merged.row_max, partial[HS + 1] = merged.sum;
        }
    }
}

// The second kernel. The grid is (rows, NH), with a thread for each column.
template <class Divisor>
__global__ void merge_splits_kernel(DecodeAttention<Divisor> op) {
    pdl_launch_dependents();
    pdl_wait();
    const int64_t row = blockIdx.x;
    const int head = blockIdx.y, column = threadIdx.x, splits = op.splits(row).count;
    if (splits == 1) return;
    const MergedColumn merged(op.partials_of(row, head), splits, op.shape, column);
    op.out[(row * op.heads.NH + head) * op.shape.HS + column] = merged.output();
}

inline int max_decode_splits(int capacity) {
    return KeySplits(0, capacity - 1, kDecodeKeysPerSplit, kDecodeMaxSplits).count;
}

inline size_t attention_decode_workspace(int N, const Heads& heads, int capacity) {
    const int splits = max_decode_splits(capacity);
    return splits == 1 ? 0 : sizeof(float) * N * heads.NH * splits * HeadShape(heads.HS).partial_floats();
}

template <class Divisor>
void launch_attention_decode(floatX* out, const floatX* qkv, const KvCache& cache, const DecodeRows& rows,
                             const Heads& heads, void* workspace, cudaStream_t stream) {
    const HeadShape shape(heads.HS);
    const int splits = max_decode_splits(cache.capacity), block_heads = heads_per_block(heads.group());
    const int slices = std::min(kDecodeMaxWarps / block_heads, kDecodeMaxWarpsPerHead);
    const DecodeAttention<Divisor> op{out,        qkv,
                                      cache,      rows.positions,
                                      rows.slots, heads,
                                      shape,      Divisor(heads.group()),
                                      splits,     static_cast<float*>(workspace)};

    const bool packed = heads.HS % kLaneColumns == 0 && aligned16(qkv, cache.keys, cache.values);
    const dim3 grid(rows.N, heads.NH / block_heads, splits);
    launch(packed ? attention_decode_kernel<true, Divisor> : attention_decode_kernel<false, Divisor>,
           {grid, dim3(kWarpSize, block_heads, slices), sizeof(float) * block_heads * slices * shape.partial_floats(),
            stream, true},
           op);
    if (splits == 1) return;
    launch(merge_splits_kernel<Divisor>, {dim3(rows.N, heads.NH), dim3(heads.HS), 0, stream, true}, op);
}

// Prefill. A thread for each of the (T, NKV, HS) elements, in units of Piece.
template <class Piece>
__global__ void cache_prompt_kernel(KvCache cache, int slot, const floatX* qkv, Heads heads, int T) {
    const int64_t index = global_thread() * (sizeof(Piece) / sizeof(floatX));
    const int width = heads.NKV * heads.HS, t = static_cast<int>(index / width);
    if (t >= T) return;
    const int column = static_cast<int>(index - int64_t{t} * width), kv_head = column / heads.HS;
    const floatX* key = qkv + int64_t{t} * heads.qkv_width() + heads.out_width() + column;
    const KvView to(cache, heads, slot, kv_head);
    const int c = column - kv_head * heads.HS;
    *reinterpret_cast<Piece*>(to.key(t, c)) = *reinterpret_cast<const Piece*>(key);
    *reinterpret_cast<Piece*>(to.value(t, c)) = *reinterpret_cast<const Piece*>(key + width);
}

}  // namespace llmc::cuda
