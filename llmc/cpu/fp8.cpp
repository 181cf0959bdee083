// The CPU back end has no FP8.
#include "llmc/ops/fp8.h"

#include "llmc/base/error.h"

namespace llmc {

std::string fp8_obstacle() { return "a CPU has no FP8 matrix units"; }

void round_to_e4m3(e4m3*, e4m3*, float*, const floatX*, int, int, int) { fail("%s", fp8_obstacle().c_str()); }
void cast_gradient(Fp8Out<e5m2>, const floatX*, int64_t) { fail("%s", fp8_obstacle().c_str()); }

}  // namespace llmc
