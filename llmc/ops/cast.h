// Casts between fp32 and bf16, whatever floatX is, for gradients that travel in bf16. The rules of ops.h hold.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

void cast(bf16* out, const float* inp, int64_t count);  // rounds to nearest, ties to even
void cast(float* out, const bf16* inp, int64_t count);

}  // namespace llmc
