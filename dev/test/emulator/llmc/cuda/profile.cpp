// Replaces llmc/cuda/profile.cu in the emulator. Each op lasts one microsecond.
#include "llmc/ops/profile.h"

#include "llmc/cuda/common/launch.cuh"

void llmc::profile::stamp(Clock* clock, int slot, const char*) {
    emulator::enqueue([=] { clock->turn(slot, clock->last_ns + 1000); });
}
