#include "llmc/model/config.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <vector>

#include "llmc/base/error.h"
#include "llmc/io/notice.h"

namespace llmc {
namespace {

// Far above any published model, and low enough that no product of sizes overflows.
constexpr int kMaxPositions = 1 << 24, kMaxVocabulary = 1 << 24, kMaxLayers = 1 << 10;
constexpr int kMaxChannels = 1 << 16, kMaxHidden = 1 << 19;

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

}  // namespace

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
    ModelConfig config = gpt2_config(max_seq_len, vocab_size, num_layers, num_heads, channels);
    config.num_kv_heads = num_kv_heads;
    config.hidden = usual_hidden_width(channels, Activation::SwiGlu);
    config.norm.kind = NormKind::Rms;
    config.activation = Activation::SwiGlu;
    config.positions = Positions::Rope;
    config.qkv_bias = config.attproj_bias = config.mlp_bias = false;
    return config;
}

int usual_hidden_width(int channels, Activation activation) {
    const int C = std::clamp(channels, 0, kMaxChannels);
    return activation == Activation::Gelu ? 4 * C : static_cast<int>(round_up(C * 8 / 3, 64));
}

bool is_descriptor(const std::string& name) {
    const auto opens_with = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
    if (opens_with("gpt2:") || opens_with("gpt3:") || opens_with("llama:")) return true;
    return name.size() > 1 && name[0] == 'd' && name.find_first_not_of("0123456789", 1) == std::string::npos;
}

ModelConfig config_from_descriptor(const std::string& descriptor) {
    const size_t colon = descriptor.find(':');
    const std::string family = colon == std::string::npos ? "gpt2" : descriptor.substr(0, colon);
    std::string name = colon == std::string::npos ? descriptor : descriptor.substr(colon + 1);
    if (family == "gpt3") {
        if (name == "c5140") {
            notice("gpt3:c5140 has 5120 channels here, the width of its 40 heads of 128");
            name = "c5120";
        }
        const NamedSize& size = find_size(kGpt3Sizes, name, descriptor);
        return gpt2_config(2048, kGpt2VocabSize, size.layers, size.heads, size.channels);
    }
    if (family != "gpt2" && family != "llama") fail("-e %s: the families are gpt2, gpt3 and llama", descriptor.c_str());
    const NamedSize& size = find_size(kGpt2Sizes, name, descriptor);
    return family == "gpt2" ? gpt2_config(1024, kGpt2VocabSize, size.layers, size.heads, size.channels)
                            : llama_config(1024, kGpt2VocabSize, size.layers, size.heads, size.heads, size.channels);
}

void validate_config(const ModelConfig& config, const std::string& source) {
    const char* where = source.c_str();
    const auto within = [&](const char* field, int64_t value, int64_t least, int64_t most) {
        if (value >= least && value <= most) return;
        fail("%s: %s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, where, field, value, least, most);
    };
    const auto positive = [&](const char* field, float value) {
        if (!std::isfinite(value) || value <= 0) fail("%s: %s is %g; it must be above 0", where, field, value);
    };
    within("max_seq_len", config.max_seq_len, 1, kMaxPositions);
    within("vocab_size", config.vocab_size, 1, kMaxVocabulary);
    within("padded_vocab_size", config.padded_vocab_size, config.vocab_size, kMaxVocabulary);
    within("num_layers", config.num_layers, 1, kMaxLayers);
    within("channels", config.channels, 1, kMaxChannels);
    within("num_heads", config.num_heads, 1, kMaxChannels);
    if (config.head_size == 0 && config.channels % config.num_heads != 0) {
        fail("%s: num_heads (%d) must divide channels (%d)", where, config.num_heads, config.channels);
    }
    within("head_size", config.head_size, 1, kMaxChannels / config.num_heads);
    within("num_kv_heads", config.num_kv_heads, 1, config.num_heads);
    if (config.num_heads % config.num_kv_heads != 0) {
        fail("%s: num_kv_heads (%d) must divide num_heads (%d)", where, config.num_kv_heads, config.num_heads);
    }
    within("the MLP's hidden width", config.hidden, 1, kMaxHidden);
    positive("the norm's epsilon", config.norm.eps);
    if (config.positions != Positions::Rope) return;
    if (config.head_size % 2 != 0) fail("%s: head_size is %d; RoPE needs an even one", where, config.head_size);
    positive("rope_theta", config.rope_theta);
    const RopeScaling& scaling = config.rope_scaling;
    positive("RoPE scaling's factor", scaling.factor);
    if (scaling.factor == 1.0f) return;
    positive("RoPE scaling's low_freq_factor", scaling.low_freq_factor);
    positive("RoPE scaling's high_freq_factor less its low_freq_factor",
             scaling.high_freq_factor - scaling.low_freq_factor);
    within("RoPE scaling's original length", scaling.original_seq_len, 1, kMaxPositions);
}

}  // namespace llmc
