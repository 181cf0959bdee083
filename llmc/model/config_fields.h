// The table of ModelConfig's fields. Flags, files, manifests, limits and resume checks all come from it, so a new field
// is a member in gpt2.h and a row in config_fields.cpp. A member without a row does not compile.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llmc/gpt2.h"

namespace llmc {

// Values pass as doubles, which hold every int, float, bool and enumerator exactly.
struct ConfigField {
    enum class Type { Integer, Real, Boolean, Choice };
    struct Choice {
        const char* word;     // in flags and files
        const char* meaning;  // in messages
    };

    const char* key;  // in files, so it never changes
    Type type;
    double (*get)(const ModelConfig&);
    void (*set)(ModelConfig&, double);
    std::vector<Choice> choices{};  // in the order of the enumeration
    double min = 0, max = 1;
    const char *flag = nullptr, *help = nullptr;
    const char* meaning = nullptr;  // for messages: what a value other than the usual one amounts to
    // What a file means that lacks the key. That value is never written, so older releases open the models that they
    // can run. The fields of 0.1 have none: every file holds them.
    std::optional<double> when_absent{};
    bool (*applies)(const ModelConfig&) = [](const ModelConfig&) { return true; };  // as RoPE's base needs RoPE

    std::string text(double value) const;  // as it would be typed
};

const std::vector<ConfigField>& config_fields();
const ConfigField& config_field(const std::string& key);

// Some fields' values, by key: a preset, or what the flags say.
using FieldValues = std::map<std::string, double>;
void set_fields(ModelConfig& config, const FieldValues& values);

// Refuses a shape that is inconsistent or beyond the limits, naming `source` (a file or flag) and the field.
// What passes is safe to hand to tensor_table and memory_needed.
void validate_config(const ModelConfig& config, const std::string& source);

// Every field, as one line of JSON that reads back to the same bits. `where` names the text in errors.
std::string config_to_json(const ModelConfig& config);
ModelConfig config_from_json(const std::string& text, const std::string& where);

// Unknown means refused. Code that serves only some models builds the config that it can express, from a blank one and
// the fields that it knows, and compares that with the real one here. So a field that it has never heard of differs.
// Returns the first difference, as in "RMSNorm (norm is rms)", or an empty string.
std::string inexpressible_part(const ModelConfig& config, const ModelConfig& expressible);
// `to` with the listed fields of `from`. "key=word" takes a choice only if it has that value.
ModelConfig with_fields(ModelConfig to, const ModelConfig& from, const std::vector<std::string>& keys);

}  // namespace llmc
