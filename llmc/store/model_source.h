// Opens whatever names a model: an llm.c .bin, one of our .safetensors, a run's output directory, a Hugging Face
// or PEFT folder, or a hub name. Opening checks the files and gives the configuration; it touches no device, and leaves
// the weights to be read later. An adapter opens as its base model with the adapter merged in.
//
//     const ModelSource source = open_model(name);
//     Model model(source.weights.config);
//     load_weights(model, source.weights);
#pragma once

#include <optional>
#include <string>

#include "llmc/formats/generation_config.h"
#include "llmc/model/adapter.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

struct ModelSource {
    std::string path;  // the file or folder that the name led to
    Weights weights;
    std::string tokenizer_path;  // of the tokenizer that comes with the model; empty if none does
    GenerationConfig generation;
    std::string hf_folder;                // where its config.json is; empty for the other formats
    std::string tokenizer_fingerprint{};  // of the one that a run trained it with; empty if nothing tells
    std::optional<Adapter> adapter{};     // of a LoRA run
    // If adapters are merged in, which makes the weights fp32: the paths of the models under them, and their type.
    std::vector<std::string> bases{};
    std::optional<DType> base_dtype{};
};

// A run's directory gives its best model, or else its newest whole checkpoint. One that also holds a Hugging Face model
// is an Error.
// A model file's tokenizer is looked for beside it, under the names that docs/models.md lists.
// A hub name, OWNER/NAME or OWNER/NAME@REVISION, is downloaded first. Notices and progress go to stderr.
ModelSource open_model(const std::string& name);

// The model that an adapter in `folder` was trained on, with the adapter's context. FOLDER/base, if that is there,
// stands for the name that the adapter records. Other weights than the recorded ones are an Error.
ModelSource open_base_model(const std::string& folder, const ModelConfig& config, const LoraConfig& lora);
// Gives `config` the other's context, if no weights depend on that. Returns whether the two are then the same.
bool fit_context(ModelConfig& config, const ModelConfig& other);

// The `chosen` one (a file, a folder or a hub name), or else the model's own. One of the wrong size is an Error.
Tokenizer model_tokenizer(const ModelSource& source, const std::string& chosen = "");

// The last step of that, for a tokenizer from anywhere. If it has the tokens of the model's own, it gains the chat
// templates and roles that it lacks. If the model was trained with another, that is an Error.
Tokenizer paired_with(const ModelSource& source, const Tokenizer& tokenizer);

// `trained_with` is the fingerprint that the weights named `model` record, or empty.
void require_fingerprint(const std::string& model, const std::string& trained_with, const Tokenizer& tokenizer);

}  // namespace llmc
