// Which networks the fused decoder takes, how it shares one among its blocks, and how it lays out their shared memory.
// These are pure host functions of the shapes and the device's limits.
//
// A block owns a run of each matrix's outputs. It takes them in tiles of kTileRows weight rows, and a tile in chunks of
// columns. A chunk of a tile fills one slot of the block's ring, and is multiplied by one warpgroup.
#pragma once

#include <algorithm>
#include <optional>

#include "llmc/base/fastdiv.h"
#include "llmc/cuda/decode/split_sampler.cuh"
#include "llmc/cuda/decode/warp_attention.cuh"
#include "llmc/cuda/matmul/weight_rows.h"

namespace llmc::cuda {

// All of a block but the warps that load weights. On an H100, 384 and 512 were 3 and 4% slower at 124M.
using Workers = ThreadGroup<256>;
// Without TMA, each of the SM's four schedulers gets a loading warp. Registers are shared out among the schedulers, so
// these leave a thread as many as one loading warp does.
inline constexpr int kAsyncLoaders = 4 * kWarpSize, kFusedMaxThreads = Workers::kThreads + kAsyncLoaders;
inline constexpr int kFusedMaxRows = 8, kTileRows = 8;  // the most sequences, and a slot's weight rows
inline constexpr int kWarpgroupWarps = 4, kWarpgroups = Workers::kWarps / kWarpgroupWarps;
inline constexpr int kMaxSlots = 32, kMaxChunkPackets = 144;  // 2 KiB, and int4's scales
inline constexpr int kFusedMaxSplits = 16;

enum GemvId { kQkv, kAttProj, kFc, kFcProj, kHead, kGemvIds };
inline constexpr int kGemvsPerLayer = kHead;

// What becomes of a GEMV's results.
enum class GemvEpilogue { Send, AddResidual, Activate, ActivateGated, Logits };

// All that the decoder's norm tells apart. A kind that differs in more must be taught to input_phase.cuh.
LLMC_HOST_DEVICE bool subtracts_mean(NormKind kind) {
    switch (kind) {
        case NormKind::Layer: return true;
        case NormKind::Rms: return false;
    }
    __builtin_unreachable();
}

// Where a weight row starts in a slot, in packets. Each half of a slot is dense, so that one copy can fill it, and the
// two are on different banks.
LLMC_HOST_DEVICE int row_in_slot(int row, int chunk_packets) { return row * chunk_packets + row / 4 * 4; }

// Inputs this far apart are on different banks.
constexpr int padded_packets(int packets) { return static_cast<int>(round_up(packets + 4, 8)) - 4; }

// How one matrix is cut up. It is the same in every layer.
struct GemvShape {
    GemvEpilogue epilogue;
    WeightFormat format;
    int packets, row_packets;  // of the input, and of a weight row
    int input_stride;          // in packets, between the inputs of two sequences in shared memory
    int outputs;               // half the weight rows if gated, when a tile is four gate rows and their four `up` rows
    int block_outputs;         // the most that a block owns
    int tile_bits;             // log2 of a tile's outputs
    int round_outputs;         // that are summed and finished together
    FastDiv chunks;            // of a tile

    LLMC_HOST_DEVICE bool gated() const { return epilogue == GemvEpilogue::ActivateGated; }
};

// Chosen on an H100. dev/bench/fused_timeline.cu sweeps each.
struct FusedTuning {
    // Of one block's weights. This many already keep memory busy. More would lengthen the memory system's queues, and
    // the activations that blocks are waiting for pass through the same queues.
    int bytes_in_flight = 48 << 10;
    int keys_per_split = 320;
    float cache_share = 0.35f;  // of L2, that holds part of the head's weights from one token to the next
};

struct FusedPlan {
    GemvShape gemvs[kGemvIds];
    int row_bits;  // log2 of the workers that look after each sequence
    int chunk_packets, slot_packets;
    int slots, slots_in_flight;  // multiples of bulk_loaders, so that each of those waits only for its own slots
    int bulk_loaders;            // the loading warps, with TMA
    int keys_per_split, max_splits;
    int block_pieces, piece_logits;                      // how a block's logits are summed up for sampling
    float kept_share;                                    // of the head's slots that do not fit in the ring
    int workspace_at, sums_at, stream_at, shared_bytes;  // byte offsets in shared memory, which starts with the ring

