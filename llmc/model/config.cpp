#include "llmc/model/config.h"

#include <algorithm>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/ops/activation.h"

namespace llmc {
namespace {

struct NamedSize {
    const char* name;
    int layers, channels, heads;
};

const std::vector<NamedSize> kGpt2Sizes = {
    {"d6", 6, 384, 6},     {"d12", 12, 768, 12},  {"d24", 24, 1024, 16}, {"d36", 36, 1280, 20},
    {"d48", 48, 1600, 25}, {"d60", 60, 1920, 30}, {"d72", 72, 2880, 30}, {"d84", 84, 3456, 36},
};
const std::vector<NamedSize> kGpt3Sizes = {
    {"c384", 6, 384, 6},     {"c768", 12, 768, 12},   {"c1024", 24, 1024, 16},
    {"c1536", 24, 1536, 16}, {"c2048", 24, 2048, 16}, {"c2560", 32, 2560, 32},
    {"c4096", 32, 4096, 32}, {"c5120", 40, 5120, 40}, {"c12288", 96, 12288, 96},
};

const NamedSize& find_size(const std::vector<NamedSize>& sizes, const std::string& name, const std::string& whole) {
    std::string known;
    for (const NamedSize& size : sizes) {
        if (name == size.name) return size;
        known += std::string(known.empty() ? "" : ", ") + size.name;
    }
    fail("-e %s: no such size. Choose from %s, or give --layers, --channels and --heads", whole.c_str(), known.c_str());
}

template <class Enum>
double choice(Enum value) {
    return static_cast<int>(value);
}

const Preset* find_preset(const std::string& name) {
    for (const Preset& preset : presets()) {
        if (name == preset.name) return &preset;
    }
    return nullptr;
}

}  // namespace

const std::vector<Preset>& presets() {
    static const std::vector<Preset> all = [] {
        const FieldValues llama = {{"norm", choice(NormKind::Rms)},
                                   {"activation", choice(Activation::SwiGlu)},
                                   {"positions", choice(Positions::Rope)},
                                   {"qkv_bias", false},
                                   {"attproj_bias", false},
                                   {"mlp_bias", false}};
        const auto changed = [](const FieldValues& base, FieldValues changes) {
            changes.insert(base.begin(), base.end());
            return changes;
        };
        const FieldValues mistral = changed(llama, {{"tied_head", false}, {"window", 4096}});
        const FieldValues qwen3 =
            changed(llama, {{"norm_eps", 1e-6f}, {"rope_theta", 1e6}, {"qk_norm", choice(QkNorm::Learned)}});
        const FieldValues smollm3 = changed(llama, {{"norm_eps", 1e-6f}, {"rope_theta", 5e6}, {"no_rope_every", 4}});
        // All that transformers' and llama.cpp's Apertus can hold.
        const FieldValues modern = changed(llama, {{"norm_eps", 1e-6f},
                                                   {"activation", choice(Activation::Relu2)},
                                                   {"tied_head", false},
                                                   {"qk_norm", choice(QkNorm::Fixed)},
                                                   {"embedding_norm", true}});
        const FieldValues speedrun =
            changed(modern, {{"logit_cap", 15}, {"key_shift", true}, {"rope_theta", 1024}, {"value_embeddings", 4}});
        return std::vector<Preset>{{"gpt2", {}, "norm"},
                                   {"llama", llama, "norm"},
                                   {"mistral", mistral, "window"},
                                   {"qwen3", qwen3, "qk_norm"},
                                   {"smollm3", smollm3, "no_rope_every"},
                                   {"modern", modern, "qk_norm", true},
                                   {"speedrun", speedrun, "logit_cap", true}};
    }();
    return all;
}

const Preset& preset_named(const std::string& name) { return *find_preset(name); }

int usual_head_size(int channels, const Preset& preset) {
    if (!preset.modern) return std::min(channels, 64);
    // Heads of 128 are the fastest on a GPU. A narrow model does better with two or three small ones.
    for (const int HS : {128, 64, 32}) {
        if (channels % HS == 0 && channels >= 2 * HS) return HS;
    }
    return std::min(channels, 64);
}

ModelConfig with_preset(const ModelConfig& sizes, const Preset& preset) {
    ModelConfig config =
        gpt2_config(sizes.max_seq_len, sizes.vocab_size, sizes.num_layers, sizes.num_heads, sizes.channels);
    set_fields(config, preset.values);
    if (const int HS = usual_head_size(config.channels, preset); preset.modern && config.channels % HS == 0) {
        config.head_size = HS;
        config.num_heads = config.num_kv_heads = config.channels / HS;
    }
    config.hidden = usual_hidden_width(config.channels, config.activation);
    return config;
}

int padded_vocabulary(int vocab_size) { return static_cast<int>(round_up(std::min(vocab_size, INT32_MAX - 128), 128)); }

ModelConfig gpt2_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int channels) {
    ModelConfig config;
    config.max_seq_len = max_seq_len;
    config.vocab_size = vocab_size;
    config.padded_vocab_size = padded_vocabulary(vocab_size);
    config.num_layers = num_layers;
    config.channels = channels;
    config.num_heads = config.num_kv_heads = num_heads;
    config.head_size = num_heads > 0 && channels % num_heads == 0 ? channels / num_heads : 0;
    config.hidden = usual_hidden_width(channels, Activation::Gelu);
    return config;
}

