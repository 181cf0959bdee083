// How the fused decoder shares a network among blocks and lays out their shared memory: a pure function of the shapes
// and the device's limits.
//
// A block owns a run of each matrix's outputs. It takes them in tiles of kTileRows weight rows, and a tile in chunks
// of columns. A chunk of a tile fills one slot of the block's ring, and is multiplied by one squad of warps.
#pragma once

#include <algorithm>
#include <optional>

#include "llmc/base/fastdiv.h"
#include "llmc/cuda/decode/warp_attention.cuh"
#include "llmc/sampler.cuh"

namespace llmc::cuda {

// All of a block but the warp that loads weights. On an H100, 384 and 512 were 3 and 4% slower at 124M.
using Workers = ThreadGroup<256>;
inline constexpr int kFusedThreads = Workers::kThreads + kWarpSize;
inline constexpr int kFusedMaxRows = 8, kTileRows = 8;  // the sides of a tensor-core product
inline constexpr int kSquadWarps = 4, kSquads = Workers::kWarps / kSquadWarps;
inline constexpr int kMaxSlots = 32, kMaxChunkPackets = 128;
inline constexpr int kFusedMaxSplits = 16;
inline constexpr int kMaxRun = 512;  // of logits, or of their summaries, that one warp samples from

enum ProductId { kQkv, kAttProj, kFc, kFcProj, kHead, kProductIds };
inline constexpr int kProductsPerLayer = kHead;

// What becomes of a product's results.
enum class Finish { Post, AddToStream, Gelu, SwiGlu, Logits };

// In packets. Each half of a slot is dense, so that one copy can fill it, and the two are on different banks.
LLMC_HOST_DEVICE int row_in_slot(int row, int chunk_packets) { return row * chunk_packets + row / 4 * 4; }

// Inputs this far apart are on different banks.
constexpr int padded_packets(int packets) { return static_cast<int>(round_up(packets + 4, 8)) - 4; }

struct ProductShape {
    Finish finish;
    int packets;        // of a weight row, and of the input
    int input_stride;   // in packets, between the inputs of two sequences in shared memory
    int outputs;        // half the weight rows for SwiGlu, where a tile is four gate rows and their four partners
    int block_outputs;  // the most that a block owns
    int tile_bits;      // log2 of a tile's outputs
    int round_outputs;  // that are summed and finished together
    FastDiv chunks;     // of a tile
};

struct FusedTuning {
    int bytes_in_flight = 48 << 10;  // of one block's weights; more only lengthens the queues that mail waits in
    int keys_per_split = 320;
    float cache_share = 0.35f;  // of L2, that holds part of the head from one token to the next
};

struct FusedPlan {
    ProductShape products[kProductIds];
    int row_bits;  // log2 of the workers that look after each sequence
    int chunk_packets, slot_packets;
    int slots, slots_in_flight;
    int keys_per_split, max_splits;
    int block_pieces, piece_logits;                      // how a block's logits are summed up for sampling
    float kept_share;                                    // of the head's slots that do not fit in the ring
    int workspace_at, sums_at, stream_at, shared_bytes;  // byte offsets in shared memory, which starts with the ring
};

inline ProductShape shape_product(const Linear& linear, Finish finish, int chunk_packets, int blocks, int crew) {
    constexpr int kRoundChunks = 24;
    const bool gated = finish == Finish::SwiGlu;
    const int packets = linear.C / x128::size, outputs = gated ? linear.OC / 2 : linear.OC, tile_bits = gated ? 2 : 3;
    const int chunks = static_cast<int>(ceil_div(packets, chunk_packets));
    return {finish,
            packets,
            padded_packets(packets),
            outputs,
            static_cast<int>(ceil_div(outputs, blocks)),
            tile_bits,
            std::clamp(kRoundChunks / chunks, 1, crew / kTileRows) << tile_bits,
            FastDiv(chunks)};
}

// Whether the kernel's 16-byte accesses and tensor cores suit the network and the card.
inline bool fusable(const NetworkWeights& net, const std::vector<KvCache>& caches, const DeviceLimits& limits) {
    const auto whole = [](const Linear& m) { return m.C % kLaneColumns == 0 && aligned16(m.weight, m.bias); };
    const auto like_last = [&](const NormWeights& norm) {
        return norm.weight != nullptr && aligned16(norm.weight, norm.bias) && norm.spec.kind == net.lnf.spec.kind &&
               norm.spec.eps == net.lnf.spec.eps;
    };
    const auto suits = [&](const BlockWeights& b) {
        return whole(b.qkv) && whole(b.attproj) && whole(b.fc) && whole(b.fcproj) && like_last(b.ln1) &&
               like_last(b.ln2) && b.fc.OC == net.blocks[0].fc.OC;
    };
    return limits.arch >= 80 && kWarpSize == 32 && !net.blocks.empty() && net.heads.HS % kLaneColumns == 0 &&
           net.heads.HS <= kMaxDecodeHeadSize && whole(net.head) && like_last(net.lnf) &&
           std::all_of(net.blocks.begin(), net.blocks.end(), suits) &&
           std::all_of(caches.begin(), caches.end(), [](const KvCache& c) { return aligned16(c.keys, c.values); });
}

// For a fusable network and N sequences. None if their activations leave too little shared memory for the ring.
inline std::optional<FusedPlan> plan_fused(const NetworkWeights& net, int N, const DeviceLimits& limits,
                                           const FusedTuning& tuning = {}) {
    constexpr int kStaticShared = 2048, kPacket = sizeof(x128), kFloat = sizeof(float);
    FusedPlan plan{};
    while (N << (plan.row_bits + 1) <= Workers::kThreads) plan.row_bits++;
    plan.keys_per_split = tuning.keys_per_split;
    plan.max_splits = std::clamp(limits.sm_count / net.heads.NH, 2, kFusedMaxSplits);

    // Equal chunks of C fill their slots, since the other widths are usually C or multiples of it.
    const int packets = net.C / x128::size, widest = kMaxChunkPackets / (limits.shared_per_block < 128 << 10 ? 2 : 1);
    plan.chunk_packets = static_cast<int>(round_up(ceil_div(packets, ceil_div(packets, widest)), 4));
    plan.slot_packets = row_in_slot(kTileRows, plan.chunk_packets);

    const BlockWeights& block = net.blocks[0];
    const auto shape = [&](ProductId id, const Linear& linear, Finish finish) {
        plan.products[id] = shape_product(linear, finish, plan.chunk_packets, limits.sm_count, 1 << plan.row_bits);
    };
    shape(kQkv, block.qkv, Finish::Post);
    shape(kAttProj, block.attproj, Finish::AddToStream);
    shape(kFc, block.fc, net.activation == Activation::SwiGlu ? Finish::SwiGlu : Finish::Gelu);
    shape(kFcProj, block.fcproj, Finish::AddToStream);
    shape(kHead, net.head, Finish::Logits);
    int& block_logits = plan.products[kHead].block_outputs;
    plan.block_pieces = static_cast<int>(ceil_div(block_logits, kMaxRun));
    plan.piece_logits = static_cast<int>(ceil_div(block_logits, plan.block_pieces));
    block_logits = plan.block_pieces * plan.piece_logits;

    // The phases use the workspace in turn: attention, the sampler, a normed input with its weights, or any input.
    const int partials = (Workers::kWarps + plan.max_splits) * HeadShape(net.heads.HS).partial_floats();
    int workspace = std::max<int>({partials * kFloat + 3 * net.heads.HS * static_cast<int>(sizeof(floatX)),
                                   sizeof(SamplerSpace), (N + 2) * padded_packets(packets) * kPacket});
    int round_chunks = 0;
    for (const ProductShape& product : plan.products) {
        workspace = std::max(workspace, N * product.input_stride * kPacket);
        round_chunks =
            std::max<int>(round_chunks, (product.round_outputs >> product.tile_bits) * product.chunks.divisor);
    }
    workspace = static_cast<int>(round_up(workspace, kPacket));
    const int sums = round_chunks * N * kTileRows * kSquadWarps * kFloat;
    const int stream = N * plan.products[kAttProj].block_outputs * kFloat;

    const int slot_bytes = plan.slot_packets * kPacket;
    const int room = limits.shared_per_block - kStaticShared - workspace - sums - stream;
    plan.slots = std::min(room / slot_bytes, kMaxSlots) / kSquads * kSquads;
    if (plan.slots <= 0) return std::nullopt;
    plan.slots_in_flight = std::clamp((tuning.bytes_in_flight + slot_bytes / 2) / slot_bytes, 1, plan.slots);
    plan.workspace_at = plan.slots * slot_bytes;
    const float beyond_ring = static_cast<float>(block_logits) * packets * kPacket - plan.workspace_at;
    plan.kept_share = tuning.cache_share * limits.l2_bytes / limits.sm_count / std::max(beyond_ring, 1.0f);
    plan.sums_at = plan.workspace_at + workspace;
    plan.stream_at = plan.sums_at + sums;
    plan.shared_bytes = plan.stream_at + stream;
    return plan;
}

}  // namespace llmc::cuda
