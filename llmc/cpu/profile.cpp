// The profile's clock where ops finish before they return.
#include "llmc/ops/profile.h"

#include <chrono>

void llmc::profile::stamp(Clock* clock, int slot, const char*) {
    clock->turn(slot, std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}
