// device_interop.h on a GPU.
#include "llmc/cuda/common/runtime.h"
#include "llmc/ops/device_interop.h"

namespace llmc::device {

std::shared_ptr<char> allocate_staging(size_t bytes) {
    void* memory = nullptr;
    if (cudaMallocHost(&memory, bytes) == cudaSuccess) return {static_cast<char*>(memory), cudaFreeHost};
    cudaGetLastError();
    return nullptr;
}

void* native_stream() { return cuda::stream(); }

}  // namespace llmc::device
