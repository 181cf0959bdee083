#include "llmc/model/config_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "llmc/base/error.h"
#include "llmc/io/json.h"
#include "llmc/model/position_tables.h"

namespace llmc {
namespace {

using Type = ConfigField::Type;

// Raise it only for a change that an older reader would misread. It refuses keys and words that it does not know.
constexpr int kVersion = 1;

// Far above any published model, and low enough that no product of sizes overflows.
constexpr int kMaxPositions = 1 << 24, kMaxVocabulary = 1 << 24, kMaxLayers = 1 << 10;
constexpr int kMaxChannels = 1 << 16, kMaxHidden = 1 << 19;

// ---- The words of each enumeration. Past its last value they are null.

ConfigField::Choice choice_of(NormKind kind) {
    switch (kind) {
        case NormKind::Layer: return {"layer", "LayerNorm"};
        case NormKind::Rms: return {"rms", "RMSNorm"};
    }
    return {};
}

ConfigField::Choice choice_of(Activation activation) {
    switch (activation) {
        case Activation::Gelu: return {"gelu", "GELU"};
        case Activation::SwiGlu: return {"swiglu", "SwiGLU"};
        case Activation::Relu2: return {"relu2", "squared ReLU"};
    }
    return {};
}

ConfigField::Choice choice_of(Positions positions) {
    switch (positions) {
        case Positions::Learned: return {"learned", "learned positions"};
        case Positions::Rope: return {"rope", "RoPE"};
        case Positions::Alibi: return {"alibi", "ALiBi positions"};
    }
    return {};
}

ConfigField::Choice choice_of(RopeType type) {
    switch (type) {
        case RopeType::Llama3: return {"llama3", "Llama 3's scaling of RoPE"};
        case RopeType::Linear: return {"linear", "linear scaling of RoPE"};
        case RopeType::Yarn: return {"yarn", "YaRN"};
    }
    return {};
}

ConfigField::Choice choice_of(QkNorm norm) {
    switch (norm) {
        case QkNorm::None: return {"none", "attention without QK-norm"};
        case QkNorm::Fixed: return {"fixed", "QK-norm"};
        case QkNorm::Learned: return {"learned", "QK-norm with learned gains"};
    }
    return {};
}

// ---- Rows

struct Row {
    ConfigField field;

