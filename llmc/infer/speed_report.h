// How fast generation went, and how near the memory's limit.
#pragma once

#include <string>

#include "llmc/infer/generator.h"

namespace llmc {

// The least that the counted steps must have read: every matrix once a step, and the cached keys and values.
double decode_bytes(const GenerationCounts& counts, const ModelConfig& config, WeightFormat format, DType precision);

// One line. The share of the limit is left out where the device's bandwidth is unknown.
std::string speed_report(const GenerationCounts& counts, const ModelConfig& config, WeightFormat format,
                         const device::Info& device);

}  // namespace llmc
