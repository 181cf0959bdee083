#include "llmc/infer/multiple_choice.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace llmc {
namespace {

int row_length(const EvalExample& example) {
    size_t longest = 0;
    for (const std::vector<int>& ending : example.endings) longest = std::max(longest, ending.size());
    return static_cast<int>(example.context.size() + longest - 1);  // the last token is only ever a target
}

// One ending's place in a batch.
struct Row {
    size_t example;
    int first, end;  // the positions whose targets are the ending's tokens
};

Row fill_row(size_t index, const std::vector<int>& context, const std::vector<int>& ending, int T, int* inputs,
             int* targets) {
    std::vector<int> tokens = context;
    tokens.insert(tokens.end(), ending.begin(), ending.end());
    const int end = std::min(T, static_cast<int>(tokens.size()) - 1);
    const int first = std::max(0, end - static_cast<int>(ending.size()));
    const int* kept = tokens.data() + tokens.size() - 1 - end;
    std::copy(kept, kept + end, inputs);
    std::copy(kept + first + 1, kept + end + 1, targets + first);
    return {index, first, end};
}

}  // namespace

int longest_row(const std::vector<EvalExample>& examples) {
    int longest = 0;
    for (const EvalExample& example : examples) longest = std::max(longest, row_length(example));
    return longest;
}

std::vector<EvalExample> share_of(const std::vector<EvalExample>& examples, const Ranks& ranks) {
    std::vector<EvalExample> share;
    for (size_t i = ranks.own; i < examples.size(); i += ranks.count) share.push_back(examples[i]);
    return share;
}

ChoiceScore score_choices(Runner& runner, const std::vector<EvalExample>& examples,
                          const std::function<bool(int done)>& on_progress) {
    const size_t B = runner.plan().B;
    const int T = runner.plan().T;
    ChoiceScore score;
    std::vector<float> pending;  // the losses of the example that is partly scored
    const auto record = [&](const EvalExample& example, float loss) {
        pending.push_back(loss);
        if (pending.size() < example.endings.size()) return;
        score.predictions.push_back(
            static_cast<int>(std::min_element(pending.begin(), pending.end()) - pending.begin()));
        score.correct += score.predictions.back() == example.label;
        score.truncated += row_length(example) > T;
        score.ending_losses.push_back(std::exchange(pending, {}));
    };

    for (size_t example = 0, ending = 0; example < examples.size();) {
        std::vector<int> inputs(B * T, 0), targets(B * T, -1);
        std::vector<Row> rows;
        while (rows.size() < B && example < examples.size()) {
            const size_t start = rows.size() * T;
            const EvalExample& next = examples[example];
            rows.push_back(fill_row(example, next.context, next.endings[ending], T, &inputs[start], &targets[start]));
            ending = (ending + 1) % next.endings.size();
            example += ending == 0;
        }
        const std::vector<float> losses = runner.token_losses(inputs.data(), targets.data());
        for (size_t b = 0; b < rows.size(); b++) {
            const Row& row = rows[b];
            const double sum = std::accumulate(losses.data() + b * T + row.first, losses.data() + b * T + row.end, 0.0);
            record(examples[row.example], static_cast<float>(sum / (row.end - row.first)));
        }
        if (on_progress && !on_progress(score.total())) break;
    }
    return score;
}

}  // namespace llmc
