#include "llmc/train/sampler.h"

#include <algorithm>

#include "llmc/base/error.h"
#include "llmc/io/utf8_stream.h"

namespace llmc {

DecoderPlan Sampler::plan(const ModelConfig& config, const TrainFlags& flags) {
    const int64_t longest = flags.sample_length + static_cast<int64_t>(flags.prompt.size());  // a token a byte
    return {1, static_cast<int>(std::min<int64_t>(longest, config.max_seq_len))};
}

Sampler::Sampler(const Model& model, const TrainFlags& flags, std::optional<Tokenizer> tokenizer)
    : tokenizer_(std::move(tokenizer)),
      rule_(flags.sampling),
      length_(flags.sample_length - 1),
      capacity_(plan(model.config, flags).capacity),
      decoder_(model, plan(model.config, flags)) {
    if (!flags.prompt.empty() && !tokenizer_) fail("--prompt needs a tokenizer; give --tokenizer");
    if (tokenizer_) opening_ = tokenizer_->encode_prompt(flags.prompt);
    const int V = model.config.vocab_size;
    for (const int id : opening_) {
        if (id >= V) fail("--prompt has the id %d; the model has %d tokens", id, V);
    }
    if (tokenizer_ && tokenizer_->begin_of_text() >= 0) return;
    // GPT-2's end-of-text is its last id, and so is that of the tokenizers that we train.
    const bool named = tokenizer_ && tokenizer_->end_of_text() >= 0;
    opening_ = opened_with(named ? tokenizer_->end_of_text() : V - 1, opening_);
}

std::vector<int> Sampler::draw() {
    std::vector<int> tokens = opening_;
    SamplingRule rule = rule_;
    for (int left = length_; left > 0;) {
        const int held = static_cast<int>(tokens.size());
        const int context = held <= capacity_ ? held : std::max(1, capacity_ / 2);
        std::vector<Sequence> sequence = {decoder_.prefill(0, {tokens.end() - context, tokens.end()}, rule)};
        const int steps = std::min(left, capacity_ - context + 1);
        for (const int id : decoder_.extend(sequence, steps)) tokens.push_back(id);
        rule = sequence[0].rule;
        left -= steps;
    }
    return {tokens.end() - length_, tokens.end()};
}

std::string Sampler::text(const std::vector<int>& drawn) const {
    std::vector<int> tokens(opening_.begin() + 1, opening_.end());
    tokens.insert(tokens.end(), drawn.begin(), drawn.end());
    std::string bytes;
    for (const int id : tokens) {
        bytes += tokenizer_ && id < tokenizer_->vocab_size() ? tokenizer_->token_bytes(id) : format("%d ", id);
    }
    return to_valid_utf8(bytes, Controls::kEscape);
}

}  // namespace llmc
