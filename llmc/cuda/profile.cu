// The profile's clock on a GPU, and its ranges for Nsight.
#include <nvtx3/nvToolsExt.h>

#include "llmc/cuda/common/launch.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/ops/profile.h"

// Here because device.cpp holds no kernel, and this is the smallest file that does.
int llmc::cuda::kernel_arch() { return device_limits().arch; }

namespace llmc::profile {
namespace {

__global__ void stamp_kernel(Clock* clock, int slot) {
    uint64_t now_ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now_ns));
    clock->turn(slot, now_ns);
}

}  // namespace

void stamp(Clock* clock, int slot, const char* label) {
    static bool in_range = false;
    if (in_range) nvtxRangePop();
    cuda::launch(stamp_kernel, {1, 1, 0, cuda::stream()}, clock, slot);
    in_range = label != nullptr;
    if (in_range) nvtxRangePushA(label);
}

}  // namespace llmc::profile
