// What the ops of the CUDA back end share.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace llmc::cuda {

// The stream that every op runs on.
cudaStream_t stream();

// Device memory for use within one op, aligned to 256, holding anything. An op asks once, for all it needs: the next
// call hands out the same memory. It grows outside graph recordings only, which a Graph's warm-up run sees to.
void* scratch(size_t bytes);

// Whether this is a Graph's warm-up: its first run, which is not recorded. Its ops will be replayed, and so are worth
// autotuning.
bool warming_up();

// As device::share_processors has set it.
bool sms_shared();
// The SMs that a kernel with a static schedule may count on. While they are shared, an eighth may be held, and a
// cluster of two cannot use the odd SM that this may leave in each GPC.
inline int reliable_sms(int sm_count) { return sms_shared() ? sm_count - sm_count * 3 / 16 : sm_count; }

// Counters on the device for use within one kernel, which must leave them at zero again.
inline constexpr int kCounters = 1 << 14;
unsigned* counters();

// The `arch` of device_limits, for files that nvcc does not compile. Throws if this build has no code for the GPU.
int kernel_arch();

// Whether an FP32 build may use TF32 on the tensor cores.
bool tf32_allowed();

}  // namespace llmc::cuda
