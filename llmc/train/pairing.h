// Finds the tokenizer of a run, and refuses a model, tokenizer and data that do not belong together.
#pragma once

#include <optional>
#include <string>

#include "llmc/data/loader.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/text/tokenizer.h"
#include "llmc/train/flags.h"

namespace llmc {

// Of --tokenizer, those that `llmx prepare` left beside the shards, and the model's own (a path, or empty): all that
// are there must be the same.
std::optional<Tokenizer> agreed_tokenizer(const TrainFlags& flags, const std::string& models_tokenizer);

// Refuses shards whose folders record different tokenizers, or another than the run's. Returns the id that opens every
// document in them, or -1 if nothing tells.
int check_data_origins(const TrainFlags& flags, const std::optional<Tokenizer>& tokenizer, bool resumed);

// What `prepare` recorded in each folder that the run reads shards from.
std::vector<PreparedRecord> prepared_records(const TrainFlags& flags);

// gpt2_tokenizer.bin in the working directory, where llm.c looks, if it is of the model's size.
std::optional<Tokenizer> llmc_tokenizer(const ModelConfig& config);

// A new model may have ids to spare. A trained one must have been trained with this tokenizer.
bool tokenizer_fits(const Tokenizer& tokenizer, const ModelConfig& config, bool trained);

// Reads the start of each source's first shard: an id outside the vocabulary is an Error. With `suspect_bytes`, so is a
// run of ids too low to have come from a large vocabulary.
void check_shards_fit(const Loader& loader, const ModelConfig& config, bool suspect_bytes);

}  // namespace llmc
