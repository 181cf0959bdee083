// What a launch is chosen from, and what is chosen.
#pragma once

#include <cuda_runtime.h>

#include "llmc/cuda/common/cards.h"

namespace llmc::cuda {

struct Launch {
    dim3 grid, block;
    size_t shared_bytes = 0;
    cudaStream_t stream = nullptr;
    // Programmatic dependent launch (PDL): from arch 90 on, the kernel may start before the previous one ends, which
    // hides its launch latency and its prologue. It must then call pdl_wait.
    bool pdl = false;
    int cluster = 1;           // blocks along x that share their shared memory; needs arch 90
    bool cooperative = false;  // all blocks are resident at once
};

inline void check(cudaError_t status, const char* action) {
    if (status != cudaSuccess) fail("CUDA failed to %s: %s", action, cudaGetErrorString(status));
}

}  // namespace llmc::cuda
