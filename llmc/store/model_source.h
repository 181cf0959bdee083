// Opens whatever names a model: an llm.c .bin, one of our .safetensors, a run's output directory, a Hugging Face
// folder, or a hub name. Opening checks the files and gives the configuration; it touches no device and reads no
// weights.
//
//     const ModelSource source = open_model(name);
//     Model model(source.weights.config);
//     load_weights(model, source.weights);
#pragma once

#include <string>

#include "llmc/formats/generation_config.h"
#include "llmc/model/weights.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

struct ModelSource {
    std::string path;  // the file or folder that the name led to
    Weights weights;
    std::string tokenizer_path;  // of the tokenizer that comes with the model; empty if none does
    GenerationConfig generation;
    std::string hf_folder;                // where its config.json is; empty for the other formats
    std::string tokenizer_fingerprint{};  // of the one that a run trained it with; empty if nothing tells
};

// A run's directory gives its best model, or else its newest whole checkpoint. One that also holds a Hugging Face model
// is an Error.
// A model file's tokenizer is looked for beside it, under the names that docs/models.md lists.
// A hub name, OWNER/NAME or OWNER/NAME@REVISION, is downloaded first. Notices and progress go to stderr.
ModelSource open_model(const std::string& name);

// The `chosen` one (a file, a folder or a hub name), or else the model's own. One of the wrong size is an Error.
Tokenizer model_tokenizer(const ModelSource& source, const std::string& chosen = "");

// The last step of that, for a tokenizer from anywhere. If it has the tokens of the model's own, it gains the chat
// templates and roles that it lacks. If the model was trained with another, that is an Error.
Tokenizer paired_with(const ModelSource& source, const Tokenizer& tokenizer);

// `trained_with` is the fingerprint that the weights named `model` record, or empty.
void require_fingerprint(const std::string& model, const std::string& trained_with, const Tokenizer& tokenizer);

}  // namespace llmc
