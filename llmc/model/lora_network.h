// The blocks as LoRA training sees them. Just before a block runs, each of its adapted matrices is formed as
// W + scale * B A in a buffer, and the ordinary ops multiply by that. So every GEMM keeps its fused epilogue, and the
// adapter adds no pass over the activations to the forward pass. Merging costs as much as `rank` more rows would.
//
// With -r 0 and 1 each block has its own buffers, which are then filled once in a step. Higher levels share one set.
// So do quantised weights, which are unpacked into the buffers first, whether or not they have an adapter.
#pragma once

#include <functional>

#include "llmc/model/adapter.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/lora.h"

namespace llmc {

class LoraNetwork {
  public:
    // Whether a block's merged matrices outlast the other blocks' merging.
    static bool keeps_merged(const BatchPlan& plan) {
        return plan.training && plan.recompute < 2 && !plan.lora.quantised();
    }
    bool kept() const { return kept_; }

    void lay_out(Arena& arena, const ModelConfig& config, const BatchPlan& plan) {
        kept_ = keeps_merged(plan);
        matrices_.clear();
        int64_t widest = 0, largest = 0;
        for (const auto& [id, linear] :
             {std::pair{QKVW, &BlockWeights::qkv}, std::pair{ATTPROJW, &BlockWeights::attproj},
              std::pair{FCW, &BlockWeights::fc}, std::pair{FCPROJW, &BlockWeights::fcproj}}) {
            const LoraShape shape = lora_shape(config, plan.lora, id);
            if (shape.parts == 0 && !plan.lora.quantised()) continue;
            const int64_t size = int64_t{shape.OC} * shape.C;
            matrices_.push_back(
                {id, linear, shape, arena.take<floatX>(size * (kept_ ? config.num_layers : 1)), kept_ ? size : 0});
            widest = std::max<int64_t>(widest, shape.width());
            largest = std::max(largest, int64_t{shape.OC} * shape.width());
        }
        spare_ = {arena.take<floatX>(widest * plan.B * plan.T), arena.take<floatX>(largest),
                  arena.take<float>(largest)};
        unused_gains = arena.take<float>(int64_t{2} * config.head_size);
    }

    // The model's network, reading the buffers. The model must outlive this.
    NetworkWeights view(Model& model) {
        model_ = &model;
        frozen_ = model.network();
        return from_buffers(true);
    }
    // The same without the adapter. It rounds as `view` does, so that the two agree exactly while the Bs are zero.
    NetworkWeights frozen_view() const { return model_->lora.quantised() ? from_buffers(false) : frozen_; }

    // In place of matmul_backward_weight. It does nothing for a matrix that has no adapter.
    void backward(float* dadapter, TensorId id, int l, const floatX* dout, const floatX* inp, int64_t N,
                  bool accumulate, const Fp8Layer& fp8) const {
        for (const Matrices& m : matrices_) {
            if (m.id == id && m.shape.parts > 0)
                lora_backward(dadapter, dout, inp, adapter(m, l), m.shape, spare_, N, accumulate, fp8);
        }
    }

    // Merges into the model's own matrices while `use` runs. Their frozen values wait in host memory.
    // Quantising again would round an adapter away, so a quantised model reads the buffers, and merges in every pass.
    void while_merged(const std::function<void()>& use) const {
        if (model_ && model_->lora.quantised()) {
            model_->network() = from_buffers(true);
            use();
            model_->network() = frozen_;
            return;
        }
        std::vector<std::vector<floatX>> saved;
        for (const Matrices& m : matrices_) {
            saved.emplace_back(model_->tensors[m.id].size());
            device::download(saved.back().data(), frozen(m, 0), saved.back().size() * sizeof(floatX));
            for (int l = 0; l < model_->config.num_layers; l++)
                lora_merge(frozen(m, l), frozen(m, l), adapter(m, l), m.shape, merge_seed(m.id, l));
        }
        use();
        for (size_t i = 0; i < saved.size(); i++)
            device::upload(frozen(matrices_[i], 0), saved[i].data(), saved[i].size() * sizeof(floatX));
    }

    float* unused_gains = nullptr;  // (2 * HS) takes the gradient of QK-norm's gains, which its op always computes

  private:
    // One tensor, over all layers.
    struct Matrices {
        TensorId id;
        Linear BlockWeights::*linear;
        LoraShape shape;
        floatX* merged;
        int64_t stride;  // from one layer's to the next
    };

    NetworkWeights from_buffers(bool adapted) const {
        NetworkWeights net = frozen_;
        for (size_t l = 0; l < net.blocks.size(); l++) {
            for (const Matrices& m : matrices_) {
                Linear& linear = net.blocks[l].*m.linear;
                linear.weight = m.merged + l * m.stride, linear.packed = nullptr;
            }
        }
        net.merge_block = [this, adapted](int l) { merge(l, adapted); };
        return net;
    }

    // Every pass rounds with the same seed, so the backward pass multiplies by the bits that the forward pass did.
    void merge(int l, bool adapted) const {
        for (const Matrices& m : matrices_) {
            const Linear& own = frozen_.blocks[l].*m.linear;
            floatX* const merged = m.merged + l * m.stride;
            if (own.packed) unpack_matrix(merged, *own.packed);
            if (adapted)
                lora_merge(merged, own.packed ? merged : own.weight, adapter(m, l), m.shape, merge_seed(m.id, l));
        }
    }

    floatX* frozen(const Matrices& m, int l) const { return slice<floatX>(model_->params, model_->tensors[m.id], l); }
    const floatX* adapter(const Matrices& m, int l) const {
        return slice<floatX>(model_->adapter, model_->trained_tensors[m.id], l);
    }

    Model* model_ = nullptr;
    NetworkWeights frozen_{};
    std::vector<Matrices> matrices_;
    LoraSpare spare_{};
    bool kept_ = false;
};

}  // namespace llmc
