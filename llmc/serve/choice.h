// One choice of an answer as it grows: its text and log-probabilities, in OpenAI's form.
#pragma once

#include <optional>
#include <string>

#include "llmc/io/json.h"
#include "llmc/serve/api_request.h"

namespace llmc {

class Choice {
  public:
    Choice(int index, Tokenizer tokenizer, int vocab_size, std::optional<int> logprobs);

    // With log-probabilities, `logits` has a row of V for each token of the prompt but its last.
    void echo(const ApiRequest::Prompt& prompt, const std::vector<float>& logits);
    void add(const Update& update);

    bool finished() const { return finish_ != Finish::NotYet; }
    bool has_news() const { return finished() || !text_.empty() || !tokens_.elements().empty(); }
    // All that has been added since the last call.
    Json take();

  private:
    void add_token(int id, const float* logits);
    std::string spelling(int id) const;

    int index_;
    Tokenizer tokenizer_;
    int vocab_size_;
    std::optional<int> logprobs_;
    Finish finish_ = Finish::NotYet;
    std::string text_;
    Json tokens_ = Json::array(), token_logprobs_ = tokens_, top_logprobs_ = tokens_, offsets_ = tokens_;
    Utf8Stream characters_;
    int64_t offset_ = 0;  // in characters
};

}  // namespace llmc
