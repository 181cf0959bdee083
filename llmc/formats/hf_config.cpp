#include "llmc/formats/hf_config.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <sstream>

#include "llmc/base/notice.h"
#include "llmc/formats/generation_config.h"
#include "llmc/formats/tensor_parts.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/model/config.h"
#include "llmc/model/position_tables.h"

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
    // transformers' defaults. A kv_heads of 0 is one for each query head.
    int vocab_size, context, layers, channels, heads, kv_heads, hidden;
    float rope_theta;
};
constexpr HfClass kLlamaFamily[] = {
    {HfArchitecture::Llama, "llama", "LlamaForCausalLM", 32000, 2048, 32, 4096, 32, 0, 11008, 1e4f},
    {HfArchitecture::Qwen2, "qwen2", "Qwen2ForCausalLM", 151936, 32768, 32, 4096, 32, 32, 22016, 1e4f},
    {HfArchitecture::Qwen3, "qwen3", "Qwen3ForCausalLM", 151936, 32768, 32, 4096, 32, 32, 22016, 1e4f},
    {HfArchitecture::Apertus, "apertus", "ApertusForCausalLM", 131072, 65536, 32, 4096, 32, 0, 14336, 1.2e7f},
    {HfArchitecture::Mistral, "mistral", "MistralForCausalLM", 32000, 131072, 32, 4096, 32, 8, 14336, 1e4f},
    {HfArchitecture::SmolLm3, "smollm3", "SmolLM3ForCausalLM", 128256, 32768, 36, 2048, 16, 4, 11008, 2e6f}};

// An object that knows which of its members have been read, so that none of the others is passed over in silence.
class Options {
  public:
    explicit Options(const Json& json) : json_(json) {}

