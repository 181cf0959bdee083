#include "llmc/model/update_plan.h"

#include <algorithm>

#include "llmc/ops/activation.h"

namespace llmc {
namespace {

// These keep the optimizer's sweep on its packed path, and a slice of bf16 values on a multiple of 16 bytes.
constexpr int64_t kCutAlignment = 128, kSliceAlignment = 8;

bool takes_muon(const TensorSpec& tensor, Optimizer optimizer) {
    return optimizer == Optimizer::Muon && tensor.is_block_matrix();
}

RateGroup rate_group(const TensorSpec& tensor) {
    switch (tensor.role) {
        case TensorRole::Vocabulary: return tensor.id == HEADW ? RateGroup::Head : RateGroup::Embeddings;
        case TensorRole::Positions: return RateGroup::Embeddings;
        case TensorRole::Gain:
        case TensorRole::Bias: return RateGroup::Scalars;
        case TensorRole::Matrix:
        case TensorRole::ResidualMatrix: break;
    }
    return RateGroup::Matrices;
}

// The heights of the matrices that are stacked in one layer of a tensor.
std::vector<int64_t> stacked_rows(const ModelConfig& config, int id, int64_t rows) {
    const int64_t kv = int64_t{config.num_kv_heads} * config.head_size;
    if (id == QKVW) return {rows - 2 * kv, kv, kv};
    if (id == FCW && is_gated(config.activation)) return {rows / 2, rows / 2};
    return {rows};
}

void add_matrix(std::vector<MatrixGroup>& groups, int64_t offset, int64_t rows, int64_t cols) {
    for (MatrixGroup& group : groups) {
        if (group.rows == rows && group.cols == cols) return group.offsets.push_back(offset);
    }
    groups.push_back({rows, cols, {offset}});
}

// One run for each rank.
std::vector<ParamShard> contiguous_shards(const TensorTable& tensors, Optimizer optimizer, int ranks) {
    const int64_t total = parameter_count(tensors);
    std::vector<int64_t> cuts(ranks + 1, total);
    for (int rank = 0; rank < ranks; rank++) {
        const int64_t even = total * rank / ranks;
        for (const TensorSpec& tensor : tensors) {
            if (even < tensor.offset || even >= tensor.offset + tensor.size()) continue;
            const int64_t unit = takes_muon(tensor, optimizer) ? tensor.layer_size() : kCutAlignment;
            cuts[rank] = tensor.offset + std::min(tensor.size(), (even - tensor.offset + unit / 2) / unit * unit);
        }
    }
    std::vector<ParamShard> shards;
    for (int rank = 0; rank < ranks; rank++) {
        if (cuts[rank + 1] > cuts[rank]) shards.push_back({cuts[rank], cuts[rank + 1] - cuts[rank], rank});
    }
    return shards;
}

// Equal slices, as a reduce-scatter needs them. The last rank also takes the few values that are left over.
void add_slices(std::vector<ParamShard>& shards, int64_t first, int64_t size, int ranks) {
    const int64_t slice = size / ranks / kSliceAlignment * kSliceAlignment;
    for (int rank = 0; rank < ranks && slice > 0; rank++) shards.push_back({first + rank * slice, slice, rank});
    if (size > ranks * slice) shards.push_back({first + ranks * slice, size - ranks * slice, ranks - 1});
}

// Each rank takes consecutive layers, which Muon then batches. If the ranks divide the layers, the tensor is one
// all-gather. If not, `turn` moves the larger shares on to other ranks from one tensor to the next.
void add_whole_layers(std::vector<ParamShard>& shards, const TensorSpec& tensor, int ranks, int turn) {
    if (tensor.layers % ranks == 0) turn = 0;
    for (int rank = 0; rank < ranks; rank++) {
        const int64_t begin = tensor.layers * rank / ranks, end = tensor.layers * (rank + 1) / ranks;
        if (begin == end) continue;
        shards.push_back(
            {tensor.offset + begin * tensor.layer_size(), (end - begin) * tensor.layer_size(), (rank + turn) % ranks});
    }
}

// What goes into a bucket as one piece is sliced as one: a layer of the blocks' matrices, or the whole of another
// tensor.
std::vector<ParamShard> interleaved_shards(const TensorTable& tensors, Optimizer optimizer, int ranks) {
    std::vector<ParamShard> shards;
    int turn = 0;
    for (const TensorSpec& tensor : tensors) {
        if (takes_muon(tensor, optimizer)) {
            add_whole_layers(shards, tensor, ranks, turn++);
            continue;
        }
        const int64_t piece = tensor.is_block_matrix() ? tensor.layer_size() : tensor.size();
        for (int64_t at = 0; at < tensor.size(); at += piece) add_slices(shards, tensor.offset + at, piece, ranks);
    }
    return shards;
}

void add_groups(UpdatePlan& update, const ModelConfig& config, const TensorSpec& tensor, Optimizer optimizer) {
    const int64_t begin = std::max(tensor.offset, update.first);
    const int64_t end = std::min(tensor.offset + tensor.size(), update.first + update.size);
    if (begin >= end) return;
    if (!takes_muon(tensor, optimizer))
        return update.adamw.push_back({begin, end - begin, tensor.decays(), rate_group(tensor)});
    for (int64_t offset = begin; offset < end;) {
        for (const int64_t rows : stacked_rows(config, tensor.id, tensor.rows)) {
            add_matrix(update.muon, offset, rows, tensor.cols);
            offset += rows * tensor.cols;
        }
    }
}

}  // namespace

std::vector<ParamShard> plan_shards(const TensorTable& tensors, Optimizer optimizer, const Ranks& ranks) {
    const int owners = ranks.sharded ? ranks.count : 1;
    return (ranks.interleaved && owners > 1 ? interleaved_shards : contiguous_shards)(tensors, optimizer, owners);
}

std::vector<UpdatePlan> plan_update(const ModelConfig& config, const BatchPlan& plan) {
    const TensorTable tensors = trained_table(config, plan.lora);
    std::vector<UpdatePlan> updates;
    int64_t held = 0;
    for (const ParamShard& shard : plan_shards(tensors, plan.optimizer, plan.ranks)) {
        if (plan.ranks.sharded && shard.owner != plan.ranks.own) continue;
        if (updates.empty() || updates.back().first + updates.back().size != shard.first)
            updates.push_back({shard.first, 0, held, {}, {}});
        updates.back().size += shard.size;
        held += shard.size;
    }
    for (UpdatePlan& update : updates) {
        for (const TensorSpec& tensor : tensors) add_groups(update, config, tensor, plan.optimizer);
    }
    return updates;
}

std::vector<MatrixGroup> muon_groups(const std::vector<UpdatePlan>& updates) {
    std::vector<MatrixGroup> groups;
    for (const UpdatePlan& update : updates) groups.insert(groups.end(), update.muon.begin(), update.muon.end());
    return groups;
}

}  // namespace llmc
