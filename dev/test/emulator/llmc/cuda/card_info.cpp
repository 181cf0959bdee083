// The stand-in's twin of llmc/cuda/card_info.cpp.
#include "llmc/base/floatx.h"
#include "llmc/cuda/common/launch.cuh"
#include "llmc/device.h"

namespace llmc::device {

Info info() { return {"cuda", "stand-in", "none", dtype_of<floatX>, standin::limits.sm_count, 1e9, 0}; }
std::string telemetry() { return "no telemetry: this is the stand-in"; }

}  // namespace llmc::device
