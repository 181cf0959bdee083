// The numbered variants of variants.h as races.
#pragma once

#include "dev/cpu/harness.h"
#include "llmc/norm.h"

namespace llmc::lab {

Race forward_race(const char* title, NormKind kind, bool with_residual = false);
Race backward_race(const char* title, NormKind kind);

}  // namespace llmc::lab
