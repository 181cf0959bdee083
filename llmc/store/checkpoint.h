// One checkpoint: llm.c's model, state and DONE files, and our manifest beside them (docs/formats.md).
#pragma once

#include <string>
#include <vector>

#include "llmc/data/loader.h"
#include "llmc/model/adapter.h"
#include "llmc/store/manifest.h"

namespace llmc {

// ---- Writing, in this order. CheckpointWriter does it for a run.

// Each returns the digest of the file, once that is on disk.
FileDigest write_checkpoint_weights(const std::string& directory, int step, const Weights& weights);
FileDigest write_checkpoint_weights(const std::string& directory, int step, const Adapter& adapter);
FileDigest write_checkpoint_state(const std::string& directory, const StateFileInfo& info,
                                  const std::function<void(OutputFile&)>& write_vectors);
// The manifest, and then the DONE file.
void commit_checkpoint(const std::string& directory, const Manifest& manifest);

// ---- Reading

// Puts weights and optimizer back as they were, on any number of ranks. The model must have the checkpoint's shape,
// and with LoRA its frozen weights.
void load_checkpoint(const std::string& directory, int step, Model& model, Runner& runner);
// Gives the loader the place that this rank of the saved run had.
void restore_loader(const std::string& directory, int step, const Model& model, int rank, Loader& loader);

// What a checkpoint holds, once its files have proved whole; otherwise an Error. It needs no device. Ranks that share
// the work each check the sums of their own part of the files. One written by llm.c has an empty record.
Manifest inspect_checkpoint(const std::string& directory, int step, const Ranks& checkers = {});

// The step's model file, checked against the manifest if there is one. The state files need not be there.
std::string verified_model_path(const std::string& directory, int step);

std::string manifest_path(const std::string& directory, int step);
std::string state_name(int step, int rank);
// The steps that have a DONE file, in rising order.
std::vector<int> checkpoint_steps(const std::string& directory);
// The names of a step's files that are there, the DONE file first.
std::vector<std::string> checkpoint_files(const std::string& directory, int step);
bool is_checkpoint_file(const std::string& name);  // of any step
// Leaves any file that its manifest shows to have come later, such as a conversion.
void remove_checkpoint(const std::string& directory, int step);

}  // namespace llmc
