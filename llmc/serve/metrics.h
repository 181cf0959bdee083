// What /metrics tells, in Prometheus's text format.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "llmc/infer/generator.h"

namespace llmc {

class Histogram {
  public:
    void add(double seconds);
    std::string samples(const std::string& name) const;

  private:
    static constexpr std::array<double, 12> kBounds{0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120};
    std::array<int64_t, kBounds.size()> within_{};  // each counts all up to its bound
    int64_t count_ = 0;
    double sum_ = 0;
};

struct Metrics {
    int64_t answered = 0, abandoned = 0, failed = 0;  // of the requests that the scheduler took
    int64_t refused = 0;                              // before that, on any path
    Histogram first_token, whole_answer;              // seconds from when it took them

    std::string text(const Generator& generator, int slots, int waiting) const;
};

}  // namespace llmc
