// The network as FP8 training sees it. A block's three wide matrices are multiplied in FP8. Attention, its projection
// and the head stay in floatX, and so does everything when the model is evaluated.
// No scale has a history, so a checkpoint needs nothing more. Weights are scaled by their largest value each step.
// Activations have none, and saturate at 448. Gradients are scaled as if one token were the whole loss.
#pragma once

#include <cmath>

#include "llmc/base/error.h"
#include "llmc/gpt2.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/fp8.h"
#include "llmc/ops/memory.h"

namespace llmc {

class Fp8Network {
  public:
    // Throws, with the reason, if this device or these shapes cannot train in FP8.
    static void check(const ModelConfig& config, int64_t N) {
        constexpr int kWidestNorm = 8192;  // that every GPU holds in registers
        const std::string obstacle = why_no_fp8();
        if (!obstacle.empty()) fail("--fp8: %s", obstacle.c_str());
        const int C = config.channels, QKV = config.heads().qkv_width();
        if ((C | QKV | config.hidden) % 16 != 0 || C > kWidestNorm) {
            fail("--fp8 needs widths that are multiples of 16, and at most %d channels; this model's are %d, %d and %d",
                 kWidestNorm, C, QKV, config.hidden);
        }
        if (N % 16 != 0) fail("--fp8 needs -b x -t to be a multiple of 16; it is %lld", static_cast<long long>(N));
    }

    void lay_out(Arena& arena, const ModelConfig& config, int64_t N) {
        const TensorTable table = tensor_table(config);
        e5m2* wide_gradient = arena.take<e5m2>(N * std::max(table[QKVW].rows, table[FCW].rows));
        for (Matrices& m : matrices_) {
            m.rounded = arena.take<e4m3>(table[m.id].size());
            m.transposed = arena.take<e4m3>(table[m.id].size());
            m.unscales = arena.take<float>(int64_t{kUnscaleStride} * config.num_layers);
            m.dout = m.id == FCPROJW ? arena.take<e5m2>(N * config.channels) : wide_gradient;
        }
    }

    // `dloss` is a token's share of the loss.
    NetworkWeights view(NetworkWeights net, float dloss) const {
        // One token's gradients lie around 1e-4 to 1e-1, and e5m2's normal values run from 6e-5 to 6e4.
        const float gradient_scale = std::exp2(8 - std::round(std::log2(dloss)));
        for (size_t l = 0; l < net.blocks.size(); l++) {
            BlockWeights& block = net.blocks[l];
            block.ln1.e4m3_out = block.ln2.e4m3_out = true;
            for (const Matrices& m : matrices_) {
                Linear& linear = block.*m.linear;
                const size_t at = l * linear.OC * linear.C;
                linear.fp8 = {
                    m.rounded + at, m.transposed + at, m.unscales + l * kUnscaleStride, {m.dout, gradient_scale}};
            }
        }
        return net;
    }

    void round_weights(const NetworkWeights& net) const {
        for (const Matrices& m : matrices_) {
            const Linear& first = net.blocks[0].*m.linear;
            round_to_e4m3(m.rounded, m.transposed, m.unscales, first.weight, static_cast<int>(net.blocks.size()),
                          first.OC, first.C);
        }
    }

  private:
    // One tensor, over all layers.
    struct Matrices {
        TensorId id;
        Linear BlockWeights::*linear;
        e4m3 *rounded = nullptr, *transposed = nullptr;
        float* unscales = nullptr;
        e5m2* dout = nullptr;
    };
    Matrices matrices_[3] = {{QKVW, &BlockWeights::qkv}, {FCW, &BlockWeights::fc}, {FCPROJW, &BlockWeights::fcproj}};
};

}  // namespace llmc