    int threads(const DeviceLimits& limits) const {
        return limits.arch >= 90 ? Workers::kThreads + bulk_loaders * kWarpSize : kFusedMaxThreads;
    }
};

// A round has no more outputs than a sequence has `threads` to finish them. Its sums take shared memory from the ring,
// so it has about 24 slots. Quantised slots keep the workers so busy that a lone sequence gains from fewer rounds.
inline GemvShape shape_gemv(const Linear& linear, GemvEpilogue epilogue, int chunk_packets, int blocks, int threads) {
    const int round_chunks = linear.packed && threads == Workers::kThreads ? 64 : 24;
    const bool gated = epilogue == GemvEpilogue::ActivateGated;
    const int packets = linear.C / x128::size, outputs = gated ? linear.OC / 2 : linear.OC, tile_bits = gated ? 2 : 3;
    const WeightRows rows = rows_of(linear);
    const int chunks = static_cast<int>(ceil_div(rows.row_packets(), chunk_packets));
    return {epilogue,
            rows.format,
            packets,
            rows.row_packets(),
            padded_packets(packets),
            outputs,
            static_cast<int>(ceil_div(outputs, blocks)),
            tile_bits,
            std::clamp(round_chunks / chunks, 1, threads / kTileRows) << tile_bits,
            FastDiv(chunks)};
}

// ---- What the kernel implements
//
// It must never run a network as if something new in it were not there. So each of these unpacks its struct whole, and
// stops compiling when that gains a member, until the member is either implemented or declined here. Activations need
// no test, since the kernel takes any that has a functor. The sizes and alignments are those of its 16-byte accesses.

inline bool implements(const Linear& linear) {
    const auto& [weight, bias, OC, C, packed, fp8, read_only, next] = linear;
    return !fp8.weight && C % kLaneColumns == 0 && aligned16(weight, bias);
}

// The job has one NormSpec for all norms.
inline bool implements(const NormWeights& norm, const NormSpec& common) {
    const auto& [spec, weight, bias, e4m3_out] = norm;
    const auto& [kind, eps] = spec;
    return kind == common.kind && eps == common.eps && weight != nullptr && !e4m3_out && aligned16(weight, bias);
}

inline bool implements(const Heads& heads) {
    const auto& [NH, NKV, HS, alibi, window, documents] = heads;  // a block's window and a row's documents are used
    return window == kNoWindow && !documents.spans && HS % kLaneColumns == 0 && HS <= kMaxDecodeHeadSize;
}

inline bool implements(const KvCache& cache) {
    const auto& [keys, values, capacity, page_table] = cache;
    return aligned16(keys, values);
}

// The plan has one shape for all layers. The members from qk_gains on are implemented for any value.
inline bool implements(const BlockWeights& block, const NetworkWeights& net) {
    const auto& [ln1, qkv, attproj, ln2, fc, fcproj, qk_gains, window, shifts_keys, value_table] = block;
    const auto alike = [&](const Linear& linear) {
        return rows_of(linear).format == rows_of(net.blocks[0].qkv).format;
    };
    return alike(qkv) && alike(attproj) && alike(fc) && alike(fcproj) && implements(ln1, net.lnf.spec) &&
           implements(qkv) && implements(attproj) && implements(ln2, net.lnf.spec) && implements(fc) &&
           implements(fcproj) && fc.OC == net.blocks[0].fc.OC;
}

// The members that this does not test are implemented for any value.
inline bool fusable(const NetworkWeights& net, const std::vector<KvCache>& caches, const DeviceLimits& limits) {
    const auto& [C, V, heads, activation, rope_table, wte, wpe, blocks, lnf, head, rope_frequencies, qk_norm,
                 embedding_norm, logit_cap, document_opener, merge_block] = net;
    return limits.arch >= 80 && kWarpSize == 32 && !blocks.empty() && implements(heads) && implements(lnf, lnf.spec) &&
           implements(head) && !merge_block &&
           std::all_of(blocks.begin(), blocks.end(), [&](const BlockWeights& b) { return implements(b, net); }) &&
           std::all_of(caches.begin(), caches.end(), [](const KvCache& cache) { return implements(cache); });
}

// ---- The plan

// For a fusable network and N sequences. None if their activations leave too little shared memory for the ring, or the
// vocabulary has too many pieces for the sampler.
inline std::optional<FusedPlan> plan_fused(const NetworkWeights& net, int N, const DeviceLimits& limits,
                                           const FusedTuning& tuning = {}) {
    constexpr int kStaticShared = 2048, kPacket = sizeof(x128), kFloat = sizeof(float);
    FusedPlan plan{};
    // Each sequence gets the largest power of two of the workers that all can have.
    while (N << (plan.row_bits + 1) <= Workers::kThreads) plan.row_bits++;
    plan.keys_per_split = tuning.keys_per_split;
    plan.max_splits = std::clamp(limits.sm_count / net.heads.NH, 2, kFusedMaxSplits);

    // Equal chunks of C fill their slots, since the other widths are usually C or multiples of it.
    // A chunk of int4 is whole runs, with their scales.
    const WeightRows usual = rows_of(net.blocks[0].qkv);
    const int packets = net.C / x128::size,
              unit = usual.format == WeightFormat::Int4 ? 4 * run_stride(usual.format) : 4;
    const int widest = run_stride(usual.format) * (limits.shared_per_block < 128 << 10 ? 8 : 16);
    plan.chunk_packets =
        static_cast<int>(round_up(ceil_div(usual.row_packets(), ceil_div(usual.row_packets(), widest)), unit));
    plan.slot_packets = row_in_slot(kTileRows, plan.chunk_packets);

    const BlockWeights& block = net.blocks[0];
    const auto shape = [&](GemvId id, const Linear& linear, GemvEpilogue epilogue) {
        plan.gemvs[id] = shape_gemv(linear, epilogue, plan.chunk_packets, limits.sm_count, 1 << plan.row_bits);
    };
    shape(kQkv, block.qkv, GemvEpilogue::Send);
    shape(kAttProj, block.attproj, GemvEpilogue::AddResidual);
    shape(kFc, block.fc, is_gated(net.activation) ? GemvEpilogue::ActivateGated : GemvEpilogue::Activate);
    shape(kFcProj, block.fcproj, GemvEpilogue::AddResidual);
    shape(kHead, net.head, GemvEpilogue::Logits);
    // A block's logits are cut into equal pieces, each small enough for one warp to summarise.
    int& block_logits = plan.gemvs[kHead].block_outputs;
    plan.block_pieces = static_cast<int>(ceil_div(block_logits, kMaxRun));
    plan.piece_logits = static_cast<int>(ceil_div(block_logits, plan.block_pieces));
    block_logits = plan.block_pieces * plan.piece_logits;
    if (limits.sm_count * plan.block_pieces > kMaxRun) return std::nullopt;

    // The phases use the workspace in turn: attention, the sampler, a normed input with its weights, or any input.
    const int partials = (Workers::kWarps + plan.max_splits) * HeadShape(net.heads.HS).partial_floats();
    int workspace = std::max<int>({partials * kFloat + 3 * net.heads.HS * static_cast<int>(sizeof(floatX)),
                                   sizeof(SplitSamplerSpace), (N + 2) * padded_packets(packets) * kPacket});
    int round_chunks = 0;
    for (const GemvShape& gemv : plan.gemvs) {
        workspace = std::max(workspace, N * gemv.input_stride * kPacket);
        round_chunks = std::max<int>(round_chunks, (gemv.round_outputs >> gemv.tile_bits) * gemv.chunks.divisor);
    }
    workspace = static_cast<int>(round_up(workspace, kPacket));
    const int sums = round_chunks * N * kTileRows * kWarpgroupWarps * kFloat;
    const int stream = N * plan.gemvs[kAttProj].block_outputs * kFloat;

    // The ring takes what is left, in whole turns of the warpgroups.
    const int slot_bytes = plan.slot_packets * kPacket;
    const int room = limits.shared_per_block - kStaticShared - workspace - sums - stream;
    plan.slots = std::min(room / slot_bytes, kMaxSlots) / kWarpgroups * kWarpgroups;
    if (plan.slots <= 0) return std::nullopt;
    // A loading warp shares its scheduler with two workers. On an H200, those that widen quantised weights leave it too
    // little time to keep memory busy.
    plan.bulk_loaders = limits.arch >= 90 && block.qkv.packed ? 2 : 1;
    static_assert(kWarpgroups % 2 == 0);
    const int in_flight = std::clamp((tuning.bytes_in_flight + slot_bytes / 2) / slot_bytes, 1, plan.slots);
    plan.slots_in_flight = static_cast<int>(round_up(in_flight, plan.bulk_loaders));
    plan.workspace_at = plan.slots * slot_bytes;
    const float beyond_ring =
        static_cast<float>(block_logits) * plan.gemvs[kHead].row_packets * kPacket - plan.workspace_at;
    plan.kept_share = tuning.cache_share * limits.l2_bytes / limits.sm_count / std::max(beyond_ring, 1.0f);
    plan.sums_at = plan.workspace_at + workspace;
    plan.stream_at = plan.sums_at + sums;
    plan.shared_bytes = plan.stream_at + stream;
    return plan;
}

}  // namespace llmc::cuda
