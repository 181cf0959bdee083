#include "llmc/infer/evaluate.h"

#include <algorithm>
#include <map>

namespace llmc {
namespace {

BatchPlan evaluation_plan(int64_t B, int T) {
    BatchPlan plan;
    plan.B = static_cast<int>(B);
    plan.T = T;
    return plan;
}

// The fewest batches of at most `batch` rows, made as equal as they can be.
int64_t even_batch(int64_t rows, int batch) { return ceil_div(rows, ceil_div(rows, batch)); }

// Rounding up bounds the number of different shapes at the cost of two tokens a row.
int row_length(const ModelConfig& config, const std::vector<EvalExample>& examples) {
    return static_cast<int>(std::min<int64_t>(round_up(longest_row(examples), 4), config.max_seq_len));
}

// A row's inputs are tokens[start, end), and it scores those of tokens[first_scored, end] that follow them.
struct Window {
    const int* tokens;
    int64_t start, first_scored, end;
};

// By the length of row that they run in: T, or for a short text T halved as often as it still fits.
std::map<int, std::vector<Window>> lay_out(const std::vector<ScoredText>& texts, const Windows& windows,
                                           bool in_order) {
    constexpr int kShortestRow = 16;
    std::map<int, std::vector<Window>> rows;
    for (const ScoredText& text : texts) {
        const int64_t total = static_cast<int64_t>(text.tokens.size()) - 1;
        int T = windows.T;
        while (!in_order && T / 2 >= std::max<int64_t>(total, kShortestRow)) T /= 2;
        for (int64_t start = 0, next = text.first_scored; next <= total; start += windows.stride) {
            const int64_t end = std::min(start + T, total);
            if (end < next) continue;
            rows[T].push_back({text.tokens.data(), start, next, end});
            next = end + 1;
        }
    }
    return rows;
}

struct LengthGroup {
    std::vector<EvalExample> rows;                   // with one ending each
    std::vector<std::pair<size_t, size_t>> origins;  // the example and the ending
};

}  // namespace

double text_loss(Model& model, const std::vector<ScoredText>& texts, const Windows& windows, int batch,
                 const OnProgress& on_progress, const std::function<void(const float*, int64_t)>& on_logits) {
    const int64_t V = model.config.vocab_size;
    double sum = 0;
    int64_t scored = 0;
    for (const auto& [T, rows] : lay_out(texts, windows, on_logits != nullptr)) {
        const auto count = static_cast<int64_t>(rows.size());
        const int64_t B = even_batch(count, batch * (windows.T / T));
        Runner runner(model, evaluation_plan(B, T));
        for (int64_t first = 0; first < count; first += B) {
            std::vector<int> inputs(B * T, 0), targets(B * T, -1);
            for (int64_t row = 0; row < std::min(B, count - first); row++) {
                const auto [tokens, start, first_scored, end] = rows[first + row];
                std::copy(tokens + start, tokens + end, &inputs[row * T]);
                std::copy(tokens + first_scored, tokens + end + 1, &targets[row * T + first_scored - 1 - start]);
            }
            const std::vector<float> losses = runner.token_losses(inputs.data(), targets.data());
            const std::vector<float> logits = on_logits ? runner.logits(inputs.data()) : std::vector<float>();
            for (int64_t i = 0; i < B * T; i++) {
                if (targets[i] < 0) continue;
                sum += losses[i];
                scored++;
                if (on_logits) on_logits(&logits[i * V], 1);
            }
            on_progress(scored);
        }
    }
    return sum;
}

BatchPlan choice_plan(const ModelConfig& config, const std::vector<EvalExample>& examples, int batch) {
    return evaluation_plan(batch, row_length(config, examples));
}

ChoiceScore choice_score(Model& model, const std::vector<EvalExample>& examples, int batch,
                         const OnProgress& on_progress) {
    ChoiceScore score;
    std::map<int, LengthGroup> groups;
    for (size_t example = 0; example < examples.size(); example++) {
        const EvalExample& whole = examples[example];
        score.ending_losses.emplace_back(whole.endings.size());
        if (longest_row({whole}) > model.config.max_seq_len) score.truncated++;
        for (size_t ending = 0; ending < whole.endings.size(); ending++) {
            const EvalExample row{whole.context, {whole.endings[ending]}, 0};
            LengthGroup& group = groups[row_length(model.config, {row})];
            group.rows.push_back(row);
            group.origins.emplace_back(example, ending);
        }
    }

    int64_t done = 0;
    for (const auto& [T, group] : groups) {
        Runner runner(model, evaluation_plan(even_batch(static_cast<int64_t>(group.rows.size()), batch), T));
        const ChoiceScore part = score_choices(runner, group.rows, [&](int rows) {
            on_progress(done + rows);
            return true;
        });
        for (size_t row = 0; row < group.rows.size(); row++) {
            score.ending_losses[group.origins[row].first][group.origins[row].second] = part.ending_losses[row][0];
        }
        done += part.total();
    }

    for (size_t example = 0; example < examples.size(); example++) {
        const std::vector<float>& losses = score.ending_losses[example];
        score.predictions.push_back(static_cast<int>(std::min_element(losses.begin(), losses.end()) - losses.begin()));
        score.correct += score.predictions.back() == examples[example].label;
    }
    return score;
}

}  // namespace llmc
