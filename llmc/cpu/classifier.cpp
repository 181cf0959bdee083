// Cross entropy and its gradient, one row at a time while the row is in cache.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "llmc/cpu/elementwise.h"
#include "llmc/ops/decode.h"
#include "llmc/ops/profile.h"

namespace llmc {

using namespace cpu;

void classifier(floatX* logits, float* losses, const int* targets, float dloss, int64_t N, int V, int Vp, float cap) {
    profile::mark_pass("classifier", 2 * N * Vp);
    const bool gradient = dloss != 0;
    parallel_rows(N, Vp, [&](int64_t n) {
        float* row = logits + n * Vp;
        const int target = targets[n];
        if (target < 0) {
            losses[n] = 0;
            if (gradient) std::fill_n(row, Vp, 0.0f);
            return;
        }
        float* slopes = cap > 0 ? static_cast<float*>(thread_scratch(2 * sizeof(float) * V)) : nullptr;
        if (slopes && !gradient) row = std::copy_n(row, V, slopes + V) - V;  // the logits must stay as they are
        if (slopes) LLMC_FOR_ISA(soft_cap)(row, slopes, cap, V);
        const float peak = LLMC_FOR_ISA(max_of)(row, V), behind = peak - row[target];
        const float total = LLMC_FOR_ISA(sum_of_exp)(gradient ? row : nullptr, row, peak, 1, V);
        losses[n] = std::log(total) + behind;
        if (!gradient) return;
        row[target] -= total;
        LLMC_FOR_ISA(scale_by)(row, dloss / total, V);
        if (slopes) LLMC_FOR_ISA(multiply_by)(row, slopes, V);
        std::fill(row + V, row + Vp, 0.0f);
    });
}

void cap_logits(float* logits, float cap, int64_t count) {
    parallel_chunks(count, kTaskElements, [&](int64_t begin, int64_t end) {
        LLMC_FOR_ISA(soft_cap)(logits + begin, nullptr, cap, end - begin);
    });
}

// The CPU has no fused form of the head and its loss.
void head_backward(const HeadBackward& job) { head_backward_in_passes(job); }

void add_sum(float* total, const float* values, float scale, int64_t count) {
    *total += static_cast<float>(scale * std::accumulate(values, values + count, 0.0));
}

}  // namespace llmc
