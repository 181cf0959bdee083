// The blocks as FP8 training sees them. Their three wide matrices are multiplied in FP8, and with Fp8Scope::All so is
// attention's projection. training_head.h does the same for the head. Attention itself stays in floatX, and so does
// everything when the model is evaluated.
// Weights are scaled by their largest value each step, and gradients as if one token were the whole loss. Activations
// keep one scale for a whole run, and are cut off at 448: a new model's is mostly 1, and fp8_scales.h finds a trained
// one's.
//
// Trained weights hardly move, so each step would round them with the same errors. The run would learn to make up for
// those, and be the worse for it once it is evaluated in floatX. So their scale is dithered: a new factor in each step
// moves e4m3's grid under them, which leaves errors of the same size that cancel over the steps.
//
// With LoRA, a block's matrices are rounded right after they are merged. An adapter changes a weight by far less than
// e4m3's step, but the weights lie anywhere between two steps, so the right share of them crosses to the next.
#pragma once

#include <cmath>

#include "llmc/base/error.h"
#include "llmc/base/noise.h"
#include "llmc/gpt2.h"
#include "llmc/model/lora_network.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/fp8.h"
#include "llmc/ops/memory.h"

namespace llmc {

class Fp8Network {
  public:
    // Why this device or these shapes cannot train in FP8, as an error's text. Empty if they can.
    static std::string obstacle(const ModelConfig& config, int64_t N) {
        constexpr int kWidestNorm = 8192;  // that every card holds in registers
        if (const std::string reason = why_no_fp8(); !reason.empty()) return "--fp8: " + reason;
        const int C = config.channels, QKV = config.heads().qkv_width();
        if ((C | QKV | config.hidden) % 16 != 0 || C > kWidestNorm) {
            return format(
                "--fp8 needs widths that are multiples of 16, and at most %d channels; this model's are %d, %d and %d",
                kWidestNorm, C, QKV, config.hidden);
        }
        if (N % 16 == 0) return "";
        return format("--fp8 needs -b x -t to be a multiple of 16; it is %lld", static_cast<long long>(N));
    }

    static bool takes_projection(const ModelConfig& config, const BatchPlan& plan) {
        return plan.fp8 && plan.fp8_scope == Fp8Scope::All && config.heads().out_width() % 16 == 0;
    }

    void lay_out(Arena& arena, const ModelConfig& config, const BatchPlan& plan) {
        const int64_t N = int64_t{plan.B} * plan.T;
        const TensorTable table = tensor_table(config);
        matrices_ = {{QKVW, &BlockWeights::qkv}, {FCW, &BlockWeights::fc}, {FCPROJW, &BlockWeights::fcproj}};
        if (takes_projection(config, plan)) matrices_.push_back({ATTPROJW, &BlockWeights::attproj});
        // A gradient is used up before the next of its width is made, so two buffers serve them all.
        e5m2* wide_gradient = arena.take<e5m2>(N * std::max(table[QKVW].rows, table[FCW].rows));
        e5m2* stream_gradient = arena.take<e5m2>(N * config.channels);
        dither_ = arena.take<float>(1);
        const bool blocks_share = plan.lora.rank > 0 && !LoraNetwork::keeps_merged(plan);
        for (Matrices& m : matrices_) {
            const int64_t size = blocks_share ? table[m.id].layer_size() : table[m.id].size();
            m.rounded = arena.take<e4m3>(size);
            m.transposed = arena.take<e4m3>(size);
            m.stride = blocks_share ? 0 : table[m.id].layer_size();
            m.unscales = arena.take<float>(int64_t{kUnscaleStride} * config.num_layers);
            m.dout = table[m.id].role == TensorRole::ResidualMatrix ? stream_gradient : wide_gradient;
        }
    }

    // `dloss` is a token's share of the loss. `scales` are those of trained weights, and a new model has none.
    NetworkWeights view(NetworkWeights net, float dloss, const std::vector<Fp8Scales>& scales) {
        dithers_ = !scales.empty();
        // One token's gradients lie around 1e-4 to 1e-1, and e5m2's normal values run from 6e-5 to 6e4.
        const float gradient_scale = std::exp2(8 - std::round(std::log2(dloss)));
        for (size_t l = 0; l < net.blocks.size(); l++) {
            BlockWeights& block = net.blocks[l];
            const Fp8Scales own = scales.empty() ? Fp8Scales{} : scales.at(l);
            block.ln1.e4m3_out = own.qkv, block.ln2.e4m3_out = own.mlp > 0;
            for (const Matrices& m : matrices_) {
                if (!(m.id == QKVW ? own.qkv : m.id == ATTPROJW ? own.attproj : own.mlp > 0)) continue;
                const size_t at = l * m.stride;
                (block.*m.linear).fp8 = {
                    m.rounded + at, m.transposed + at, m.unscales + l * kUnscaleStride, {m.dout, gradient_scale}};
            }
            if (own.mlp == 0) continue;
            block.fc.fp8.act_scale = is_invertible(net.activation) ? 1 : own.mlp;
            block.fcproj.fp8.inp_scale = fp8_scale_of(net.activation) * block.fc.fp8.act_scale;
        }
        if (!net.merge_block) return net;
        net.merge_block = [this, merge = net.merge_block, blocks = net.blocks](int l) {
            merge(l);
            round_block(blocks[l], l);
        };
        return net;
    }

    // The factors span one octave, over which the grid repeats.
    void begin_step(uint32_t seed) const {
        if (!dithers_) return;
        const float factor = widen(narrow<bf16>(std::exp2(static_cast<float>(hash_noise(seed, 0) >> 8) * 0x1p-24f)));
        device::upload(dither_, &factor, sizeof factor);
    }

    // Without LoRA: all the layers at once.
    void round_weights(const NetworkWeights& net) const {
        for (const Matrices& m : matrices_) {
            const Linear& first = net.blocks[0].*m.linear;
            round_to_e4m3(m.rounded, m.transposed, m.unscales, first.weight, static_cast<int>(net.blocks.size()),
                          first.OC, first.C, dithers_ ? dither_ : nullptr);
        }
    }

  private:
    // One tensor, over all layers.
    struct Matrices {
        TensorId id;
        Linear BlockWeights::*linear;
        e4m3 *rounded = nullptr, *transposed = nullptr;
        int64_t stride = 0;  // from one layer's to the next
        float* unscales = nullptr;
        e5m2* dout = nullptr;
    };

    void round_block(const BlockWeights& block, int64_t l) const {
        for (const Matrices& m : matrices_) {
            const Linear& linear = block.*m.linear;
            if (!linear.fp8.weight) continue;
            round_to_e4m3(m.rounded + l * m.stride, m.transposed + l * m.stride, m.unscales + l * kUnscaleStride,
                          linear.weight, 1, linear.OC, linear.C, dithers_ ? dither_ : nullptr);
        }
    }

    std::vector<Matrices> matrices_;
    float* dither_ = nullptr;
    bool dithers_ = false;
};

}  // namespace llmc