    Row& range(double min, double max) { return field.min = min, field.max = max, *this; }
    Row& positive() { return range(std::numeric_limits<float>::denorm_min(), std::numeric_limits<float>::max()); }
    Row& flag(const char* name, const char* help) { return field.flag = name, field.help = help, *this; }
    Row& means(const char* meaning) { return field.meaning = meaning, *this; }
    Row& when_absent(double value) { return field.when_absent = value, *this; }
    Row& only_if(bool (*applies)(const ModelConfig&)) { return field.applies = applies, *this; }
};

template <class Value>
Row make_row(const char* key, double (*get)(const ModelConfig&), void (*set)(ModelConfig&, double)) {
    Row row{{key, Type::Integer, get, set}};
    if (std::is_same_v<Value, float>) row.field.type = Type::Real;
    if (std::is_same_v<Value, bool>) row.field.type = Type::Boolean;
    if constexpr (std::is_enum_v<Value>) {
        row.field.type = Type::Choice;
        for (int i = 0; choice_of(Value{i}).word; i++) row.field.choices.push_back(choice_of(Value{i}));
        row.field.max = static_cast<double>(row.field.choices.size()) - 1;
    }
    return row;
}

#define FIELD(key, member)                                                       \
    make_row<decltype(ModelConfig{}.member)>(                                    \
        key, [](const ModelConfig& c) { return static_cast<double>(c.member); }, \
        [](ModelConfig& c, double value) { c.member = static_cast<decltype(c.member)>(value); })

bool has_rope(const ModelConfig& config) { return config.positions == Positions::Rope; }
bool scales_rope(const ModelConfig& config) { return has_rope(config) && config.rope_scaling.factor != 1.0f; }
bool blends_rope(const ModelConfig& config) {
    return scales_rope(config) && config.rope_scaling.type != RopeType::Linear;
}
bool has_yarn(const ModelConfig& config) { return scales_rope(config) && config.rope_scaling.type == RopeType::Yarn; }
bool has_window(const ModelConfig& config) { return config.window > 0; }
bool masks_documents(const ModelConfig& config) { return config.document_masks; }

// How many scalars initialise a struct, those of its inner structs included.
struct AnyScalar {
    template <class T, class = std::enable_if_t<std::is_scalar_v<T>>>
    operator T() const;
};
template <class Struct, class... Scalars>
constexpr size_t count_scalars(long) {
    return sizeof...(Scalars);
}
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"  // every try but the last is short on purpose
#pragma GCC diagnostic ignored "-Wmissing-braces"
template <class Struct, class... Scalars>
constexpr auto count_scalars(int) -> decltype(Struct{Scalars{}..., AnyScalar{}}, size_t{}) {
    return count_scalars<Struct, Scalars..., AnyScalar>(0);
}
#pragma GCC diagnostic pop

std::vector<ConfigField> make_table() {
    // Files hold the fields in this order.
    const Row rows[] = {
        FIELD("max_seq_len", max_seq_len).range(1, kMaxPositions).flag("--context", "longest sequence"),
        FIELD("vocab_size", vocab_size)
            .range(1, kMaxVocabulary)
            .flag("--vocab-size", "token ids [the tokenizer's, or 50257]"),
        FIELD("padded_vocab_size", padded_vocab_size).range(1, kMaxVocabulary),
        FIELD("num_layers", num_layers).range(1, kMaxLayers).flag("--layers", "blocks"),
        FIELD("channels", channels).range(1, kMaxChannels).flag("--channels", "width of the residual stream"),
        FIELD("num_heads", num_heads).range(1, kMaxChannels).flag("--heads", "query heads [channels / 64]"),
        FIELD("num_kv_heads", num_kv_heads)
            .range(1, kMaxChannels)
            .flag("--kv-heads", "key and value heads (GQA), a divisor of the heads [heads]")
            .means("grouped-query attention"),
        FIELD("head_size", head_size)
            .range(1, kMaxChannels)
            .flag("--head-size", "width of a head [channels / heads]")
            .means("a head size other than channels / heads"),
        FIELD("hidden", hidden)
            .range(1, kMaxHidden)
            .flag("--hidden", "width of the MLP [4 x channels; 8/3 x for SwiGLU]")
            .means("an MLP width other than 4 x channels"),
        FIELD("norm", norm.kind).flag("--norm", "kind of norm"),
        FIELD("norm_eps", norm.eps)
            .positive()
            .flag("--norm-eps", "its epsilon [1e-5]")
            .means("a LayerNorm epsilon other than 1e-5"),
        FIELD("activation", activation).flag("--mlp", "the MLP's activation"),
        FIELD("positions", positions).flag("--positions", "how positions are told apart"),
        FIELD("rope_theta", rope_theta).positive().flag("--rope-theta", "RoPE's base [10000]").only_if(has_rope),
        FIELD("rope_factor", rope_scaling.factor)
            .positive()
            .flag("--rope-factor", "how many times RoPE is stretched [1]")
            .means("a scaled RoPE")
            .only_if(has_rope),
        FIELD("rope_low_freq_factor", rope_scaling.low_freq_factor).positive().only_if(blends_rope),
        FIELD("rope_high_freq_factor", rope_scaling.high_freq_factor).positive().only_if(blends_rope),
        FIELD("rope_original_seq_len", rope_scaling.original_seq_len)
            .range(1, kMaxPositions)
            .flag("--rope-original-context", "the context that is stretched [context / factor]")
            .only_if(blends_rope),
        FIELD("rope_type", rope_scaling.type)
            .flag("--rope-type", "how it is stretched [llama3]")
            .only_if(scales_rope)
            .when_absent(0),
        FIELD("rope_attention_factor", rope_scaling.attention_factor)
            .range(0, 1e4)
            .flag("--rope-attention-factor", "YaRN multiplies queries and keys by X; 0: by 1 + ln(factor) / 10")
            .only_if(has_yarn)
            .when_absent(0),
        FIELD("rope_truncate", rope_scaling.truncate).only_if(has_yarn).when_absent(1),
        FIELD("qkv_bias", qkv_bias)
            .flag("--qkv-bias", "biases of Q, K and V alone, whatever --bias says")
            .means("a layer without its bias"),
        FIELD("attproj_bias", attproj_bias).means("a layer without its bias"),
        FIELD("mlp_bias", mlp_bias).flag("--bias", "biases in the linear layers").means("a layer without its bias"),
        FIELD("tied_head", tied_head)
            .flag("--tied-head", "the output layer is the token embedding [1]")
            .means("an untied head"),
        FIELD("qk_norm", qk_norm).flag("--qk-norm", "RMSNorm on each query and key head, and its gain").when_absent(0),
        FIELD("embedding_norm", embedding_norm)
            .flag("--embedding-norm", "RMSNorm on the embeddings")
            .means("a normalised embedding")
            .when_absent(0),
        FIELD("logit_cap", logit_cap)
            .range(0, 1e4)
            .flag("--logit-cap", "logits become X tanh(logit / X); 0: no cap")
            .means("a logit cap")
            .when_absent(0),
        FIELD("window", window)
            .range(0, kMaxPositions)
            .flag("--window", "sliding window: the tokens that attention sees; 0: all")
            .means("a sliding window")
            .when_absent(0),
        FIELD("full_attention_every", full_attention_every)
            .range(0, kMaxLayers)
            .flag("--full-attention-every", "the last layer and every Nth before it have no window; 0: all have it")
            .means("layers without the window")
            .only_if(has_window)
            .when_absent(0),
        FIELD("document_masks", document_masks)
            .flag("--document-masks", "attention stays within a document")
            .means("document masks")
            .when_absent(0),
        FIELD("document_token", document_token)
            .range(0, kMaxVocabulary)
            .flag("--document-token", "the id that opens a document [the tokenizer's]")
            .only_if(masks_documents)
            .when_absent(0),
        FIELD("key_shift", key_shift)
            .flag("--key-shift",
                  "RoPE turns half of a head; in one layer of four, a key's other half is the last token's")
            .means("shifted keys")
            .when_absent(0),
        FIELD("value_embeddings", value_embeddings)
            .range(0, kMaxLayers)
            .flag("--value-embeddings", "tables of token embeddings that are added to the values of alternate layers")
            .means("value embeddings")
            .when_absent(0),
        FIELD("no_rope_every", no_rope_every)
            .range(0, kMaxLayers)
            .flag("--no-rope-every", "every Nth layer has no RoPE; 0: all have it")
            .means("layers without RoPE")
            .only_if(has_rope)
            .when_absent(0),
    };
    static_assert(sizeof rows / sizeof *rows == count_scalars<ModelConfig>(0), "each field of ModelConfig needs a row");
    std::vector<ConfigField> table;
    for (const Row& row : rows) table.push_back(row.field);
    return table;
}

#undef FIELD

Json field_to_json(const ConfigField& field, double value) {
    switch (field.type) {
        case Type::Integer: return static_cast<int>(value);
        case Type::Real: return static_cast<float>(value);
        case Type::Boolean: return value != 0;
        case Type::Choice: break;
    }
    return field.text(value);
}

double field_from_json(const ConfigField& field, const Json& value) {
    switch (field.type) {
        case Type::Integer: return static_cast<double>(value.integer(0, INT32_MAX));
        case Type::Real: return value.number();
        case Type::Boolean: return value.boolean();
        case Type::Choice: break;
    }
    for (size_t i = 0; i < field.choices.size(); i++) {
        if (value.string() == field.choices[i].word) return static_cast<double>(i);
    }
    value.refuse("this version of llmx does not know that choice");
}

void check_range(const char* where, const char* key, double value, double min, double max) {
    if (value >= min && value <= max) return;
    if (min > 0 && min < 1) fail("%s: %s is %g; it must be above 0", where, key, value);
    fail("%s: %s is %.10g; it must be from %.10g to %.10g", where, key, value, min, max);
}

}  // namespace

std::string ConfigField::text(double value) const {
    if (type == Type::Choice) return choices.at(static_cast<size_t>(value)).word;
    return format(type == Type::Real ? "%g" : "%.0f", value);
}

const std::vector<ConfigField>& config_fields() {
    static const std::vector<ConfigField> table = make_table();
    return table;
}

const ConfigField& config_field(const std::string& key) {
    for (const ConfigField& field : config_fields()) {
        if (key == field.key) return field;
    }
    throw std::logic_error("ModelConfig has no field " + key);
}

void set_fields(ModelConfig& config, const FieldValues& values) {
    for (const auto& [key, value] : values) config_field(key).set(config, value);
}

void validate_config(const ModelConfig& config, const std::string& source) {
    const char* where = source.c_str();
    for (const ConfigField& field : config_fields()) {
        // A head size of 0 is what gpt2_config leaves where the heads do not divide the width.
        if (&field == &config_field("head_size") && config.head_size == 0 && config.channels % config.num_heads != 0) {
            fail("%s: num_heads (%d) must divide channels (%d)", where, config.num_heads, config.channels);
        }
        if (field.applies(config)) check_range(where, field.key, field.get(config), field.min, field.max);
    }
    // What ties one field to another.
    check_range(where, "padded_vocab_size", config.padded_vocab_size, config.vocab_size, kMaxVocabulary);
    const int widest_head = kMaxChannels / config.num_heads;
    check_range(where, "head_size", config.head_size, 1, widest_head);
    if (config.num_heads % config.num_kv_heads != 0) {
        fail("%s: num_kv_heads (%d) must divide num_heads (%d)", where, config.num_kv_heads, config.num_heads);
    }
    if (has_rope(config) && config.head_size % 2 != 0) {
        fail("%s: head_size is %d; RoPE needs an even one", where, config.head_size);
    }
    if (config.qk_norm != QkNorm::None && config.head_size % 2 != 0) {
        fail("%s: head_size is %d; QK-norm needs an even one", where, config.head_size);
    }
    if (config.key_shift && config.head_size % 4 != 0) {
        fail("%s: head_size is %d; key shift needs a multiple of 4", where, config.head_size);
    }
    if (config.document_masks) check_range(where, "document_token", config.document_token, 0, config.vocab_size - 1);
    if (blends_rope(config) && config.rope_scaling.high_freq_factor <= config.rope_scaling.low_freq_factor) {
        fail("%s: RoPE scaling's %s", where,
             has_yarn(config) ? "beta_fast must be above its beta_slow"
                              : "high_freq_factor must be above its low_freq_factor");
    }
    if (has_yarn(config) && config.rope_theta <= 1) {
        fail("%s: rope_theta is %g; YaRN needs one above 1", where, config.rope_theta);
    }
    // Its backward pass finds the normed head again by turning it back, which needs a RoPE that keeps lengths.
    if (config.qk_norm == QkNorm::Fixed && rope_magnitude(config) != 1) {
        fail(
            "%s: YaRN's attention factor does not go with qk_norm fixed; give --qk-norm learned or "
            "--rope-attention-factor 1",
            where);
    }
}

std::string config_to_json(const ModelConfig& config) {
    Json json = Json::object().set("version", kVersion);
    for (const ConfigField& field : config_fields()) {
        if (field.get(config) != field.when_absent) json.set(field.key, field_to_json(field, field.get(config)));
    }
    return json.dump();
}

ModelConfig config_from_json(const std::string& text, const std::string& where) {
    const Json json = Json::parse(text, where);
    if (json.at("version").integer(1) > kVersion) {
        json.at("version").refuse("a later llmx wrote this; upgrade to open it");
    }
    const std::vector<ConfigField>& fields = config_fields();
    ModelConfig config;
    for (const ConfigField& field : fields) {
        const bool predates = field.when_absent && json.find(field.key) == nullptr;
        field.set(config, predates ? *field.when_absent : field_from_json(field, json.at(field.key)));
    }
    for (const Json& member : json.members()) {
        const auto is_member = [&](const ConfigField& field) { return member.key() == field.key; };
        if (member.key() == "version" || std::any_of(fields.begin(), fields.end(), is_member)) continue;
        member.refuse("this version of llmx does not know that option");
    }
    validate_config(config, where);
    return config;
}

std::string inexpressible_part(const ModelConfig& config, const ModelConfig& expressible) {
    // The kind of network explains more than a size that follows from it, as SwiGLU's hidden width does.
    for (const bool choices : {true, false}) {
        for (const ConfigField& field : config_fields()) {
            const double value = field.get(config);
            if ((field.type == Type::Choice) != choices || !field.applies(config)) continue;
            if (value == field.get(expressible)) continue;
            const char* meaning = choices ? field.choices.at(static_cast<size_t>(value)).meaning : field.meaning;
            return format("%s (%s is %s)", meaning ? meaning : "this model", field.key, field.text(value).c_str());
        }
    }
    return "";
}

ModelConfig with_fields(ModelConfig to, const ModelConfig& from, const std::vector<std::string>& keys) {
    for (const std::string& key : keys) {
        const size_t equals = key.find('=');
        const ConfigField& field = config_field(key.substr(0, equals));
        const double value = field.get(from);
        if (equals == std::string::npos || key.substr(equals + 1) == field.text(value)) field.set(to, value);
    }
    return to;
}

}  // namespace llmc
