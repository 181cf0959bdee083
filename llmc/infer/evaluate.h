// Scores a model on texts or on multiple-choice examples. Each row is laid out alike at any batch size.
#pragma once

#include <functional>
#include <vector>

#include "llmc/infer/multiple_choice.h"

namespace llmc {

using OnProgress = std::function<void(int64_t done)>;

// A text is read in windows of T tokens, each `stride` after the last. A window scores only what none before it has.
struct Windows {
    int T, stride;
    int64_t count(int64_t targets) const { return 1 + ceil_div(std::max<int64_t>(targets - T, 0), stride); }
};

struct ScoredText {
    std::vector<int> tokens;
    int64_t first_scored = 1;  // the tokens before it are context alone
    int64_t scored() const { return static_cast<int64_t>(tokens.size()) - first_scored; }
};

// The summed loss, in nats. Each text has windows of its own, so its loss does not depend on the others. `batch` counts
// whole windows: short texts run in shorter rows, and more at once. `on_logits` is optional, and gets a row of V for
// each scored token, in order.
double text_loss(Model& model, const std::vector<ScoredText>& texts, const Windows& windows, int batch,
                 const OnProgress& on_progress,
                 const std::function<void(const float* logits, int64_t rows)>& on_logits);

// The largest batch that choice_score runs.
BatchPlan choice_plan(const ModelConfig& config, const std::vector<EvalExample>& examples, int batch);
// As score_choices, but with rows of like length batched together, so that almost nothing is padding.
// Progress counts endings.
ChoiceScore choice_score(Model& model, const std::vector<EvalExample>& examples, int batch,
                         const OnProgress& on_progress);

}  // namespace llmc