ModelConfig llama_config(int max_seq_len, int vocab_size, int num_layers, int num_heads, int num_kv_heads,
                         int channels) {
    ModelConfig config =
        with_preset(gpt2_config(max_seq_len, vocab_size, num_layers, num_heads, channels), preset_named("llama"));
    config.num_kv_heads = num_kv_heads;
    return config;
}

int usual_hidden_width(int channels, Activation activation) {
    const int C = std::clamp(channels, 0, 1 << 16);  // wider is refused later, and must not overflow here
    return is_gated(activation) ? static_cast<int>(round_up(C * 8 / 3, 64)) : 4 * C;
}

bool is_descriptor(const std::string& name) {
    if (const size_t colon = name.find(':'); colon != std::string::npos) {
        return name.substr(0, colon) == "gpt3" || find_preset(name.substr(0, colon)) != nullptr;
    }
    return name.size() > 1 && name[0] == 'd' && name.find_first_not_of("0123456789", 1) == std::string::npos;
}

const Preset& preset_of_descriptor(const std::string& descriptor) {
    const Preset* named = find_preset(descriptor.substr(0, descriptor.find(':')));
    return named ? *named : preset_named("gpt2");
}

ModelConfig config_from_descriptor(const std::string& descriptor) {
    if (!is_descriptor(descriptor)) fail("-e %s: that is no descriptor, as d12 and llama:d12 are", descriptor.c_str());
    const bool gpt3 = descriptor.rfind("gpt3:", 0) == 0;
    std::string name = descriptor.substr(descriptor.find(':') + 1);  // all of it, if there is no colon
    if (gpt3 && name == "c5140") {
        notice("gpt3:c5140 has 5120 channels here, the width of its 40 heads of 128");
        name = "c5120";
    }
    const NamedSize& size = find_size(gpt3 ? kGpt3Sizes : kGpt2Sizes, name, descriptor);
    return with_preset(gpt2_config(gpt3 ? 2048 : 1024, kGpt2VocabSize, size.layers, size.heads, size.channels),
                       preset_of_descriptor(descriptor));
}

std::string beyond_fused_decoder(const ModelConfig& config) {
    // clang-format off
    const ModelConfig fused = with_fields({}, config, {
        "max_seq_len", "vocab_size", "padded_vocab_size", "num_layers", "channels", "num_heads", "num_kv_heads",
        "head_size", "hidden", "norm=layer", "norm=rms", "norm_eps", "activation=gelu", "activation=swiglu",
        "activation=relu2", "positions=learned", "positions=rope", "positions=alibi", "rope_theta", "rope_factor",
        "rope_low_freq_factor", "rope_high_freq_factor", "rope_original_seq_len", "qkv_bias", "attproj_bias",
        "mlp_bias", "tied_head", "qk_norm=fixed", "qk_norm=learned", "embedding_norm", "logit_cap", "window",
        "full_attention_every", "document_masks", "document_token", "key_shift", "value_embeddings",
        "rope_type=linear", "rope_type=yarn", "rope_attention_factor", "rope_truncate"});  // all in RoPE's table
    // clang-format on
    return inexpressible_part(config, fused);
}

}  // namespace llmc
