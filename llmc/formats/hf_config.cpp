#include "llmc/formats/hf_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <sstream>

#include "llmc/formats/generation_config.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/io/notice.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/model/config.h"

namespace llmc {
namespace {

// Options that leave the network's function as it is: bookkeeping, training and other heads.
constexpr const char* kInertOptions =
    "_* *_version *_token_id name_or_path dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss return_dict* "
    "output_* use_cache *_implementation *flash_att* chunk_size_feed_forward pretraining_tp reorder_and_upcast_attn "
    "n_ctx n_special max_sequence_length max_window_layers is_decoder is_llama_config transformers.js_config "
    "unsloth_fixed tokenizer_class vocab_file initializer_range gradient_checkpointing *_pdrop *dropout* "
    "finetuning_task problem_type loss_type id2label label2id num_labels summary_* predict_special_tokens "
    "task_specific_params prefix";

// Options that transformers acts on in any model, though no class lists them, and auto_map, the publisher's own code.
constexpr const char* kActiveOptions =
    "auto_map transformers_weights pruned_heads per_layer_config quantization_config compression_config *kv_shar* "
    "layer_types sliding_window attention_chunk_size";

// `patterns` are globs, between spaces or commas.
bool matches(const std::string& key, std::string patterns) {
    std::replace(patterns.begin(), patterns.end(), ',', ' ');
    std::istringstream list(patterns);
    for (std::string pattern; list >> pattern;) {
        if (fnmatch(pattern.c_str(), key.c_str(), 0) == 0) return true;
    }
    return false;
}

bool is_waived(const std::string& key) {
    const char* waived = std::getenv("LLMX_IGNORE_CONFIG");
    return waived != nullptr && matches(key, waived);
}

struct HfClass {
    HfArchitecture architecture;
    const char *model_type, *name;
    int vocab_size, context, hidden;  // transformers' defaults
};
constexpr HfClass kLlamaFamily[] = {{HfArchitecture::Llama, "llama", "LlamaForCausalLM", 32000, 2048, 11008},
                                    {HfArchitecture::Qwen2, "qwen2", "Qwen2ForCausalLM", 151936, 32768, 22016},
                                    {HfArchitecture::Qwen3, "qwen3", "Qwen3ForCausalLM", 151936, 32768, 22016},
                                    {HfArchitecture::Apertus, "apertus", "ApertusForCausalLM", 131072, 65536, 14336}};

// An object that knows which of its members have been read, so that none of the others is passed over in silence.
class Options {
  public:
    explicit Options(const Json& json) : json_(json) {}

    const Json* find(const std::string& key) {
        read_.insert(key);
        return json_.find(key);
    }
    const Json& at(const std::string& key) { return find(key) != nullptr ? *find(key) : json_.at(key); }
    int size(const std::string& key, int64_t fallback) {
        const Json* value = find(key);
        return static_cast<int>(value ? value->integer(1, INT32_MAX) : std::min<int64_t>(fallback, INT32_MAX));
    }
    float real(const std::string& key, float fallback) {
        return find(key) ? static_cast<float>(find(key)->number()) : fallback;
    }
    bool flag(const std::string& key, bool fallback) { return find(key) ? find(key)->boolean() : fallback; }

    void require(const std::string& key, bool wanted) {
        if (flag(key, wanted) != wanted) at(key).refuse("llmx does not implement that");
    }
    void require_one_of(const std::string& key, const std::vector<std::string>& words) {
        const Json* value = find(key);
        if (value == nullptr) return;
        if (!value->is_array()) return check_word(*value, words);
        for (const Json& element : value->elements()) check_word(element, words);
    }
    // transformers ignores keys that its class does not have, and published files are full of them.
    void pass_over_leftovers() const {
        std::string leftovers;
        for (const Json* member : unread()) {
            if (matches(member->key(), kActiveOptions)) {
                member->refuse(
                    "llmx does not implement this option. If it does not change what the model computes, "
                    "name it in the variable LLMX_IGNORE_CONFIG");
            }
            leftovers += (leftovers.empty() ? "" : ", ") + quote(member->key());
        }
        if (leftovers.empty()) return;
        notice_once(format("%s: passing over %s, as transformers does", json_.where().c_str(), leftovers.c_str()));
    }

  private:
    std::vector<const Json*> unread() const {
        std::vector<const Json*> members;
        for (const Json& member : json_.members()) {
            const std::string& key = member.key();
            const bool empty = member.is_null() || (member.is_object() && member.members().empty());
            const bool inert = matches(key, kInertOptions) || is_generation_option(key) || is_waived(key);
            if (!empty && !inert && read_.count(key) == 0) members.push_back(&member);
        }
        return members;
    }
    static void check_word(const Json& value, const std::vector<std::string>& words) {
        if (std::count(words.begin(), words.end(), value.string()) > 0) return;
        std::string list;
        for (const std::string& word : words) list += (list.empty() ? "" : ", ") + word;
        value.refuse("llmx implements only " + list);
    }

