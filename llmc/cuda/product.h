// One matrix product, as cuBLASLt and our own kernels take it.
#pragma once

#include <cuda_runtime.h>

#include "llmc/dtype.h"

namespace llmc::cuda {

// A matrix of (rows,K), stored so or as its transpose (K,rows). Dense.
struct Factor {
    const void* data;
    bool transposed;
};

// out (M,N) = a (M,K) * b (N,K)^T + bias (N), added to what is there if `accumulate`. Sums are in fp32.
struct Product {
    void* out;
    DType out_type;
    Factor a, b;
    DType type;  // of a, b and bias
    int64_t M, N, K;
    const void* bias = nullptr;
    bool accumulate = false;
};

// Returns false, having done nothing, if cuBLASLt has no algorithm for it.
bool cublas_product(const Product& product, bool tf32, cudaStream_t stream);

}  // namespace llmc::cuda
