// The GGUF file of export.h, for llama.cpp's architectures gpt2, llama, smollm3, qwen3 and apertus.
#include <algorithm>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/formats/gguf.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/model/config.h"
#include "llmc/model/position_tables.h"
#include "llmc/store/export.h"
#include "llmc/store/gguf_tokenizer.h"

namespace llmc {
namespace {

std::string architecture_of(const ModelConfig& config) {
    if (family_of(config) == ModelFamily::Gpt2) return "gpt2";
    if (config.qk_norm != QkNorm::None) return is_gated(config.activation) ? "qwen3" : "apertus";
    return config.no_rope_every > 0 ? "smollm3" : "llama";
}

// With the tensors that its architecture cannot do without.
ModelConfig widen_for_gguf(const ModelConfig& own) {
    ModelConfig config = in_stock_terms(own);
    if (config.no_rope_every > config.num_layers) config.no_rope_every = 0;
    // llama.cpp runs Mistral as a Llama, with no window. That is the same model on a context that the window covers.
    if (architecture_of(config) == "llama" && config.window > 0 && config.full_attention_every == 0) {
        config.max_seq_len = std::min(config.max_seq_len, std::exchange(config.window, 0));
    }
    if (architecture_of(config) == "gpt2") config.qkv_bias = config.attproj_bias = config.mlp_bias = true;
    if (architecture_of(config) == "apertus") config.tied_head = false;
    return config;
}

std::string gguf_names(TensorId id, const ModelConfig& config) {
    const bool fused = family_of(config) == ModelFamily::Gpt2;
    const auto block = [](std::initializer_list<const char*> parts, const char* kind) {
        return part_names("blk.{}.", parts, kind);
    };
    const auto qkv = [&](const char* kind) {
        return fused ? block({"attn_qkv"}, kind) : block({"attn_q", "attn_k", "attn_v"}, kind);
    };
    const auto fc = [&](const char* kind) {
        return !is_gated(config.activation) ? block({"ffn_up"}, kind) : block({"ffn_gate", "ffn_up"}, kind);
    };
    switch (id) {
        case WTE: return "token_embd.weight";
        case WPE: return "position_embd.weight";
        case LN1W: return block({"attn_norm"}, "weight");
        case LN1B: return block({"attn_norm"}, "bias");
        case QKVW: return qkv("weight");
        case QKVB: return qkv("bias");
        case ATTPROJW: return block({"attn_output"}, "weight");
        case ATTPROJB: return block({"attn_output"}, "bias");
        case LN2W: return block({"ffn_norm"}, "weight");
        case LN2B: return block({"ffn_norm"}, "bias");
        case FCW: return fc("weight");
        case FCB: return fc("bias");
        case FCPROJW: return block({"ffn_down"}, "weight");
        case FCPROJB: return block({"ffn_down"}, "bias");
        case LNFW: return "output_norm.weight";
        case LNFB: return "output_norm.bias";
        case HEADW: return "output.weight";
        case QKNORMW: return block({"attn_q_norm", "attn_k_norm"}, "weight");
        case VALUEW:  // no architecture has it
        case NUM_TENSORS: break;
    }
    return "";
}

// Llama 3's is a tensor instead: see rope_divisors.
void describe_rope_scaling(GgufWriter& gguf, const ModelConfig& config) {
    const RopeScaling& scaling = config.rope_scaling;
    if (scaling.factor == 1.0f || scaling.type == RopeType::Llama3) return;
    const std::string prefix = architecture_of(config) + ".rope.scaling.";
    gguf.set_text(prefix + "type", scaling.type == RopeType::Yarn ? "yarn" : "linear");
    gguf.set_real(prefix + "factor", scaling.factor);
    if (scaling.type != RopeType::Yarn) return;
    gguf.set_integer(prefix + "original_context_length", scaling.original_seq_len);
    // llama.cpp multiplies the usual attention factor by this.
    const double rest = rope_magnitude(config) / yarn_attention_factor(scaling.factor);
    if (scaling.attention_factor > 0) gguf.set_real(prefix + "attn_factor", static_cast<float>(rest));
}

void describe_network(GgufWriter& gguf, const ModelConfig& config, DType dtype) {
    const std::string architecture = architecture_of(config);
    gguf.set_text("general.architecture", architecture);
    gguf.set_integer("general.file_type", dtype == DType::FP32 ? 0 : dtype == DType::FP16 ? 1 : 32);
    gguf.set_integer(architecture + ".context_length", config.max_seq_len);
    gguf.set_integer(architecture + ".block_count", config.num_layers);
    gguf.set_integer(architecture + ".embedding_length", config.channels);
    gguf.set_integer(architecture + ".feed_forward_length", config.hidden);
    gguf.set_integer(architecture + ".attention.head_count", config.num_heads);
    if (architecture == "gpt2") return gguf.set_real("gpt2.attention.layer_norm_epsilon", config.norm.eps);
    gguf.set_integer(architecture + ".vocab_size", config.vocab_size);
    gguf.set_integer(architecture + ".attention.head_count_kv", config.num_kv_heads);
    gguf.set_integer(architecture + ".attention.key_length", config.head_size);
    gguf.set_integer(architecture + ".attention.value_length", config.head_size);
    gguf.set_real(architecture + ".attention.layer_norm_rms_epsilon", config.norm.eps);
    gguf.set_integer(architecture + ".rope.dimension_count", config.head_size);
    gguf.set_real(architecture + ".rope.freq_base", config.rope_theta);
    describe_rope_scaling(gguf, config);
    if (architecture != "apertus") return;
    // Its activation is xIELU: softplus(alpha_p) x^2 + beta x above 0, and a curve times beta + softplus(alpha_n)
    // below. These values make that squared ReLU.
    gguf.set_real("xielu.alpha_p", static_cast<float>(std::log(M_E - 1)));
    gguf.set_real("xielu.alpha_n", -40);
    gguf.set_real("xielu.beta", 0);
    gguf.set_real("xielu.eps", -1e-6f);
}

// What llama.cpp divides each RoPE frequency by: 1 for short wavelengths, the factor for long ones, a blend between.
std::vector<float> rope_divisors(const ModelConfig& config) {
    const RopeScaling& scaling = config.rope_scaling;
    std::vector<float> divisors;
    if (config.positions != Positions::Rope || scaling.factor == 1.0f || scaling.type != RopeType::Llama3)
        return divisors;
    for (int pair = 0; pair < config.head_size / 2; pair++) {
        const double frequency = std::pow(config.rope_theta, -2.0 * pair / config.head_size);
        const double turns = scaling.original_seq_len * frequency / (2 * M_PI);
        const double kept = std::clamp(
            (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0, 1.0);
        divisors.push_back(static_cast<float>(1 / (kept + (1 - kept) / scaling.factor)));
    }
    return divisors;
}

// We rotate a head's rows i and i + HS/2 together, and the architectures llama and smollm3 rows 2i and 2i + 1. Only Q
// and K are rotated.
void interleave_rope_pairs(std::vector<float>& qkv, const ModelConfig& config, int64_t cols) {
    const int64_t half = config.head_size / 2;
    for (int64_t head = 0; head < config.num_heads + config.num_kv_heads; head++) {
        float* rows = &qkv[head * config.head_size * cols];
        const std::vector<float> before(rows, rows + config.head_size * cols);
        for (int64_t row = 0; row < config.head_size; row++) {
            std::copy_n(&before[(row / 2 + row % 2 * half) * cols], cols, rows + row * cols);
        }
    }
}

}  // namespace

std::string beyond_gguf(const ModelConfig& own) {
    // The fields that describe_network and the tensors carry, over what llama.cpp's architecture fixes.
    const ModelConfig config = widen_for_gguf(own);
    const ModelConfig sized =
        with_fields({}, config, {"max_seq_len", "vocab_size", "num_layers", "channels", "num_heads"});
    const std::string architecture = architecture_of(config);
    ModelConfig held = with_fields(with_preset(sized, preset_named(architecture == "gpt2" ? "gpt2" : "llama")), config,
                                   {"padded_vocab_size", "hidden", "norm_eps", "tied_head"});
    const auto carry = [&](const std::vector<std::string>& keys) { held = with_fields(held, config, keys); };
    if (architecture != "gpt2") carry({"num_kv_heads", "head_size", "rope_theta"});
    if (architecture == "llama") carry({"qkv_bias", "attproj_bias", "mlp_bias"});
    if (architecture == "smollm3") held.no_rope_every = 4;
    switch (config.rope_scaling.type) {
        case RopeType::Llama3:
            if (architecture != "llama") break;
            carry({"rope_factor", "rope_low_freq_factor", "rope_high_freq_factor", "rope_original_seq_len"});
            break;
        case RopeType::Linear: carry({"rope_type", "rope_factor"}); break;
        case RopeType::Yarn:
            if (config.rope_scaling.factor < 1) break;  // there llama.cpp has another attention factor
            carry({"rope_type", "rope_factor", "rope_original_seq_len", "rope_attention_factor"});
            held.rope_scaling.low_freq_factor = kYarnLowTurns, held.rope_scaling.high_freq_factor = kYarnHighTurns;
    }
    if (architecture == "qwen3" || architecture == "apertus") carry({"qk_norm=learned", "activation=relu2"});
    return beyond_family(config, held);
}

void export_gguf(const std::string& path, const ModelSource& source, const Tokenizer& tokenizer) {
    if (const std::string beyond = beyond_gguf(source.weights.config); !beyond.empty()) {
        fail("the architectures of llama.cpp that llmx writes cannot hold %s. --to llmx holds any model",
             beyond.c_str());
    }
    const ModelConfig config = widen_for_gguf(source.weights.config);
    if (config.max_seq_len < source.weights.config.max_seq_len) {
        notice("llama.cpp's Llama has no sliding window, so the file's context is the window, %d tokens",
               config.max_seq_len);
    }
    const Weights weights = restated(source.weights, config);
    const TensorTable table = tensor_table(config);
    const auto parts = [&](TensorId id, int layer) {
        return tensor_parts(config, table[id], gguf_names(id, config), layer);
    };

    OutputFile file(path);
    GgufWriter gguf(file);
    describe_network(gguf, config, weights.dtype);
    describe_tokenizer(gguf, tokenizer, source.generation, config.vocab_size);
    describe_sampling(gguf, source.generation);
    const std::vector<float> divisors = rope_divisors(config);
    if (!divisors.empty()) gguf.declare("rope_freqs.weight", DType::FP32, {static_cast<int64_t>(divisors.size())});
    for (int id = 0; id < NUM_TENSORS; id++) {
        for (int layer = 0; layer < table[id].layers; layer++) {
            for (const TensorPart& part : parts(static_cast<TensorId>(id), layer)) {
                // llama.cpp adds and scales in fp32 only.
                gguf.declare(part.name, part.is_vector || id == WPE ? DType::FP32 : weights.dtype, part.shape());
            }
        }
    }
    gguf.write_header();
    if (!divisors.empty()) gguf.write_tensor(divisors.data());
    const bool interleaves = architecture_of(config) == "llama" || architecture_of(config) == "smollm3";
    for_each_layer(weights, [&](TensorId id, int layer, std::vector<float>& values) {
        if (interleaves && (id == QKVW || id == QKVB)) interleave_rope_pairs(values, config, table[id].cols);
        for (const TensorPart& part : parts(id, layer)) gguf.write_tensor(&values[part.offset()]);
    });
    file.commit();
}

}  // namespace llmc
