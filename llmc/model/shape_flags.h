// The flags that give a new model any shape, as changes to a descriptor's. They come from the table of config fields.
#pragma once

#include "llmc/io/command_line.h"
#include "llmc/model/config.h"

namespace llmc {

struct ShapeFlags {
    const Preset* preset = nullptr;  // --arch
    FieldValues fields;
    std::string first_given;  // empty if none was

    bool has(const char* key) const { return fields.count(key) > 0; }
    int size_or(const char* key, int fallback) const { return has(key) ? static_cast<int>(fields.at(key)) : fallback; }
};

void declare_shape_flags(CommandLine& flags, ShapeFlags& shape);

// `base` with the flags applied, validated. Sizes that were not given follow those that were.
ModelConfig apply_shape_flags(const ModelConfig& base, const ShapeFlags& shape);

// The first flag that says something else than an existing model's config does, or null. `descriptor` is what -e gave,
// or empty.
const char* contradicted_flag(ShapeFlags shape, const std::string& descriptor, const ModelConfig& config);

}  // namespace llmc
