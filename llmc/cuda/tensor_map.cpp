#include "llmc/cuda/sm90/tensor_map.h"

#include <cuda.h>
#include <dlfcn.h>

#include "llmc/base/error.h"

namespace llmc::cuda {

#if CUDA_VERSION >= 12000
TensorMap make_tensor_map(const void* data, int64_t columns, int64_t rows, int64_t planes) {
    // Looked up at run time, so that our programs start, and say what is wrong, on a machine with no driver.
    static const auto encode = [] {
        void* driver = dlopen("libcuda.so.1", RTLD_NOW);
        void* function = driver ? dlsym(driver, "cuTensorMapEncodeTiled") : nullptr;
        if (function == nullptr) fail("the NVIDIA driver is too old for Hopper's TMA; update it");
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t sizes[3] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(planes)};
    const cuuint64_t strides[2] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
    const cuuint32_t box[3] = {kPanelRowBytes / 2, kPanelRows, 1}, steps[3] = {1, 1, 1};
    alignas(128) TensorMap map;
    static_assert(sizeof map == sizeof(CUtensorMap));
    const CUresult status =
        encode(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(data), sizes,
               strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) fail("CUDA failed to describe a tensor (error %d)", static_cast<int>(status));
    return map;
}
#else
TensorMap make_tensor_map(const void*, int64_t, int64_t, int64_t) { fail("Hopper's kernels need CUDA 12"); }
#endif

}  // namespace llmc::cuda
