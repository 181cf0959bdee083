// Our own file for a LoRA adapter: safetensors that names the model it belongs to. docs/fine-tuning.md defines it.
#pragma once

#include <optional>
#include <string>

#include "llmc/formats/safetensors.h"
#include "llmc/model/adapter.h"

namespace llmc {

// Writes the whole of an empty file, in adapter.dtype. The caller commits it.
void write_adapter_file(OutputFile& file, const Adapter& adapter, Metadata metadata = {});
// Nothing if the file is a whole model. It does not look for the base model.
std::optional<Adapter> read_adapter_file(const std::string& path);

}  // namespace llmc
