// The ops of llmc/ops/fp8.h.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/fp8/casts.cuh"
#include "llmc/ops/fp8.h"
#include "llmc/ops/profile.h"

namespace llmc {

std::string why_no_fp8() {
    if (dtype_of<floatX> != DType::BF16)
        return format("this build is in %s, and FP8 goes with BF16", name_of(dtype_of<floatX>));
    const int arch = cuda::device_limits().arch;
    return arch >= 89 ? "" : format("FP8 needs sm_89 or later (an RTX 4090, an H100), and this runs as sm_%d", arch);
}

void round_to_e4m3(e4m3* rounded, e4m3* transposed, float* unscales, const floatX* weights, int layers, int OC, int C,
                   const float* dither) {
    profile::mark_pass<e4m3>("weights to FP8", int64_t{4} * layers * OC * C);
    void* workspace = cuda::scratch(cuda::fp8::round_weights_workspace(layers));
    cuda::fp8::round_weights(rounded, transposed, unscales, weights, layers, OC, C, workspace, cuda::stream(), dither);
}

void cast_gradient(Fp8Out<e5m2> to, const floatX* from, int64_t count) {
    profile::mark_pass<e5m2>("gradient to FP8", 3 * count);
    cuda::fp8::cast(to, from, count, cuda::stream());
}

}  // namespace llmc
