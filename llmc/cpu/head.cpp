// The head's loss and gradients, for which the CPU has no fused form.
#include "llmc/ops.h"

void llmc::head_backward(const HeadBackward& job) { head_backward_in_passes(job); }
