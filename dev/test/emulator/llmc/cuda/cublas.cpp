// The emulator's twin of llmc/cuda/cublas.cpp. It declines everything, which puts our fallback kernel to the test.
#include "llmc/cuda/common/gemm.h"

bool llmc::cuda::cublas_product(const Product&, bool, cudaStream_t, Fingerprint) { return false; }
