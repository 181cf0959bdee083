// The sampling settings that no back end implements. A request that has any draws on the host, from logits that it
// waits for at each token, and so gets the same from every back end that gives the same logits.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "llmc/io/json.h"
#include "llmc/ops/types.h"

namespace llmc {

// They apply in this order. The SamplingRule's temperature, top-k and top-p come between the penalties and min_p.
struct LogitsProcessors {
    std::map<int, float> logit_bias;  // added, by token id
    // As in transformers: a token of the prompt or the answer has its logit divided by this, or multiplied if negative.
    float repetition_penalty = 1;
    // As OpenAI's: a token of the answer loses the first once, and the second for each time that it was drawn.
    float presence_penalty = 0, frequency_penalty = 0;
    float min_p = 0;  // keeps the tokens that are at least this share as likely as the likeliest

    bool are_neutral() const;
    void check(int vocab_size) const;  // throws if one is out of its range
    // Takes the setting of that name from a request, a row or a model's settings. False if it is none of them.
    bool read(std::string_view name, const Json& value, int vocab_size);
};

// The settings that are one number, for whatever reads or copies them by name.
struct ProcessorField {
    const char *name, *flag, *help;
    float LogitsProcessors::*member;
    double least, most;
};
inline constexpr ProcessorField kProcessorFields[] = {
    {"min_p", "--min-p", "draw from the tokens at least this share as likely as the likeliest",
     &LogitsProcessors::min_p, 0, 1},
    {"repetition_penalty", "--repetition-penalty", "divides the logits of the prompt's and the answer's tokens",
     &LogitsProcessors::repetition_penalty, 0.01, 100},
    {"presence_penalty", "--presence-penalty", "taken from the logits of the answer's tokens",
     &LogitsProcessors::presence_penalty, -2, 2},
    {"frequency_penalty", "--frequency-penalty", "the same, for each time that one was drawn",
     &LogitsProcessors::frequency_penalty, -2, 2},
};
constexpr double kMaxLogitBias = 100;  // OpenAI's

// The next token, by the rule as ops/types.h defines it, whose generator it advances. `context` is the tokens that the
// model sees, and `times_drawn` counts those of the answer.
int draw_on_host(std::vector<float> logits, const LogitsProcessors& processors, SamplingRule& rule,
                 const std::vector<int>& context, const std::map<int, int>& times_drawn);

}  // namespace llmc
