#include "llmc/formats/native_model.h"

#include <algorithm>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/float_io.h"
#include "llmc/io/json.h"
#include "llmc/io/utf8_stream.h"
#include "llmc/model/config.h"

namespace llmc {
namespace {

// Every name in this file is stored on users' disks: add to them under a new version, and never change one.
constexpr int kVersion = 1;
constexpr const char* kConfigKey = "llmx.config";
constexpr const char* kTensorNames[] = {"wte",      "wpe",      "ln1w", "ln1b", "qkvw", "qkvb",
                                        "attprojw", "attprojb", "ln2w", "ln2b", "fcw",  "fcb",
                                        "fcprojw",  "fcprojb",  "lnfw", "lnfb", "headw"};
static_assert(std::size(kTensorNames) == NUM_TENSORS);

template <class Choice>
using Words = std::vector<std::pair<const char*, Choice>>;

Words<NormKind> words_for(NormKind) { return {{"layer", NormKind::Layer}, {"rms", NormKind::Rms}}; }
Words<Activation> words_for(Activation) { return {{"gelu", Activation::Gelu}, {"swiglu", Activation::SwiGlu}}; }
Words<Positions> words_for(Positions) {
    return {{"learned", Positions::Learned}, {"rope", Positions::Rope}, {"alibi", Positions::Alibi}};
}

template <class Config, class Visit>
void for_each_field(Config& config, Visit visit) {
    visit("max_seq_len", config.max_seq_len);
    visit("vocab_size", config.vocab_size);
    visit("padded_vocab_size", config.padded_vocab_size);
    visit("num_layers", config.num_layers);
    visit("channels", config.channels);
    visit("num_heads", config.num_heads);
    visit("num_kv_heads", config.num_kv_heads);
    visit("head_size", config.head_size);
    visit("hidden", config.hidden);
    visit("norm", config.norm.kind);
    visit("norm_eps", config.norm.eps);
    visit("activation", config.activation);
    visit("positions", config.positions);
    visit("rope_theta", config.rope_theta);
    visit("rope_factor", config.rope_scaling.factor);
    visit("rope_low_freq_factor", config.rope_scaling.low_freq_factor);
    visit("rope_high_freq_factor", config.rope_scaling.high_freq_factor);
    visit("rope_original_seq_len", config.rope_scaling.original_seq_len);
    visit("qkv_bias", config.qkv_bias);
    visit("attproj_bias", config.attproj_bias);
    visit("mlp_bias", config.mlp_bias);
    visit("tied_head", config.tied_head);
}

template <class Field>
Json field_to_json(Field field) {
    if constexpr (std::is_enum_v<Field>) {
        const auto words = words_for(field);
        return std::find_if(words.begin(), words.end(), [&](const auto& word) { return word.second == field; })->first;
    } else {
        return field;
    }
}

void read_field(const Json& value, bool& field) { field = value.boolean(); }
void read_field(const Json& value, int& field) { field = static_cast<int>(value.integer(0, INT32_MAX)); }
void read_field(const Json& value, float& field) { field = static_cast<float>(value.number()); }
template <class Choice>
void read_field(const Json& value, Choice& field) {
    for (const auto& [word, choice] : words_for(field)) {
        if (value.string() != word) continue;
        field = choice;
        return;
    }
    value.refuse("this version of llmx does not know that choice");
}

std::vector<NamedShape> stored_tensors(const TensorTable& table) {
    std::vector<NamedShape> tensors;
    for (int id = 0; id < NUM_TENSORS; id++) {
        const TensorSpec& spec = table[id];
        if (spec.layers > 0) tensors.push_back({kTensorNames[id], {spec.layers, spec.rows, spec.cols}});
    }
    return tensors;
}

}  // namespace

std::string config_to_json(const ModelConfig& config) {
    Json json = Json::object().set("version", kVersion);
    for_each_field(config, [&](const char* name, auto field) { json.set(name, field_to_json(field)); });
    return json.dump();
}

ModelConfig config_from_json(const std::string& text, const std::string& where) {
    const Json json = Json::parse(text, where);
    if (json.at("version").integer(1) > kVersion)
        json.at("version").refuse("a later llmx wrote this; upgrade to open it");
    ModelConfig config;
    std::set<std::string> known = {"version"};
    for_each_field(config, [&](const char* name, auto& field) {
        read_field(json.at(name), field);
        known.insert(name);
    });
    for (const Json& member : json.members()) {
        if (known.count(member.key()) == 0) member.refuse("this version of llmx does not know that option");
    }
    validate_config(config, where);
    return config;
}

void write_native_model(OutputFile& file, const Weights& weights, Metadata metadata) {
    metadata[kConfigKey] = config_to_json(weights.config);
    write_safetensors_header(file, stored_tensors(tensor_table(weights.config)), weights.dtype, metadata);
    for_each_layer(weights, [&](TensorId, int, std::vector<float>& values) {
        write_floats(file, weights.dtype, values.data(), values.size());
    });
}

Weights open_native_model(const std::string& path) {
    const auto file = std::make_shared<const SafetensorsFile>(path);
    const auto stored_config = file->metadata().find(kConfigKey);
    if (stored_config == file->metadata().end()) {
        fail("%s holds no llmx configuration. For a Hugging Face model, name its folder", path.c_str());
    }
    const ModelConfig config = config_from_json(stored_config->second, path);
    const TensorTable table = tensor_table(config);

    std::set<DType> dtypes;
    std::set<std::string> used;
    for (const auto& [name, shape] : stored_tensors(table)) {
        dtypes.insert(file->expect(name, shape));
        used.insert(name);
    }
    for (const std::string& name : file->names()) {
        if (used.count(name) == 0) fail("%s: its configuration has no tensor %s", path.c_str(), quote(name).c_str());
    }
    return {config, dtypes.size() == 1 ? *dtypes.begin() : DType::FP32,
            [file, table, V = config.vocab_size](TensorId id, int layer, float* values) {
                const TensorSpec& spec = table[id];
                const int64_t real = (spec.role == TensorRole::Vocabulary ? V : spec.rows) * spec.cols;
                file->read(kTensorNames[id], layer * spec.layer_size(), real, values);
                std::fill(values + real, values + spec.layer_size(), 0.0f);
            }};
}

}  // namespace llmc
