// The path of llmc/ops/decode.h in 0.1.
#pragma once

#include "llmc/ops/decode.h"
