// The one way that kernels are launched, so that the emulator can run them on a CPU by replacing this file.
#pragma once

#include <array>
#include <mutex>

#include "llmc/cuda/common/launch_types.h"
#include "llmc/cuda/common/portability.cuh"

namespace llmc::cuda {

// A build may hold machine code for several GPUs, and PTX for others. Which of them runs is the driver's choice, so we
// ask it about a kernel that was built like all the rest.
template <int = 0>
__global__ void probe_kernel() {}

inline int loaded_arch(int capability) {
    cudaFuncAttributes probe;
    const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel<>);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion) {
        cudaGetLastError();
        if (capability < 75) fail("this GPU is sm_%d, and llmx needs sm_75 or later", capability);
        fail("this build has no code for this GPU; build it again with `make GPU_COMPUTE_CAPABILITY=%d`", capability);
    }
    check(status, "load the kernels");
    const int arch = arch_of_loaded_code(capability, probe.ptxVersion);
#if defined(LLMC_FORCE_FALLBACK)
    return std::min(arch, 75);
#elif __CUDACC_VER_MAJOR__ < 12
    return std::min(arch, 89);
#else
    return arch;
#endif
}

// Of the current device.
inline const DeviceLimits& device_limits() {
    constexpr int kMaxDevices = 64;
    static std::array<DeviceLimits, kMaxDevices> limits;
    static std::array<std::once_flag, kMaxDevices> asked;
    int device = 0;
    check(cudaGetDevice(&device), "find the current GPU");
    std::call_once(asked.at(device), [device] {
        const auto ask = [device](cudaDeviceAttr attribute) {
            int value = 0;
            check(cudaDeviceGetAttribute(&value, attribute, device), "read the GPU's limits");
            return value;
        };
        limits[device] = as_named_card(
            {ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrMaxSharedMemoryPerBlockOptin),
             ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor), ask(cudaDevAttrL2CacheSize),
             loaded_arch(10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor)),
             2e3 * ask(cudaDevAttrMemoryClockRate) * ask(cudaDevAttrGlobalMemoryBusWidth) / 8});
    });
    return limits[device];
}

// Static and dynamic shared memory together may pass 48 KiB only by request. Asking for the most there is keeps
// graphs that were recorded with another size valid.
template <class... Params>
void allow_shared(void (*kernel)(Params...), size_t bytes) {
    if (bytes <= 16 * 1024) return;
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "inspect a kernel");
    if (bytes <= static_cast<size_t>(attributes.maxDynamicSharedSizeBytes)) return;
    const int most = device_limits().shared_per_block - static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "reserve shared memory");
}

// How many blocks of a kernel one SM holds at once.
template <class... Params>
int resident_blocks(void (*kernel)(Params...), int threads, size_t shared_bytes) {
    allow_shared(kernel, shared_bytes);
    int blocks = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes), "size a launch");
    return blocks;
}

// How many clusters run at once on the whole GPU. It is often fewer than the SMs would hold, because a cluster must lie
// within one group of them (a GPC).
template <class... Params>
int resident_clusters(void (*kernel)(Params...), const Launch& how) {
    allow_shared(kernel, how.shared_bytes);
    cudaLaunchAttribute size = {};
    size.id = cudaLaunchAttributeClusterDimension;
    size.val.clusterDim = {static_cast<unsigned>(how.cluster), 1, 1};
    const cudaLaunchConfig_t config = {how.grid, how.block, how.shared_bytes, how.stream, &size, 1};
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "size a launch");
    return clusters;
}

// Takes the place of <<<...>>>, which can express neither PDL nor clusters. An empty grid does nothing.
template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const Launch& how, const Args&... args) {
    if (how.grid.x == 0 || how.grid.y == 0 || how.grid.z == 0) return;
    allow_shared(kernel, how.shared_bytes);
    cudaLaunchAttribute attributes[3] = {};
    unsigned count = 0;
    if (how.pdl && device_limits().arch >= 90) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (how.cluster > 1) {
        if (how.cluster > 8) {
            check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allow a cluster");
        }
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {static_cast<unsigned>(how.cluster), 1, 1};
    }
    if (how.cooperative) {
        attributes[count].id = cudaLaunchAttributeCooperative;
        attributes[count++].val.cooperative = 1;
    }
    const cudaLaunchConfig_t config = {how.grid, how.block, how.shared_bytes, how.stream, attributes, count};
    check(cudaLaunchKernelEx(&config, kernel, static_cast<Params>(args)...), "launch a kernel");
}

// The launch's shared_bytes, aligned to 128.
template <class T>
LLMC_DEVICE T* dynamic_shared() {
    extern __shared__ __align__(128) unsigned char shared_memory[];
    return reinterpret_cast<T*>(shared_memory);
}

}  // namespace llmc::cuda
