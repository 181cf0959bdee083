// The samples that a run prints as it trains.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "llmc/gpt2.h"
#include "llmc/text/tokenizer.h"
#include "llmc/train/flags.h"

namespace llmc {

class Sampler {
  public:
    // What its Decoder takes, for counting memory.
    static DecoderPlan plan(const ModelConfig& config, const TrainFlags& flags);

    Sampler(const Model& model, const TrainFlags& flags, std::optional<Tokenizer> tokenizer);

    // -g - 1 tokens from the model's present weights, with the same coins each time. Past the model's context, it goes
    // on from the later half of what it has.
    std::vector<int> draw();
    // The prompt and the tokens, safe for a terminal. Without a tokenizer, the ids.
    std::string text(const std::vector<int>& drawn) const;

  private:
    std::optional<Tokenizer> tokenizer_;
    std::vector<int> opening_;  // what starts a document, then the prompt
    SamplingRule rule_;
    int length_, capacity_;
    Decoder decoder_;
};

}  // namespace llmc
