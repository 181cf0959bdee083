#include "llmc/formats/generation_config.h"

#include <algorithm>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/hf_config.h"
#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr const char* kIsDefaultKey = "generation_config_is_default";
constexpr const char* kModelValuesKey = "model_config";

bool is_token_id(const std::string& key) { return ends_with(key, "_token_id"); }

template <class Predicate>
Json members_where(const Json& object, Predicate wanted) {
    Json chosen = Json::object();
    for (const Json& member : object.members()) {
        if (wanted(member.key())) chosen.append(member.key(), member);
    }
    return chosen;
}

// Of a member that may be absent, one value or a list.
std::vector<Json> listed(const Json& object, const char* key) {
    const Json* value = object.find(key);
    if (value == nullptr) return {};
    return value->is_array() ? value->elements() : std::vector<Json>{*value};
}

std::vector<int> stop_tokens_in(const Json& object) {
    std::vector<int> ids;
    for (const Json& id : listed(object, "eos_token_id")) {
        ids.push_back(static_cast<int>(id.integer(-1, INT32_MAX)));
    }
    return ids;
}

GenerationConfig checked(GenerationConfig generation) {
    generation.stop_tokens();  // so that a bad one is refused on opening, and not after a long run
    return generation;
}

}  // namespace

bool is_generation_option(const std::string& key) {
    static const std::set<std::string> keys = {
        "do_sample",      "temperature",    "top_k",           "top_p",
        "min_p",          "typical_p",      "epsilon_cutoff",  "eta_cutoff",
        "max_length",     "max_new_tokens", "min_length",      "min_new_tokens",
        "stop_strings",   "num_beams",      "num_beam_groups", "num_return_sequences",
        "early_stopping", "bad_words_ids",  "sequence_bias",   "remove_invalid_values",
        "guidance_scale", "penalty_alpha"};
    return keys.count(key) > 0 || ends_with(key, "_penalty") || ends_with(key, "no_repeat_ngram_size") ||
           ends_with(key, "suppress_tokens");
}

std::vector<int> GenerationConfig::stop_tokens() const {
    const std::vector<int> own = stop_tokens_in(values);
    return own.empty() ? stop_tokens_in(model_values) : own;
}

void GenerationConfig::add_stop_token(int id) {
    std::vector<int> stops = stop_tokens();
    if (std::count(stops.begin(), stops.end(), id) == 0) stops.push_back(id);
    if (stops != stop_tokens_in(values)) values.set("eos_token_id", stops.size() == 1 ? id : Json::array(stops));
}

std::vector<std::string> GenerationConfig::stop_strings() const {
    std::vector<std::string> strings;
    for (const Json& text : listed(values, "stop_strings")) {
        if (text.string().empty()) text.refuse("expected some text");
        strings.push_back(text.string());
    }
    return strings;
}

int GenerationConfig::token_id(const std::string& key) const {
    const Json* id = values.find(key) != nullptr ? values.find(key) : model_values.find(key);
    return id != nullptr && id->is_integer() ? static_cast<int>(std::clamp<int64_t>(id->integer(), -1, INT32_MAX)) : -1;
}

bool GenerationConfig::is_greedy() const {
    const Json* samples = values.find("do_sample");
    return samples != nullptr && samples->is_boolean() && !samples->boolean();
}

SamplingRule GenerationConfig::sampling(SamplingRule rule) const {
    const auto read = [&](const char* key, double least, double most, const char* range, float& target) {
        const Json* value = values.find(key);
        if (value == nullptr) return;
        if (value->number() < least || value->number() > most) value->refuse(std::string("expected ") + range);
        target = static_cast<float>(value->number());
    };
    read("temperature", 0, 1e30, "0 or more", rule.temperature);
    read("top_p", 1e-9, 1, "more than 0, and at most 1", rule.top_p);
    // vLLM's users write -1 for all tokens.
    rule.top_k = std::max(0, static_cast<int>(values.integer_or("top_k", rule.top_k, -1, INT32_MAX)));
    if (is_greedy()) rule.temperature = 0;
    return rule;
}

// All three are written, or transformers would fill in its own, such as a top-k of 50.
void GenerationConfig::set_sampling(const SamplingRule& rule) {
    values.set("do_sample", rule.temperature > 0);
    if (rule.temperature > 0)
        values.set("temperature", rule.temperature).set("top_k", rule.top_k).set("top_p", rule.top_p);
}

std::string GenerationConfig::stored_text() const {
    if (empty()) return "";
    Json own = Json::object().set(kIsDefaultKey, is_default);
    if (!model_values.members().empty()) own.set(kModelValuesKey, model_values);
    return Json(values).set(kOwnHfKey, own).dump(2) + "\n";
}

bool GenerationConfig::is_stored_at(const std::string& path) {
    try {
        return Json::load(path, kMaxHfConfigBytes).find(kOwnHfKey) != nullptr;
    } catch (const Error&) {
        return false;
    }
}

GenerationConfig GenerationConfig::load_stored(const std::string& path) {
    const Json stored = Json::load(path, kMaxHfConfigBytes), none = Json::object();
    const Json& own = stored.find(kOwnHfKey) ? stored.at(kOwnHfKey) : none;
    return checked({members_where(stored, [](const std::string& key) { return key != kOwnHfKey; }),
                    own.find(kModelValuesKey) ? own.at(kModelValuesKey) : none, own.boolean_or(kIsDefaultKey, false)});
}

GenerationConfig generation_from_hf(const std::string& folder, const Json& config) {
    GenerationConfig generation;
    if (const std::string path = join_path(folder, kGenerationConfigFile); path_exists(path)) {
        generation = GenerationConfig::load_stored(path);
    } else {
        generation.values = members_where(config, [&](const std::string& key) {
            return (is_generation_option(key) || is_token_id(key)) && config.find(key) != nullptr;
        });
    }
    generation.model_values =
        members_where(config, [](const std::string& key) { return is_token_id(key) || key == "task_specific_params"; });
    const Json* own = config.find(kOwnHfKey);
    generation.is_default = own != nullptr && own->boolean_or(kIsDefaultKey, false);
    return checked(generation);
}

void note_generation_in_hf(const GenerationConfig& generation, Json& config) {
    for (const Json& member : generation.model_values.members()) config.set(member.key(), member);
    if (!generation.is_default) return;
    Json own = config.find(kOwnHfKey) ? config.at(kOwnHfKey) : Json::object();
    config.set(kOwnHfKey, own.set(kIsDefaultKey, true));
}

}  // namespace llmc
