// A LoRA adapter on the host: which matrices it has, its initial values, and how it changes a model's weights.
#pragma once

#include <string>
#include <vector>

#include "llmc/model/weights.h"
#include "llmc/ops/lora_shape.h"

namespace llmc {

// "all", "attention", "mlp", or a list of q, k, v, o, gate, up and down. `where` names the text in errors.
unsigned parse_lora_targets(const std::string& where, const std::string& text);
std::string lora_targets_text(unsigned targets);
// Refuses targets that this model cannot have.
void check_lora_targets(const ModelConfig& config, unsigned targets, const std::string& where);

// Of one layer of a tensor. It has no parts unless that is a block's matrix among the targets.
LoraShape lora_shape(const ModelConfig& config, const LoraConfig& lora, TensorId id);

// The device memory that a Model takes for its adapter, less what quantising its frozen matrices saves.
int64_t bytes_added_by_lora(const ModelConfig& config, const LoraConfig& lora);

// Every A is uniform within 1 / sqrt(its inputs), as in PEFT, and every B zero, so the model starts unchanged.
void initialize_adapter(Model& model, uint32_t seed);

struct Adapter {
    ModelConfig config;
    LoraConfig lora;
    DType dtype;                // holds every value exactly
    std::vector<float> values;  // as trained_table lays them out
};
Adapter adapter_of(const Model& model);

// Some rows of one matrix gain scale * b (rows,rank) * a (rank,cols).
struct LowRankUpdate {
    TensorId id;
    int layer;
    int64_t first_row, rows;
    int rank;
    float scale;
    std::vector<float> a, b;
};
std::vector<LowRankUpdate> updates_of(const Adapter& adapter);

// Each layer is merged as it is read, in fp32.
Weights merged(Weights base, std::vector<LowRankUpdate> updates);

// A checksum of the last block's matrices, by which an adapter knows the weights that it was trained on.
std::string weights_fingerprint(const Weights& weights);

}  // namespace llmc
