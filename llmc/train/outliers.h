// How unusual a loss or a gradient norm is beside the recent ones.
#pragma once

#include <cmath>
#include <vector>

#include "llmc/store/manifest.h"

namespace llmc {

struct OutlierWindow {
    static constexpr size_t kLength = kOutlierWindow;
    std::vector<float> recent;  // oldest first; the scores depend on nothing else, so a checkpoint holds just this

    // Takes the value in and returns its z-score: NaN until the window has been filled.
    // A value that is not finite scores NaN and stays out, where it cannot spoil later scores.
    double score(float value) {
        if (!std::isfinite(value)) return NAN;
        recent.push_back(value);
        if (recent.size() <= kLength) return NAN;
        recent.erase(recent.begin());
        double sum = 0, squares = 0;
        for (const float x : recent) sum += x;
        const double mean = sum / kLength;
        for (const float x : recent) squares += (x - mean) * (x - mean);
        return squares == 0 ? 0 : (value - mean) / std::sqrt(squares / kLength);
    }
};

}  // namespace llmc
