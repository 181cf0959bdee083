// Our own model file: safetensors with the whole ModelConfig in its metadata. docs/models.md defines it.
#pragma once

#include <string>

#include "llmc/formats/safetensors.h"
#include "llmc/model/config_fields.h"
#include "llmc/model/weights.h"

namespace llmc {

// Writes the whole of an empty file, front to back, in weights.dtype. The caller commits it.
void write_native_model(OutputFile& file, const Weights& weights, Metadata metadata = {});
// Checks the configuration and every tensor's shape against the file. Reads no weights yet.
Weights open_native_model(const std::string& path);

}  // namespace llmc
