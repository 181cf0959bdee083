// The preference pairs of a packed batch, for DPO. Of the examples that have targets, each first is a chosen reply and
// each second the rejected one. Rows are numbered as CountedRows gathers them.
#pragma once

#include <vector>

#include "llmc/base/error.h"
#include "llmc/ops/dpo.h"
#include "llmc/ops/memory.h"

namespace llmc {

class Preferences {
  public:
    void lay_out(Arena& arena, int64_t N) {
        reference_losses = arena.take<float>(N);
        pair_losses = arena.take<float>(N);
        weights = arena.take<float>(N);
        pairs_ = arena.take<PreferencePair>(N / 2);
    }

    void load(const int* targets, const int* positions, int64_t N) const {
        std::vector<int> starts;  // of the replies
        int row = 0;
        bool in_reply = false;
        for (int64_t n = 0; n < N; n++) {
            if (positions && positions[n] == 0) in_reply = false;
            if (targets[n] < 0) continue;
            if (!in_reply) starts.push_back(row);
            in_reply = true;
            row++;
        }
        if (starts.size() % 2 != 0) fail("DPO needs replies in pairs, and a batch has %zu", starts.size());
        starts.push_back(row);
        std::vector<PreferencePair> pairs(N / 2);
        for (size_t i = 0; 2 * i + 2 < starts.size(); i++)
            pairs[i] = {starts[2 * i], starts[2 * i + 1], starts[2 * i + 2]};
        device::upload(pairs_, pairs.data(), pairs.size() * sizeof(PreferencePair));
    }

    // Sets `rows` of pair_losses and of weights, given the model's cross entropies.
    void compare(const float* losses, int64_t rows, float beta) const {
        for (float* values : {pair_losses, weights}) device::zero(values, rows * sizeof(float));
        dpo_loss({pair_losses, weights, losses, reference_losses, pairs_, static_cast<int>(rows / 2), beta});
    }

    float *reference_losses = nullptr, *pair_losses = nullptr, *weights = nullptr;  // as DpoLoss has them

  private:
    PreferencePair* pairs_ = nullptr;
};

}  // namespace llmc