    const Json* find(const std::string& key) {
        read_.insert(key);
        return json_.find(key);
    }
    const Json& at(const std::string& key) { return find(key) != nullptr ? *find(key) : json_.at(key); }
    // To some options, null means something else than being left out does.
    bool is_null(const std::string& key) const {
        const auto is_it = [&](const Json& member) { return member.key() == key && member.is_null(); };
        return std::any_of(json_.members().begin(), json_.members().end(), is_it);
    }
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

// A beta or an mscale of 0 is as if it were absent.
void read_yarn(Options& rope, RopeScaling& scaling) {
    const float slow = rope.real("beta_slow", 0), fast = rope.real("beta_fast", 0);
    scaling.low_freq_factor = slow != 0 ? slow : kYarnLowTurns;
    scaling.high_freq_factor = fast != 0 ? fast : kYarnHighTurns;
    scaling.truncate = !rope.is_null("truncate") && rope.flag("truncate", true);
    const float strength = rope.real("mscale", 0), divisor_strength = rope.real("mscale_all_dim", 0);
    if (const Json* given = rope.find("attention_factor")) {
        scaling.attention_factor = static_cast<float>(given->number());
        if (scaling.attention_factor <= 0) given->refuse("it must be above 0");
        if (scaling.factor == 1.0f && scaling.attention_factor != 1.0f) given->refuse("it needs a factor other than 1");
    } else if (strength != 0 && divisor_strength != 0) {
        scaling.attention_factor = static_cast<float>(yarn_attention_factor(scaling.factor, strength) /
                                                      yarn_attention_factor(scaling.factor, divisor_strength));
    }
}

// `rope` is the object within config.json, and `options` the whole.
RopeScaling read_rope_scaling(Options& rope, Options& options, int context) {
    for (const char* key : {"rope_type", "type"}) rope.require_one_of(key, {"default", "llama3", "linear", "yarn"});
    const Json* named = rope.find("rope_type") != nullptr ? rope.find("rope_type") : rope.find("type");
    const std::string type = named != nullptr ? named->string() : "default";
    const auto needed = [&](const char* key) { return static_cast<float>(rope.at(key).number()); };
    RopeScaling scaling;
    if (type == "default") return scaling;
    if (type == "linear") {
        scaling.type = RopeType::Linear;
        scaling.factor = needed("factor");
        return scaling;
    }
    const char* original = "original_max_position_embeddings";
    scaling.original_seq_len = options.size(original, rope.size(original, context));
    if (type == "llama3") {
        scaling.factor = needed("factor");
        scaling.low_freq_factor = needed("low_freq_factor");
        scaling.high_freq_factor = needed("high_freq_factor");
        return scaling;
    }
    scaling.type = RopeType::Yarn;
    const float extension = static_cast<float>(context) / static_cast<float>(scaling.original_seq_len);
    scaling.factor = rope.is_null("factor") ? extension : needed("factor");
    read_yarn(rope, scaling);
    return scaling;
}

// transformers 4 has rope_theta beside rope_scaling; 5 has both within rope_parameters, but lets rope_scaling win.
void read_rope(Options& options, const HfClass& of, ModelConfig& config) {
    config.positions = Positions::Rope;
    config.rope_theta = options.real("rope_theta", of.rope_theta);
    require_whole_rotation(options);
    const Json *older = options.find("rope_scaling"), *newer = options.find("rope_parameters");
    if (older != nullptr && newer != nullptr && older->dump() != newer->dump()) {
        older->refuse("it disagrees with rope_parameters; keep one of the two");
    }
    if (older == nullptr && newer == nullptr) return;

    Options rope(older != nullptr ? *older : *newer);
    config.rope_theta = rope.real("rope_theta", config.rope_theta);
    require_whole_rotation(rope);
    config.rope_scaling = read_rope_scaling(rope, options, config.max_seq_len);
    rope.pass_over_leftovers();
}

// ---- What differs from layer to layer. Files list every layer, and our fields give a period.

// validate_config refuses a deeper model. This bounds the work until it does.
int listed_layers(const ModelConfig& config) { return std::min(config.num_layers, 1 << 10); }

template <class OfLayer>
Json layer_list(const ModelConfig& config, OfLayer of_layer) {
    Json list = Json::array();
    for (int l = 0; l < listed_layers(config); l++) list.push(of_layer(l));
    return list;
}

const char* layer_type(bool has_window) { return has_window ? "sliding_attention" : "full_attention"; }

Json layer_types(const ModelConfig& config) {
    return layer_list(config, [&](int l) { return layer_type(config.window_of(l) != kNoWindow); });
}

// In spite of its name, 1 is a layer that has RoPE.
Json no_rope_layers(const ModelConfig& config) {
    return layer_list(config, [&](int l) { return config.skips_rope(l) ? 0 : 1; });
}

// Gives the field the least value for which `list_of` the config is `list`. False if there is none.
bool find_period(ModelConfig& config, int ModelConfig::*field, Json (*list_of)(const ModelConfig&), const Json& list) {
    const std::string wanted = list.dump();
    for (config.*field = 0; config.*field <= listed_layers(config); (config.*field)++) {
        if (list_of(config).dump() == wanted) return true;
    }
    return false;
}

void read_layers_without_rope(Options& options, ModelConfig& config) {
    const int interval = options.size("no_rope_layer_interval", 4);
    const Json* listed = options.find("no_rope_layers");
    if (listed == nullptr) {
        config.no_rope_every = interval <= config.num_layers ? interval : 0;
        return;
    }
    const std::vector<Json>& flags = listed->elements();
    if (flags.size() < static_cast<size_t>(config.num_layers)) listed->refuse("it needs a value for each layer");
    const Json list = layer_list(config, [&](int l) { return flags[l].integer(0, 1); });
    if (!find_period(config, &ModelConfig::no_rope_every, no_rope_layers, list)) {
        listed->refuse("llmx implements only a 0 in every Nth place");
    }
}

// Of Mistral, Qwen3 and SmolLM3. Each has its own rule for the layers that have the window where no list says.
void read_windows(Options& options, const HfClass& of, ModelConfig& config) {
    const bool mistral = of.architecture == HfArchitecture::Mistral, qwen3 = of.architecture == HfArchitecture::Qwen3;
    const int window =
        options.is_null("sliding_window") ? 0 : options.size("sliding_window", mistral || qwen3 ? 4096 : 0);
    if (window == 0 || !(mistral || options.flag("use_sliding_window", false))) {
        options.find("use_sliding_window");
        return options.require_one_of("layer_types", {"full_attention"});
    }
    const Json *listed = options.find("layer_types"), *full_layers = options.find("max_window_layers");
    const Json types = listed != nullptr ? *listed : layer_list(config, [&](int l) {
        return layer_type(qwen3 ? l >= (full_layers ? full_layers->integer() : 28) : mistral || config.skips_rope(l));
    });
    if (types.dump() == layer_types(config).dump()) return;  // no layer has it
    config.window = window;
    if (find_period(config, &ModelConfig::full_attention_every, layer_types, types)) return;
    (listed != nullptr ? *listed : options.at("use_sliding_window"))
        .refuse("with a window, llmx implements full attention only in the last layer and every Nth before it");
}

void read_llama_sizes(Options& options, const HfClass& of, ModelConfig& config) {
    config.vocab_size = options.size("vocab_size", of.vocab_size);
    config.max_seq_len = options.size("max_position_embeddings", of.context);
    config.num_layers = options.size("num_hidden_layers", of.layers);
    config.channels = options.size("hidden_size", of.channels);
    config.num_heads = options.size("num_attention_heads", of.heads);
    const bool ungrouped = of.kv_heads == 0 || options.is_null("num_key_value_heads");
    config.num_kv_heads = options.size("num_key_value_heads", ungrouped ? config.num_heads : of.kv_heads);
    const bool qwen3 = of.architecture == HfArchitecture::Qwen3;
    config.head_size = options.size("head_dim", qwen3 ? 128 : config.channels / config.num_heads);
    config.hidden = options.size("intermediate_size", of.hidden);
}

// Qwen2 always has the bias of Q, K and V and no other, and Mistral has none.
bool has_attention_bias_key(HfArchitecture architecture) {
    return architecture != HfArchitecture::Qwen2 && architecture != HfArchitecture::Mistral;
}
bool has_mlp_bias_key(HfArchitecture architecture) {
    return architecture == HfArchitecture::Llama || architecture == HfArchitecture::SmolLm3;
}

ModelConfig read_llama_family(Options& options, const HfClass& of) {
    const auto is = [&](HfArchitecture architecture) { return of.architecture == architecture; };
    const bool apertus = is(HfArchitecture::Apertus);
    if (apertus) options.at("hidden_act");  // its default is xIELU
    options.require_one_of("hidden_act",
                           apertus ? std::vector<std::string>{"relu2"} : std::vector<std::string>{"silu", "swish"});
    ModelConfig config;
    read_llama_sizes(options, of, config);
    config.norm = {NormKind::Rms, options.real("rms_norm_eps", apertus ? 1e-5f : 1e-6f)};
    config.activation = apertus ? Activation::Relu2 : Activation::SwiGlu;
    config.tied_head = options.flag("tie_word_embeddings", is(HfArchitecture::SmolLm3));
    if (apertus || is(HfArchitecture::Qwen3)) config.qk_norm = QkNorm::Learned;
    config.attproj_bias = has_attention_bias_key(of.architecture) && options.flag("attention_bias", false);
    config.qkv_bias = config.attproj_bias || is(HfArchitecture::Qwen2);
    config.mlp_bias = has_mlp_bias_key(of.architecture) && options.flag("mlp_bias", false);

    if (apertus && !options.find("rope_scaling")) options.at("rope_parameters");  // its default is a scaled RoPE
    read_rope(options, of, config);
    if (is(HfArchitecture::SmolLm3)) read_layers_without_rope(options, config);
    if (is(HfArchitecture::Mistral) || is(HfArchitecture::Qwen3) || is(HfArchitecture::SmolLm3)) {
        read_windows(options, of, config);
        return config;
    }
    options.require_one_of("layer_types", {"full_attention"});
    if (is(HfArchitecture::Qwen2)) options.find("sliding_window");  // unused without use_sliding_window
    if (is(HfArchitecture::Llama) && options.size("sliding_window", config.max_seq_len) < config.max_seq_len &&
        !is_waived("sliding_window")) {
        options.at("sliding_window").refuse("Llama has no window. The model_type mistral has one");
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

Json rope_scaling_options(const RopeScaling& scaling) {
    Json json = Json::object()
                    .set("rope_type", config_field("rope_type").text(static_cast<int>(scaling.type)))
                    .set("factor", scaling.factor);
    switch (scaling.type) {
        case RopeType::Linear: return json;
        case RopeType::Llama3:
            json.set("low_freq_factor", scaling.low_freq_factor).set("high_freq_factor", scaling.high_freq_factor);
            break;
        case RopeType::Yarn:
            json.set("beta_slow", scaling.low_freq_factor).set("beta_fast", scaling.high_freq_factor);
            if (scaling.attention_factor > 0) json.set("attention_factor", scaling.attention_factor);
            if (!scaling.truncate) json.set("truncate", false);
    }
    return json.set("original_max_position_embeddings", scaling.original_seq_len);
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
    if (has_attention_bias_key(of.architecture)) json.set("attention_bias", config.qkv_bias);
    if (has_mlp_bias_key(of.architecture)) json.set("mlp_bias", config.mlp_bias);
    const bool smollm3 = of.architecture == HfArchitecture::SmolLm3;
    if (smollm3) json.set("no_rope_layers", no_rope_layers(config));
    if (smollm3 && config.no_rope_every > 0) json.set("no_rope_layer_interval", config.no_rope_every);
    if ((smollm3 || of.architecture == HfArchitecture::Qwen3) && config.window > 0) {
        json.set("use_sliding_window", true)
            .set("sliding_window", config.window)
            .set("layer_types", layer_types(config));
    }
    if (of.architecture == HfArchitecture::Mistral)
        json.set("sliding_window", config.window > 0 ? Json(config.window) : Json());
    if (apertus)
        json.set("rope_scaling", Json::object().set("rope_type", "default").set("rope_theta", config.rope_theta));
    if (config.rope_scaling.factor != 1.0f) json.set("rope_scaling", rope_scaling_options(config.rope_scaling));
    return json;
}

// Checks the options, but not that the sizes agree.
ModelConfig read_config(const Json& json) {
    Options options(json);
    options.require_one_of("model_type", {"gpt2", "llama", "qwen2", "qwen3", "apertus", "mistral", "smollm3"});
    require_language_model(options);
    options.require("is_causal", true);
    for (const char* key :
         {"add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "rope_interleaved", "use_mrope"}) {
        options.require(key, false);
    }
    const std::string& type = options.at("model_type").string();
    if (type != "qwen3" && type != "smollm3") options.require("use_sliding_window", false);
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
    if (config.full_attention_every == 1) config.window = config.full_attention_every = 0;  // no layer has it
    if (config.no_rope_every > config.num_layers) config.no_rope_every = 0;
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
