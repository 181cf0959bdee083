// What the toolkit and the GPU being compiled for can do. Kernels test these, and fall back inside the kernel.
// -DLLMC_FORCE_FALLBACK takes the oldest path everywhere, so that tests cover it.
#pragma once

#include <cuda_runtime.h>

#if defined(__CUDA_ARCH__) && !defined(LLMC_FORCE_FALLBACK)
#define LLMC_ARCH __CUDA_ARCH__
#else
#define LLMC_ARCH 0
#endif

// bf16 conversions and tensor cores, and cp.async.
#define LLMC_HAS_AMPERE (LLMC_ARCH >= 800)
// FP8 conversions.
#define LLMC_HAS_ADA (LLMC_ARCH >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
// PDL, clusters and TMA.
#define LLMC_HAS_HOPPER (LLMC_ARCH >= 900 && __CUDACC_VER_MAJOR__ >= 12)

#ifndef LLMC_WARP_SIZE
#define LLMC_WARP_SIZE 32
#endif

#define LLMC_DEVICE __device__ __forceinline__

namespace llmc::cuda {

inline constexpr int kWarpSize = LLMC_WARP_SIZE;

}  // namespace llmc::cuda
