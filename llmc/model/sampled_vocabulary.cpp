#include "llmc/model/sampled_vocabulary.h"

#include <algorithm>
#include <numeric>

#include "llmc/base/dtype.h"

namespace llmc {

void SampledVocabulary::draw(const int* all_targets, int64_t N, int V, float share, uint32_t seed) {
    ids.clear();
    if (share >= 1) return;
    constexpr int kAbsent = -1, kPresent = 0;
    std::vector<int> place(V, kAbsent);
    int64_t count = 0;
    const auto take = [&](int64_t id) {
        count += place[id] == kAbsent;
        place[id] = kPresent;
    };
    for (int64_t n = 0; n < N; n++) {
        if (all_targets[n] >= 0) take(all_targets[n]);
    }

    // Only a token in the sample can be made less likely, so a fifth of it at least is not a target. Its size is whole
    // tiles of a GEMM.
    const int64_t unit = round_up(ceil_div(V, 25), V > 4096 ? 256 : 128);
    const int64_t wanted = round_up(std::max(static_cast<int64_t>(share * static_cast<float>(V)), count * 5 / 4), unit);
    if (wanted == 0 || wanted > capacity(V)) return;
    // Neighbouring ids are about equally frequent. Steps of the golden ratio spread any run evenly over all of them.
    auto stride = static_cast<int64_t>(0.381966 * V);
    while (std::gcd(stride, int64_t{V}) != 1) stride++;
    for (int64_t id = seed % V; count < wanted; id = (id + stride) % V) take(id);

    for (int id = 0; id < V; id++) {
        if (place[id] == kAbsent) continue;
        place[id] = static_cast<int>(ids.size());
        ids.push_back(id);
    }
    targets.resize(N);
    std::transform(all_targets, all_targets + N, targets.begin(), [&](int id) { return id < 0 ? id : place[id]; });
}

}  // namespace llmc
