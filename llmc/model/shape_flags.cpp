#include "llmc/model/shape_flags.h"

#include "llmc/base/error.h"
#include "llmc/model/position_tables.h"

namespace llmc {
namespace {

using Type = ConfigField::Type;

std::string alternatives(const std::vector<std::string>& words) {
    std::string text;
    for (const std::string& word : words) text += (text.empty() ? "" : "|") + word;
    return text;
}

std::vector<std::string> words_of(const ConfigField& field) {
    std::vector<std::string> words;
    for (const ConfigField::Choice& choice : field.choices) words.emplace_back(choice.word);
    return words;
}

std::string placeholder_of(const ConfigField& field) {
    switch (field.type) {
        case Type::Integer: return "N";
        case Type::Real: return "X";
        case Type::Boolean: return "0|1";
        case Type::Choice: break;
    }
    return alternatives(words_of(field));
}

// The upper limits are left to validate_config, since some depend on other fields.
double parse_field(const ConfigField& field, const std::string& flag, const std::string& text) {
    switch (field.type) {
        case Type::Integer: return static_cast<double>(parse_integer(flag, text, std::lround(field.min), INT32_MAX));
        case Type::Real: return static_cast<float>(parse_real(flag, text, field.min > 0 ? 1e-30 : 0, 1e30));
        case Type::Boolean: return parse_boolean(flag, text);
        case Type::Choice: break;
    }
    return static_cast<double>(parse_choice(flag, text, words_of(field)));
}

// Gives a stretched RoPE the usual values of what the flags left out, and refuses a flag that would change nothing.
void complete_rope(ModelConfig& config, const ShapeFlags& shape) {
    RopeScaling& scaling = config.rope_scaling;
    if (scaling.type == RopeType::Yarn) scaling.high_freq_factor = kYarnHighTurns;
    if (shape.has("rope_factor") && !shape.has("rope_original_seq_len") && scaling.type != RopeType::Linear) {
        const double context = std::round(config.max_seq_len / double{scaling.factor});
        scaling.original_seq_len = static_cast<int>(std::clamp<double>(context, 1, std::max(config.max_seq_len, 1)));
    }
    for (const auto& [key, needs] : {std::pair{"rope_theta", "--positions rope"},
                                     {"no_rope_every", "--positions rope"},
                                     {"rope_factor", "--positions rope"},
                                     {"rope_type", "--rope-factor"},
                                     {"rope_original_seq_len", "--rope-factor, and --rope-type llama3 or yarn"},
                                     {"rope_attention_factor", "--rope-factor and --rope-type yarn"}}) {
        if (shape.has(key) && !config_field(key).applies(config)) fail("%s needs %s", config_field(key).flag, needs);
    }
}

}  // namespace

void declare_shape_flags(CommandLine& flags, ShapeFlags& shape) {
    const auto note = [&shape](const std::string& flag) {
        if (shape.first_given.empty()) shape.first_given = flag;
    };
    std::vector<std::string> names;
    for (const Preset& preset : presets()) names.emplace_back(preset.name);
    flags.section("The shape of a new model, as changes to the descriptor in -e, or to d12");
    flags.custom("--arch", alternatives(names), "modern learns fastest of those that export; speedrun is faster still",
                 "", [&shape, names, note](const auto& flag, const auto& value) {
                     shape.preset = &presets()[parse_choice(flag, value, names)];
                     note(flag);
                 });
    for (const ConfigField& field : config_fields()) {
        if (field.flag == nullptr) continue;
        flags.custom(field.flag, placeholder_of(field), field.help, "",
                     [&shape, &field, note](const auto& flag, const auto& value) {
                         shape.fields[field.key] = parse_field(field, flag, value);
                         note(flag);
                     });
    }
}

ModelConfig apply_shape_flags(const ModelConfig& base, const ShapeFlags& shape) {
    ModelConfig config = shape.preset ? with_preset(base, *shape.preset) : base;
    if (shape.has("mlp_bias")) config.qkv_bias = config.attproj_bias = shape.fields.at("mlp_bias") != 0;  // --bias
    set_fields(config, shape.fields);

    const int C = config.channels;
    if (!shape.has("num_heads") && (shape.has("channels") || shape.has("head_size"))) {
        const int HS = shape.size_or("head_size", usual_head_size(C, shape.preset ? *shape.preset : presets()[0]));
        if (C % HS != 0) fail("%d channels are no whole number of heads of %d; give --heads", C, HS);
        config.num_heads = C / HS;
    }
    config.num_kv_heads = shape.size_or("num_kv_heads", config.num_heads);
    config.head_size = shape.size_or("head_size", C % config.num_heads == 0 ? C / config.num_heads : 0);
    config.hidden = shape.size_or("hidden", usual_hidden_width(C, config.activation));
    config.padded_vocab_size = padded_vocabulary(config.vocab_size);
    complete_rope(config, shape);
    if (shape.has("full_attention_every") && config.window == 0) fail("--full-attention-every needs --window");
    if (shape.has("document_token") && !config.document_masks) fail("--document-token needs --document-masks 1");
    validate_config(config, "the shape flags");
    return config;
}

const char* contradicted_flag(ShapeFlags shape, const std::string& descriptor, const ModelConfig& config) {
    if (!descriptor.empty()) {
        const ModelConfig named = config_from_descriptor(descriptor);
        shape.fields.insert({{"num_layers", named.num_layers}, {"channels", named.channels}});
        if (shape.preset == nullptr) shape.preset = &preset_of_descriptor(descriptor);
    }
    for (const auto& [key, value] : shape.fields) {
        if (config_field(key).get(config) != value) return config_field(key).flag;
    }
    // The run's other flags may have changed any of a preset's values, so only its signature is compared.
    if (shape.preset == nullptr || shape.has(shape.preset->signature)) return nullptr;
    const ConfigField& signature = config_field(shape.preset->signature);
    return signature.get(with_preset(config, *shape.preset)) == signature.get(config) ? nullptr : "--arch";
}

}  // namespace llmc
