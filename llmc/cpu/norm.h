// LayerNorm and RMSNorm on host memory. A row's bits depend on its values and the instruction set, and on neither the
// number of threads nor the other rows. Arguments that break the contract of llmc/norm.h throw.
#pragma once

#include "llmc/norm.h"

namespace llmc::cpu {

void norm_forward(const NormForward& args);
void norm_backward(const NormBackward& args);
// Bytes; 0 if no column sum is asked for.
size_t norm_backward_workspace(const NormBackward& args);

}  // namespace llmc::cpu
