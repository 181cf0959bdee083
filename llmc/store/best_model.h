// The weights with a run's lowest validation loss, in one file beside its checkpoints.
#pragma once

#include <optional>
#include <string>

#include "llmc/gpt2.h"

namespace llmc {

constexpr const char* kBestModelName = "best.safetensors";
constexpr const char* kFingerprintKey = "llmx.tokenizer_fingerprint";  // in its metadata

struct BestScore {
    int step;
    float loss;
    std::string measure;  // the data and batches that gave the loss; only equal measures compare
};

// From the file's own header, so that the score and the weights change together. Nothing if the folder has no such
// file; an Error if it is damaged.
std::optional<BestScore> read_best_score(const std::string& folder);

class BestModel {
  public:
    // Goes on from the file that the folder holds, if that was measured in the same way.
    BestModel(std::string folder, std::string measure, std::string tokenizer_fingerprint = "");

    // Saves the model if its loss is the lowest yet. The weights that the run began with are not a candidate.
    void consider(const Model& model, int step, float loss);
    // A line for the end of the run; empty if nothing was kept.
    std::string summary() const;

  private:
    std::string folder_, measure_, tokenizer_fingerprint_;
    std::optional<BestScore> best_;
    std::optional<float> first_loss_;
};

}  // namespace llmc
