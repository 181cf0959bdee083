// Replaces llmc/cuda/device.cpp in the emulator: device memory is host memory, and nothing runs behind the host.
#include "llmc/device.h"

#include "llmc/cuda/common/launch.cuh"
#include "llmc/cuda/common/runtime.h"

namespace llmc {
namespace {

device::Options options;

}  // namespace

cudaStream_t cuda::stream() { return nullptr; }
bool cuda::warming_up() { return false; }
bool cuda::tf32_allowed() { return options.tf32; }

// Fresh NaNs of exactly that size each time, so that an op cannot lean on what the last one left.
void* cuda::scratch(size_t bytes) {
    static void* memory = nullptr;
    cudaFree(memory);
    check(cudaMalloc(&memory, bytes), "allocate scratch memory");
    return memory;
}

namespace device {

void open(const Options& wanted) {
    options = wanted;
    emulator::limits.arch = 90;
    emulator::limits = cuda::as_named_card(emulator::limits);
}
int count() { return 1; }
size_t free_bytes() { return size_t{8} << 30; }
size_t used_bytes() { return 0; }

void* allocate(size_t bytes) {
    void* memory = nullptr;
    cuda::check(cudaMalloc(&memory, bytes), "allocate memory");
    zero(memory, bytes);
    return memory;
}

void release(void* memory) noexcept { cudaFree(memory); }
void discard(const void*, size_t) {}
void upload(void* to, const void* host, size_t bytes) { copy(to, host, bytes); }
void download(void* host, const void* from, size_t bytes) { copy(host, from, bytes); }
void copy(void* to, const void* from, size_t bytes) { cudaMemcpy(to, from, bytes, cudaMemcpyDefault); }
void zero(void* to, size_t bytes) { cudaMemset(to, 0, bytes); }
void synchronize() {}
void Graph::run(const std::function<void()>& body) { body(); }

std::shared_ptr<char> allocate_staging(size_t bytes) { return make_array<char>(bytes); }

}  // namespace device
}  // namespace llmc
