// Replaces llmc/cuda/cublas.cpp in the emulator. It declines everything, which puts our fallback kernel to the test.
#include "llmc/cuda/common/gemm.h"

bool llmc::cuda::cublas_gemm(const Gemm&, bool, cudaStream_t, Fingerprint) { return false; }
