#include "llmc/model/shape_flags.h"

#include "llmc/base/error.h"
#include "llmc/model/config.h"

namespace llmc {

void declare_shape_flags(CommandLine& flags, ShapeFlags& shape) {
    const auto declare = [&](const char* name, const std::string& placeholder, const char* help, auto& target,
                             auto read) {
        flags.custom(name, placeholder, help, "", [&shape, &target, read](const auto& flag, const auto& value) {
            target = read(flag, value);
            if (shape.first_given.empty()) shape.first_given = flag;
        });
    };
    const auto size = [](const auto& flag, const auto& value) {
        return static_cast<int>(parse_integer(flag, value, 1, INT32_MAX));
    };
    const auto positive = [](const auto& flag, const auto& value) {
        return static_cast<float>(parse_real(flag, value, 1e-30, 1e30));
    };
    // The words are in the order of the enumeration.
    const auto choice = [&](const char* name, const std::vector<std::string>& words, const char* help, auto& target) {
        using Enum = typename std::decay_t<decltype(target)>::value_type;
        std::string placeholder;
        for (const std::string& word : words) placeholder += (placeholder.empty() ? "" : "|") + word;
        declare(name, placeholder, help, target, [words](const auto& flag, const auto& value) {
            return static_cast<Enum>(parse_choice(flag, value, words));
        });
    };
    flags.section("The shape of a new model, as changes to the descriptor in -e, or to d12");
    choice("--arch", {"gpt2", "llama"}, "llama is RMSNorm, RoPE and SwiGLU, without biases", shape.family);
    declare("--layers", "N", "blocks", shape.layers, size);
    declare("--channels", "N", "width of the residual stream", shape.channels, size);
    declare("--heads", "N", "query heads [channels / 64]", shape.heads, size);
    declare("--kv-heads", "N", "key and value heads, a divisor of the heads [heads]", shape.kv_heads, size);
    declare("--head-size", "N", "width of a head [channels / heads]", shape.head_size, size);
    declare("--hidden", "N", "width of the MLP [4 x channels; 8/3 x for SwiGLU]", shape.hidden, size);
    declare("--context", "N", "longest sequence", shape.context, size);
    declare("--vocab-size", "N", "token ids [the tokenizer's, or 50257]", shape.vocab_size, size);
    choice("--norm", {"layer", "rms"}, "kind of norm", shape.norm);
    declare("--norm-eps", "X", "its epsilon [1e-5]", shape.norm_eps, positive);
    choice("--mlp", {"gelu", "swiglu"}, "the MLP's activation", shape.activation);
    choice("--positions", {"learned", "rope", "alibi"}, "how positions are told apart", shape.positions);
    declare("--rope-theta", "X", "RoPE's base [10000]", shape.rope_theta, positive);
    declare("--bias", "0|1", "biases in the linear layers", shape.bias, parse_boolean);
    declare("--qkv-bias", "0|1", "the same for Q, K and V alone", shape.qkv_bias, parse_boolean);
    declare("--tied-head", "0|1", "the output layer is the token embedding [1]", shape.tied_head, parse_boolean);
}

ModelConfig apply_shape_flags(const ModelConfig& base, const ShapeFlags& shape) {
    const int C = shape.channels.value_or(base.channels);
    int NH = shape.heads.value_or(base.num_heads);
    if (!shape.heads && (shape.channels || shape.head_size)) {
        const int HS = shape.head_size.value_or(std::min(C, 64));
        if (C % HS != 0) fail("%d channels are no whole number of heads of %d; give --heads", C, HS);
        NH = C / HS;
    }
    const int maxT = shape.context.value_or(base.max_seq_len), V = shape.vocab_size.value_or(base.vocab_size);
    const int L = shape.layers.value_or(base.num_layers);
    const bool llama = shape.family ? shape.family == Family::Llama : base.positions == Positions::Rope;

    ModelConfig config = llama ? llama_config(maxT, V, L, NH, NH, C) : gpt2_config(maxT, V, L, NH, C);
    config.num_kv_heads = shape.kv_heads.value_or(NH);
    config.head_size = shape.head_size.value_or(config.head_size);
    config.norm = {shape.norm.value_or(config.norm.kind), shape.norm_eps.value_or(config.norm.eps)};
    config.activation = shape.activation.value_or(config.activation);
    config.hidden = shape.hidden.value_or(usual_hidden_width(C, config.activation));
    config.positions = shape.positions.value_or(config.positions);
    config.rope_theta = shape.rope_theta.value_or(config.rope_theta);
    if (shape.bias) config.qkv_bias = config.attproj_bias = config.mlp_bias = *shape.bias;
    config.qkv_bias = shape.qkv_bias.value_or(config.qkv_bias);
    config.tied_head = shape.tied_head.value_or(config.tied_head);
    if (shape.rope_theta && config.positions != Positions::Rope) fail("--rope-theta needs --positions rope");
    validate_config(config, "the shape flags");
    return config;
}

}  // namespace llmc
