// The CPU back end has no FP8.
#include "llmc/ops/fp8.h"

#include "llmc/base/error.h"

namespace llmc {

std::string why_no_fp8() { return "a CPU has no FP8 matrix units"; }

void round_to_e4m3(e4m3*, e4m3*, float*, const floatX*, int, int, int) { fail("%s", why_no_fp8().c_str()); }
void cast_gradient(Fp8Out<e5m2>, const floatX*, int64_t) { fail("%s", why_no_fp8().c_str()); }

}  // namespace llmc
