// Attention for chunks of prompts, whose keys and values are in the KV cache. A first kernel stores them there.
//
// The second is the forward pass of attention/sm80.cuh with another stream: a block holds one head's queries of one
// chunk, and the cache goes past a page at a time, double-buffered by cp.async. Other head sizes and fp32 take a third
// kernel, which gives each query a warp, as decoding does.
#pragma once

#include "llmc/cuda/attention/sm80.cuh"
#include "llmc/cuda/decode/warp_attention.cuh"

namespace llmc::cuda::chunk_attention {

template <class E>
struct Job {
    E* out;
    const E* qkv;
    KvCache cache;
    const PromptChunk* chunks;
    Heads heads;
    HeadShape shape;

    // The spans beyond a chunk are not yet written.
    LLMC_DEVICE AttentionMask mask(const PromptChunk& chunk) const {
        AttentionMask mask = heads.mask(chunk.slot);
        mask.documents.length = chunk.position + chunk.rows;
        return mask;
    }
};

// The grid is (chunks, NKV). A Piece is E, or 16 bytes if the heads and pointers allow.
template <class Piece, class E>
__global__ void store_kernel(const Job<E> job) {
    constexpr int kPiece = sizeof(Piece) / sizeof(E);
    pdl_launch_dependents();
    pdl_wait();
    const PromptChunk chunk = job.chunks[blockIdx.x];
    const int HS = job.heads.HS, kv_head = blockIdx.y;
    const KvView cache(job.cache, job.heads, chunk.slot, kv_head);
    for (int i = threadIdx.x * kPiece; i < chunk.rows * HS; i += blockDim.x * kPiece) {
        const int row = i / HS, c = i % HS;
        const E* key =
            job.qkv + int64_t{chunk.first_row + row} * job.heads.qkv_width() + (job.heads.NH + kv_head) * HS + c;
        *reinterpret_cast<Piece*>(cache.key(chunk.position + row, c)) = *reinterpret_cast<const Piece*>(key);
        *reinterpret_cast<Piece*>(cache.value(chunk.position + row, c)) =
            *reinterpret_cast<const Piece*>(key + job.heads.NKV * HS);
    }
}

// A head of 128 leaves a warp registers for 16 queries, and one of 64 for 32.
template <int HS>
using Tiles = sm80_attention::Tiling<HS == 64 ? 4 : 8, HS == 64 ? 2 : 1, kPagePositions, kPagePositions, true>;
template <class E, int HS>
using Memory = sm80_attention::Block<E, HS, Tiles<HS>, 1>;

// The grid is (NH, chunks). A prompt's later chunks see more keys, so they start first.
template <class E, int HS>
__global__ void __launch_bounds__(Tiles<HS>::kThreads) mma_kernel(const Job<E> job) {
    using Tiling = Tiles<HS>;
    using Scores = WarpTile<Tiling::kBands, kPagePositions>;
    using Block = Memory<E, HS>;
    static_assert(Tiling::kRows == PromptChunk::kMaxRows);
    pdl_wait();
    pdl_launch_dependents();  // only now, since attention_decode reads the cache early, and store_kernel writes it
    const PromptChunk chunk = job.chunks[gridDim.y - 1 - blockIdx.y];
    if (chunk.rows == 0) return;
    const int head = blockIdx.x, end = chunk.position + chunk.rows, first_query = chunk.position + Block::warp_row();
    const KvView cache(job.cache, job.heads, chunk.slot, head / job.heads.group());
    const AttentionMask mask = job.mask(chunk);
    const float slope = job.heads.alibi ? job.heads.alibi[head] * kLog2E / job.shape.scale : 0.0f;
    Block block;
    block.fetch(0, job.qkv + int64_t{chunk.first_row} * job.heads.qkv_width() + head * HS, job.heads.qkv_width(),
                chunk.rows);
    block.hold();

    const auto fetch = [&](int slot, int first) {
        Block::stream(slot).first.template fetch<Tiling::kThreads>(cache.key(first), HS, end - first);
        Block::stream(slot).second.template fetch<Tiling::kThreads>(cache.value(first), HS, end - first);
    };
    WarpTile<Tiling::kBands, HS> out;
    OnlineSoftmax<Scores::kOwnRows> softmax;
    const int begin = mask.first_key(chunk.position) / kPagePositions * kPagePositions;
    fetch(0, begin);
    for (int first = begin, slot = 0; first < end; first += kPagePositions, slot ^= 1) {
        Block::await_copies();
        if (first + kPagePositions < end) fetch(slot ^ 1, first + kPagePositions);
        const int ahead = first - first_query;
        if (first_query >= end || ahead >= Tiling::kWarpRows) continue;
        Scores p;
        p.add_dots(block.held(0), Block::stream(slot).first);  // Q K^T
        add_alibi<RowsAre::Queries>(p, slope, ahead);
        apply_mask<RowsAre::Queries>(p, mask, -INFINITY, ahead + kPagePositions > 0, first_query, ahead);
        softmax.absorb_lazily(p, job.shape.scale, out);
        out.add_weighted(p, Block::stream(slot).second);  // += P V
    }
    __syncthreads();
    float inverse_sum[Scores::kOwnRows];
#pragma unroll
    for (int r = 0; r < Scores::kOwnRows; r++)
        inverse_sum[r] = 1.0f / warp_reduce<Scores::kLanesPerRow>(softmax.sum[r], Sum{});
    block.store(0, out, job.out + (int64_t{chunk.first_row + Block::warp_row()} * job.heads.NH + head) * HS,
                job.heads.out_width(), end - first_query, [&](int r) { return inverse_sum[r]; });
}

inline constexpr int kSimtWarps = 4;

// The grid is (NH, chunks, kMaxRows / kSimtWarps).
template <bool kPacked, class E>
__global__ void __launch_bounds__(kSimtWarps* kWarpSize) simt_kernel(const Job<E> job) {
    pdl_wait();
    const PromptChunk chunk = job.chunks[blockIdx.y];
    const int head = blockIdx.x, within = blockIdx.z * kSimtWarps + warp_index(), HS = job.heads.HS;
    if (within >= chunk.rows) return;
    const int64_t row = chunk.first_row + within;
    const int position = chunk.position + within;
    WarpAttention<kPacked> attention(job.shape, position, job.heads.alibi ? job.heads.alibi[head] : 0.0f);
    attention.set_query(job.qkv + row * job.heads.qkv_width() + head * HS);
    attention.absorb_run(KvView(job.cache, job.heads, chunk.slot, head / job.heads.group()),
                         job.mask(chunk).first_key(position), job.shape.keys_per_load(), position + 1);
    float* partial = dynamic_shared<float>() + warp_index() * job.shape.partial_floats();
    attention.store_partial(partial);
    __syncwarp();
    for (int c = lane_index(); c < HS; c += kWarpSize)
        job.out[(row * job.heads.NH + head) * HS + c] = MergedColumn(partial, 1, job.shape, c).output();
}

// Returns whether it used the tensor cores, which it may if `has_mma`.
template <class E>
bool run(E* out, const E* qkv, const KvCache& cache, PromptChunks chunks, const Heads& heads, bool has_mma,
         cudaStream_t stream) {
    const Job<E> job{out, qkv, cache, chunks.chunks, heads, HeadShape(heads.HS)};
    const bool packed = heads.HS % kLaneColumns == 0 && aligned16(out, qkv, cache.keys, cache.values);
    launch(packed ? store_kernel<uint4, E> : store_kernel<E, E>, {dim3(chunks.count, heads.NKV), 512, 0, stream, true},
           job);
    if constexpr (sizeof(E) == 2) {
        const auto attempt = [&](auto HS) {
            if (!has_mma || !packed || heads.HS != HS()) return false;
            launch(mma_kernel<E, HS()>,
                   {dim3(heads.NH, chunks.count), Tiles<HS()>::kThreads, Memory<E, HS()>::kSharedBytes, stream, true},
                   job);
            return true;
        };
        if (attempt(std::integral_constant<int, 64>{}) || attempt(std::integral_constant<int, 128>{})) return true;
    }
    launch(packed ? simt_kernel<true, E> : simt_kernel<false, E>,
           {dim3(heads.NH, chunks.count, PromptChunk::kMaxRows / kSimtWarps), kSimtWarps * kWarpSize,
            sizeof(float) * kSimtWarps * job.shape.partial_floats(), stream, true},
           job);
    return false;
}

}  // namespace llmc::cuda::chunk_attention
