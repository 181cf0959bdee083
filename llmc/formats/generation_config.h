// How a model is meant to generate: Hugging Face's generation_config.json, which every folder and export carries.
#pragma once

#include <string>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/ops/types.h"

namespace llmc {

constexpr const char* kGenerationConfigFile = "generation_config.json";

struct GenerationConfig {
    Json values = Json::object();        // the whole file as it came, with the settings that llmx does not implement
    Json model_values = Json::object();  // what config.json says of the same things, such as bos_token_id
    // Whether `llmx generate` follows `values` unasked, as it does where `llmx train --text` chose them. Other models
    // are sampled as the command's own defaults say, which scripts rely on.
    bool is_default = false;

    bool empty() const { return values.members().empty() && model_values.members().empty(); }
    // Every eos_token_id. They may lie outside the vocabulary, as transformers' defaults often do.
    std::vector<int> stop_tokens() const;
    void add_stop_token(int id);
    std::vector<std::string> stop_strings() const;
    // Of a key such as "pad_token_id"; -1 if it is not one id.
    int token_id(const std::string& key) const;

    bool is_greedy() const;
    bool has_sampling() const {
        return is_greedy() || values.find("temperature") || values.find("top_k") || values.find("top_p");
    }
    // The rule with what `values` say of temperature, top-k and top-p. One out of range is an Error.
    SamplingRule sampling(SamplingRule rule) const;
    void set_sampling(const SamplingRule& rule);

    // As the file beside a model that has no config.json. docs/models.md defines the key that it gains.
    std::string stored_text() const;  // empty if this is
    static GenerationConfig load_stored(const std::string& path);
    static bool is_stored_at(const std::string& path);  // whether llmx wrote that file
};

// Of a Hugging Face folder, whose config.json is `config`.
GenerationConfig generation_from_hf(const std::string& folder, const Json& config);
// Adds to an exported config.json what generation_from_hf reads from it.
void note_generation_in_hf(const GenerationConfig& generation, Json& config);

// Whether this key of config.json is a generation setting, which older models keep there.
bool is_generation_option(const std::string& key);

}  // namespace llmc
