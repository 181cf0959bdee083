#include "llmc/model/update_plan.h"

#include <algorithm>

#include "llmc/ops/activation.h"

namespace llmc {
namespace {

constexpr int64_t kCutAlignment = 128;  // keeps the optimizer's sweep on its packed path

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

}  // namespace

std::vector<int64_t> ownership_cuts(const TensorTable& tensors, Optimizer optimizer, int ranks) {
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
    return cuts;
}

UpdatePlan plan_update(const ModelConfig& config, const BatchPlan& plan) {
    const TensorTable tensors = trained_table(config, plan.lora);
    const std::vector<int64_t> cuts =
        ownership_cuts(tensors, plan.optimizer, plan.ranks.sharded ? plan.ranks.count : 1);
    const int owner = plan.ranks.sharded ? plan.ranks.own : 0;
    UpdatePlan update{cuts[owner], cuts[owner + 1] - cuts[owner], {}, {}};
    for (int id = 0; id < NUM_TENSORS; id++) {
        const TensorSpec& tensor = tensors[id];
        const int64_t begin = std::max(tensor.offset, cuts[owner]);
        const int64_t end = std::min(tensor.offset + tensor.size(), cuts[owner + 1]);
        if (begin >= end) continue;
        if (!takes_muon(tensor, plan.optimizer)) {
            update.adamw.push_back({begin, end - begin, tensor.decays(), rate_group(tensor)});
            continue;
        }
        for (int64_t offset = begin; offset < end;) {
            for (const int64_t rows : stacked_rows(config, id, tensor.rows)) {
                add_matrix(update.muon, offset, rows, tensor.cols);
                offset += rows * tensor.cols;
            }
        }
    }
    return update;
}

}  // namespace llmc
