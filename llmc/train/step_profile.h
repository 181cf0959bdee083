// --profile: each op's time in a step, and how near that is to the device's limit.
#pragma once

#include <deque>
#include <string>

#include "llmc/device.h"
#include "llmc/ops/profile.h"

namespace llmc {

// Records while it exists. Graphs keep the marks that they were recorded with, so make it before the first step, and
// run no op of the same Runner after it is gone.
class StepProfile final : profile::Recorder {
  public:
    StepProfile();
    ~StepProfile();
    StepProfile(const StepProfile&) = delete;
    StepProfile& operator=(const StepProfile&) = delete;

    void discard();   // what ran since the last call of either was not a step, or was the one that warms up
    void end_step();  // it was one step
    std::string table() const;

  private:
    struct Row {
        profile::Work work;
        std::string label;
        double ns = 0, calls = 0;
    };
    void mark(const profile::Work& work) override;

    device::Array<profile::Clock> clock_;
    std::deque<Row> rows_;  // by slot
    int steps_ = 0;
};

}  // namespace llmc
