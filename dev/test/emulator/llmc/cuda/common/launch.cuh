// Replaces llmc/cuda/common/launch.cuh in the emulator.
#pragma once

#include <functional>
#include <tuple>
#include <vector>

#include "llmc/cuda/common/launch_types.h"
#include "llmc/cuda/common/portability.cuh"

namespace emulator {

// A small GPU with an H100's shared memory and no Hopper-only kernels. Tests may change it.
inline llmc::cuda::DeviceLimits limits = {4, 227 << 10, 228 << 10, 50 << 20, 80};

inline int threads_per_sm(int arch) {
    return arch == 75 ? 1024 : arch == 86 || arch == 89 || arch == 120 ? 1536 : 2048;
}
// What the driver keeps of an SM's shared memory for each block.
inline size_t reserved_shared(int arch) { return arch >= 80 ? 1024 : 0; }

// A dry run gives each launch to this function. Nothing runs and device memory does not exist, so that a model of any
// size costs nothing; downloads give zeros. Set it before anything is allocated, and leave it set.
inline void (*dry_run)(const void* kernel, const llmc::cuda::Launch& how) = nullptr;

// While a graph is being recorded, work goes into it with the arguments of that moment, and does not run.
using Work = std::function<void()>;
inline std::vector<Work>* recording = nullptr;
inline void enqueue(Work work) {
    if (!dry_run) recording ? recording->push_back(std::move(work)) : work();
}

}  // namespace emulator

namespace llmc::cuda {

inline const DeviceLimits& device_limits() { return emulator::limits; }

template <class... Params>
int resident_blocks(void (*)(Params...), int threads, size_t shared_bytes) {
    const int arch = emulator::limits.arch;
    const size_t taken = std::max<size_t>(shared_bytes + emulator::reserved_shared(arch), 1);
    return std::min<int>(emulator::threads_per_sm(arch) / threads, emulator::limits.shared_per_sm / taken);
}

// As on a real GPU, some SMs are left over.
template <class... Params>
int resident_clusters(void (*)(Params...), const Launch& how) {
    return std::max(1, (emulator::limits.sm_count - 1) / how.cluster);
}

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), const Launch& how, const Args&... args) {
    if (emulator::dry_run) return emulator::dry_run(reinterpret_cast<const void*>(kernel), how);
    if (how.grid.x == 0 || how.grid.y == 0 || how.grid.z == 0) return;
    if (how.shared_bytes > static_cast<size_t>(emulator::limits.shared_per_block))
        emulator::stop("too much shared memory");
    const std::tuple<Params...> params(static_cast<Params>(args)...);
    emulator::enqueue([=] {
        emulator::run_grid({how.grid, how.block, how.shared_bytes, kWarpSize, how.cluster, how.cooperative},
                           [&] { std::apply(kernel, params); });
    });
}

template <class T>
T* dynamic_shared() {
    return static_cast<T*>(emulator::shared_memory());
}

}  // namespace llmc::cuda
