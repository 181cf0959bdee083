// Multiple-choice scoring by llm.c's rule: the ending with the lowest mean loss over its own tokens is the answer.
#pragma once

#include <functional>
#include <vector>

#include "llmc/formats/eval_file.h"
#include "llmc/gpt2.h"

namespace llmc {

struct ChoiceScore {
    std::vector<std::vector<float>> ending_losses;  // (examples, endings)
    std::vector<int> predictions;                   // the first ending wins a tie
    int correct = 0;
    int truncated = 0;  // examples too long for T, which were scored without their earliest tokens

    int total() const { return static_cast<int>(predictions.size()); }
    double accuracy() const { return static_cast<double>(correct) / total(); }
};

// The least T at which no example is truncated.
int longest_row(const std::vector<EvalExample>& examples);

// The examples that one rank scores.
std::vector<EvalExample> share_of(const std::vector<EvalExample>& examples, const Ranks& ranks);

// Each ending takes one row of the runner's batch, so any B gives the same score. `on_progress` hears how many examples
// are done after each batch; if it returns false, scoring stops and only those are in the result.
ChoiceScore score_choices(Runner& runner, const std::vector<EvalExample>& examples,
                          const std::function<bool(int done)>& on_progress = nullptr);

}  // namespace llmc
