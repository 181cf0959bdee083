// The path of llmc/ops/fp8.h in 0.1.
#pragma once

#include "llmc/ops/fp8.h"
