// Writes a model and its tokenizer in other programs' formats, on the host and in source.weights.dtype.
// What a format cannot hold is an Error that gives the reason, before anything is written.
#pragma once

#include <string>
#include <vector>

#include "llmc/store/model_source.h"

namespace llmc {

// A folder that transformers loads. `tokenizer` may be null. If source.hf_folder has a tokenizer.json, that folder's
// tokenizer files are copied as they are.
void export_hf(const std::string& folder, const ModelSource& source, const Tokenizer* tokenizer);
// Every file that export_hf may write, and removes if it has no new one to write.
const std::vector<std::string>& hf_export_files();

// A folder that peft loads: source.adapter in `dtype`, the tokenizer and the generation settings.
void export_peft(const std::string& folder, const ModelSource& source, const Tokenizer* tokenizer, DType dtype);
const std::vector<std::string>& peft_export_files();

// What goes beside the file of a lone model, besides its vocabulary: NAME_tokenizer_config.json and
// NAME_generation_config.json. A text is empty where there is nothing to say, and then no such file may be left there.
struct ConfigSidecar {
    std::string path, text;
};
std::vector<ConfigSidecar> config_sidecars(const std::string& model_path, const ModelSource& source,
                                           const Tokenizer* tokenizer);

// What of a configuration llama.cpp's architectures cannot hold; empty if one can hold all.
std::string beyond_gguf(const ModelConfig& config);
// One file that llama.cpp loads.
void export_gguf(const std::string& path, const ModelSource& source, const Tokenizer& tokenizer);

}  // namespace llmc
