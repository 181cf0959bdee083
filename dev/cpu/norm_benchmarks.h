// The numbered variants of variants.h as the harness's benchmarks.
#pragma once

#include "dev/cpu/harness.h"
#include "llmc/norm.h"

namespace llmc::lab {

Benchmark forward_benchmark(const char* title, NormKind kind, bool with_residual = false);
Benchmark backward_benchmark(const char* title, NormKind kind);

}  // namespace llmc::lab
