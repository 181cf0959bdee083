// floatX is the type of weights and activations, fixed by make's PRECISION.
// Services do not include this file, so that they are compiled once for every build.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

#ifdef ENABLE_BF16
using floatX = bf16;
#elif defined(ENABLE_FP16)
using floatX = fp16;
#else
using floatX = float;
#endif

}  // namespace llmc