    const Json& json_;
    std::set<std::string> read_;
};

// transformers takes the class from model_type, so any spelling of a language model will do. One with another head,
// such as GPT2ForSequenceClassification, was not trained to predict tokens.
void require_language_model(Options& options) {
    const Json* classes = options.find("architectures");
    if (classes == nullptr || is_waived("architectures")) return;
    for (const Json& name : classes->is_array() ? classes->elements() : std::vector<Json>{*classes}) {
        if (!matches(name.string(), "*CausalLM *Model")) name.refuse("llmx implements only causal language models");
    }
}

// The fallbacks here and below are transformers' defaults.
ModelConfig read_gpt2(Options& options) {
    options.require_one_of("activation_function",
                           {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh", "gelu_accurate"});
    options.require("scale_attn_weights", true);
    options.require("scale_attn_by_inverse_layer_idx", false);
    ModelConfig config;
    config.vocab_size = options.size("vocab_size", kGpt2VocabSize);
    // Llama's names for these four are aliases, and win.
    config.max_seq_len = options.size("max_position_embeddings", options.size("n_positions", 1024));
    config.num_layers = options.size("num_hidden_layers", options.size("n_layer", 12));
    config.channels = options.size("hidden_size", options.size("n_embd", 768));
    config.num_heads = config.num_kv_heads = options.size("num_attention_heads", options.size("n_head", 12));
    config.head_size = config.channels / config.num_heads;
    config.hidden = options.size("n_inner", int64_t{4} * config.channels);
    config.norm = {NormKind::Layer, options.real("layer_norm_epsilon", 1e-5f)};
    config.tied_head = options.flag("tie_word_embeddings", true);
    return config;
}

void require_whole_rotation(Options& options) {
    if (options.real("partial_rotary_factor", 1.0f) != 1.0f) {
        options.at("partial_rotary_factor").refuse("llmx rotates whole heads only");
    }
}

// transformers 4 has rope_theta beside rope_scaling; 5 has both within rope_parameters, but lets rope_scaling win.
void read_rope(Options& options, ModelConfig& config) {
    config.positions = Positions::Rope;
    config.rope_theta = options.real("rope_theta", 10000.0f);
    require_whole_rotation(options);
    const Json *older = options.find("rope_scaling"), *newer = options.find("rope_parameters");
    if (older != nullptr && newer != nullptr && older->dump() != newer->dump()) {
        older->refuse("it disagrees with rope_parameters; keep one of the two");
    }
    if (older == nullptr && newer == nullptr) return;

    Options rope(older != nullptr ? *older : *newer);
    config.rope_theta = rope.real("rope_theta", config.rope_theta);
    require_whole_rotation(rope);
    rope.require_one_of("rope_type", {"default", "llama3"});
    rope.require_one_of("type", {"default", "llama3"});
    const Json* type = rope.find("rope_type") != nullptr ? rope.find("rope_type") : rope.find("type");
    if (type != nullptr && type->string() == "llama3") {
        const auto needed = [&](const char* key) { return static_cast<float>(rope.at(key).number()); };
        config.rope_scaling = {needed("factor"), needed("low_freq_factor"), needed("high_freq_factor"),
                               rope.size("original_max_position_embeddings", config.max_seq_len)};
    }
    rope.pass_over_leftovers();
}

Json layer_types(const ModelConfig& config) {
    Json types = Json::array();
    for (int l = 0; l < config.num_layers; l++)
        types.push(config.window_of(l) == kNoWindow ? "full_attention" : "sliding_attention");
    return types;
}

// Qwen3's. Our layers without a window come at even steps back from the last, so those are the patterns that we take.
void read_windows(Options& options, ModelConfig& config) {
    options.find("sliding_window");  // unused without use_sliding_window
    if (!options.flag("use_sliding_window", false)) return options.require_one_of("layer_types", {"full_attention"});
    config.window = options.size("sliding_window", 4096);
    const std::string types = options.at("layer_types").dump();
    for (int& every = config.full_attention_every; every <= std::min(config.num_layers, 1 << 10); every++) {
        if (config.num_layers <= 1 << 10 && layer_types(config).dump() == types) return;
    }
    options.at("layer_types").refuse("llmx implements full attention only in the last layer and every Nth before it");
}

ModelConfig read_llama_family(Options& options, const HfClass& of) {
    const bool qwen3 = of.architecture == HfArchitecture::Qwen3, apertus = of.architecture == HfArchitecture::Apertus;
    if (apertus) options.at("hidden_act");  // its default is xIELU
    options.require_one_of("hidden_act",
                           apertus ? std::vector<std::string>{"relu2"} : std::vector<std::string>{"silu", "swish"});
    ModelConfig config;
    config.vocab_size = options.size("vocab_size", of.vocab_size);
    config.max_seq_len = options.size("max_position_embeddings", of.context);
    config.num_layers = options.size("num_hidden_layers", 32);
    config.channels = options.size("hidden_size", 4096);
    config.num_heads = options.size("num_attention_heads", 32);
    config.num_kv_heads = options.size("num_key_value_heads", config.num_heads);
    config.head_size = options.size("head_dim", qwen3 ? 128 : config.channels / config.num_heads);
    config.hidden = options.size("intermediate_size", of.hidden);
    config.norm = {NormKind::Rms, options.real("rms_norm_eps", apertus ? 1e-5f : 1e-6f)};
    config.activation = apertus ? Activation::Relu2 : Activation::SwiGlu;
    config.tied_head = options.flag("tie_word_embeddings", false);
    if (apertus && !options.find("rope_scaling")) options.at("rope_parameters");  // its default is a scaled RoPE
    read_rope(options, config);
    if (qwen3) read_windows(options, config);
    if (!qwen3) options.require_one_of("layer_types", {"full_attention"});
    if (qwen3 || apertus) {
        config.qk_norm = QkNorm::Learned;
        config.qkv_bias = config.attproj_bias = options.flag("attention_bias", false);
        config.mlp_bias = false;
    } else if (of.architecture == HfArchitecture::Qwen2) {
        options.find("sliding_window");  // unused without use_sliding_window
        config.attproj_bias = config.mlp_bias = false;
    } else {
        config.qkv_bias = config.attproj_bias = options.flag("attention_bias", false);
        config.mlp_bias = options.flag("mlp_bias", false);
        if (options.size("sliding_window", config.max_seq_len) < config.max_seq_len && !is_waived("sliding_window")) {
            options.at("sliding_window").refuse("llmx does not implement a window shorter than the context");
        }
    }
    return config;
}

Json gpt2_options(const ModelConfig& config) {
    return Json::object()
        .set("architectures", Json::array().push("GPT2LMHeadModel"))
        .set("model_type", "gpt2")
        .set("n_positions", config.max_seq_len)
        .set("n_layer", config.num_layers)
        .set("n_embd", config.channels)
        .set("n_head", config.num_heads)
        .set("n_inner", config.hidden)
        .set("activation_function", "gelu_new")
        .set("layer_norm_epsilon", config.norm.eps)
        .set("attn_pdrop", 0.0)
        .set("embd_pdrop", 0.0)
        .set("resid_pdrop", 0.0);
}

// In the spelling of transformers 4, which 5 reads too.
Json llama_family_options(const ModelConfig& config, const HfClass& of) {
    const bool apertus = of.architecture == HfArchitecture::Apertus;
    Json json = Json::object()
                    .set("architectures", Json::array().push(of.name))
                    .set("model_type", of.model_type)
                    .set("max_position_embeddings", config.max_seq_len)
                    .set("num_hidden_layers", config.num_layers)
                    .set("hidden_size", config.channels)
                    .set("num_attention_heads", config.num_heads)
                    .set("num_key_value_heads", config.num_kv_heads)
                    .set("head_dim", config.head_size)
                    .set("intermediate_size", config.hidden)
                    .set("hidden_act", apertus ? "relu2" : "silu")
                    .set("rms_norm_eps", config.norm.eps)
                    .set("rope_theta", config.rope_theta);
    if (of.architecture != HfArchitecture::Qwen2) json.set("attention_bias", config.qkv_bias);
    if (of.architecture == HfArchitecture::Llama) json.set("mlp_bias", config.mlp_bias);
    if (of.architecture == HfArchitecture::Qwen3 && config.window > 0) {
        json.set("use_sliding_window", true)
            .set("sliding_window", config.window)
            .set("layer_types", layer_types(config));
    }
    if (apertus)
        json.set("rope_scaling", Json::object().set("rope_type", "default").set("rope_theta", config.rope_theta));
    if (const RopeScaling& scaling = config.rope_scaling; scaling.factor != 1.0f) {
        json.set("rope_scaling", Json::object()
                                     .set("rope_type", "llama3")
                                     .set("factor", scaling.factor)
                                     .set("low_freq_factor", scaling.low_freq_factor)
                                     .set("high_freq_factor", scaling.high_freq_factor)
                                     .set("original_max_position_embeddings", scaling.original_seq_len));
    }
    return json;
}

// Checks the options, but not that the sizes agree.
ModelConfig read_config(const Json& json) {
    Options options(json);
    options.require_one_of("model_type", {"gpt2", "llama", "qwen2", "qwen3", "apertus"});
    require_language_model(options);
    options.require("is_causal", true);
    for (const char* key :
         {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "rope_interleaved", "use_mrope"}) {
        options.require(key, false);
    }
    const std::string& type = options.at("model_type").string();
    if (type != "qwen3") options.require("use_sliding_window", false);
    const auto is_it = [&](const HfClass& of) { return type == of.model_type; };
    ModelConfig config =
        type == "gpt2"
            ? read_gpt2(options)
            : read_llama_family(options, *std::find_if(std::begin(kLlamaFamily), std::end(kLlamaFamily), is_it));
    if (config.vocab_size > INT32_MAX / 2) options.at("vocab_size").refuse("that is too many tokens");
    config.padded_vocab_size = padded_vocabulary(config.vocab_size);
    if (const Json* own = options.find(kOwnHfKey)) {
        // The vocabulary may have been resized in transformers since.
        const auto padded = static_cast<int>(own->integer_or("padded_vocab_size", 0, 1, INT32_MAX));
        if (padded >= config.vocab_size) config.padded_vocab_size = padded;
    }
    options.pass_over_leftovers();
    return config;
}

}  // namespace

ModelConfig config_from_hf(const Json& json) {
    const ModelConfig config = read_config(json);
    if (family_of(config) == ModelFamily::Gpt2 && config.channels % config.num_heads != 0) {
        json.at(json.find("num_attention_heads") ? "num_attention_heads" : "n_head").refuse("it must divide n_embd");
    }
    validate_config(config, json.where());
    return config;
}

std::string beyond_hf(const ModelConfig& config, HfArchitecture architecture) {
    // What the written config.json would mean to our own reader.
    const std::string written = config_to_hf(config, architecture, DType::FP32).dump();
    ModelConfig held = read_config(Json::parse(written, "config.json"));
    if (architecture == HfArchitecture::Gpt2 && held.channels % held.num_heads != 0) held.head_size = 0;
    return beyond_family(widen_for_hf(config, architecture), held);
}

const std::vector<OptionalBias>& optional_biases() {
    static const std::vector<OptionalBias> biases = {{"qkv", &ModelConfig::qkv_bias, {QKVB}},
                                                     {"attproj", &ModelConfig::attproj_bias, {ATTPROJB}},
                                                     {"mlp", &ModelConfig::mlp_bias, {FCB, FCPROJB}}};
    return biases;
}

ModelConfig widen_for_hf(ModelConfig config, HfArchitecture architecture) {
    config = in_stock_terms(config);
    // Any longer period leaves the same layers without a window.
    config.full_attention_every = std::min(config.full_attention_every, config.num_layers);
    if (architecture == HfArchitecture::Gpt2) config.qkv_bias = config.attproj_bias = config.mlp_bias = true;
    if (architecture != HfArchitecture::Qwen2 && (config.qkv_bias || config.attproj_bias)) {
        config.qkv_bias = config.attproj_bias = true;
    }
    return config;
}

Json config_to_hf(const ModelConfig& config, HfArchitecture architecture, DType dtype) {
    const ModelConfig wide = widen_for_hf(config, architecture);
    const auto is_it = [&](const HfClass& of) { return architecture == of.architecture; };
    Json json =
        architecture == HfArchitecture::Gpt2
            ? gpt2_options(wide)
            : llama_family_options(wide, *std::find_if(std::begin(kLlamaFamily), std::end(kLlamaFamily), is_it));
    const char* dtype_name = dtype == DType::FP32 ? "float32" : dtype == DType::BF16 ? "bfloat16" : "float16";
    json.set("vocab_size", config.vocab_size).set("tie_word_embeddings", wide.tied_head);
    json.set("torch_dtype", dtype_name).set("dtype", dtype_name);

    Json own = Json::object(), zero_biases = Json::array();
    for (const OptionalBias& bias : optional_biases()) {
        if (wide.*bias.present != config.*bias.present) zero_biases.push(bias.name);
    }
    if (!zero_biases.elements().empty()) own.set("zero_biases", zero_biases);
    if (config.padded_vocab_size != padded_vocabulary(config.vocab_size)) {
        own.set("padded_vocab_size", config.padded_vocab_size);
    }
    if (!own.members().empty()) json.set(kOwnHfKey, own);
    return json;
}

}  // namespace llmc
