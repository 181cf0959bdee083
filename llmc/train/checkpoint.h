// One checkpoint: llm.c's model, state and DONE files, and our manifest beside them (docs/formats.md).
#pragma once

#include <string>
#include <vector>

#include "llmc/gpt2.h"
#include "llmc/train/loader.h"
#include "llmc/train/manifest.h"

namespace llmc {

// `directory` must exist. The DONE file appears last, once the rest is on disk.
void save_checkpoint(const std::string& directory, int step, const Model& model, Runner& runner, const Loader& loader,
                     const RunRecord& record = {});

// Puts weights, optimiser and loader back as they were. The model must have the checkpoint's shape.
void load_checkpoint(const std::string& directory, int step, Model& model, Runner& runner, Loader& loader);

// What a checkpoint holds, once its files have proved whole; otherwise an Error. It needs no device.
// One written by llm.c has no manifest, and so an empty record.
Manifest inspect_checkpoint(const std::string& directory, int step);

// The step's model file, checked against the manifest if there is one. The state file need not be there.
std::string verified_model_path(const std::string& directory, int step);

std::string manifest_path(const std::string& directory, int step);
// The steps that have a DONE file, in rising order.
std::vector<int> checkpoint_steps(const std::string& directory);
// The names of a step's files that are there, the DONE file first.
std::vector<std::string> checkpoint_files(const std::string& directory, int step);
void remove_checkpoint(const std::string& directory, int step);

}  // namespace llmc
