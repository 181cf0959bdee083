// Which tokens a micro-batch's sampled softmax is over: every target in it, and others to fill up. It runs on the host,
// while the device is busy with the forward pass.
#pragma once

#include <cstdint>
#include <vector>

namespace llmc {

struct SampledVocabulary {
    std::vector<int> ids;      // rising; empty if a sample would be nearly all of the vocabulary
    std::vector<int> targets;  // as indices into `ids`; a negative one stays as it is

    // The most ids that a sample of V tokens has.
    static int capacity(int V) { return V / 4 * 3; }

    // Takes at least share * V ids. Their number is one of about 18, since each needs a CUDA graph of its own.
    void draw(const int* all_targets, int64_t N, int V, float share, uint32_t seed);
};

}  // namespace llmc
