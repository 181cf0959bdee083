// Replaces llmc/cuda/card_info.cpp in the emulator.
#include "llmc/base/floatx.h"
#include "llmc/cuda/common/launch.cuh"
#include "llmc/device.h"

namespace llmc::device {

Info info() {
    return {"cuda", "emulator", "none", dtype_of<floatX>, emulator::limits.sm_count, 1e9, 0, emulator::limits.arch};
}
std::string telemetry() { return "no telemetry: this is the emulator"; }

}  // namespace llmc::device
