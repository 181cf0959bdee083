// One general matrix multiplication (GEMM), as cuBLASLt and our own kernels take it. Everything is row-major.
#pragma once

#include <cuda_runtime.h>

#include "llmc/base/dtype.h"

namespace llmc::cuda {

enum class Fp8Format { None, E4M3, E5M2 };

// A matrix of (rows,K), stored so or as its transpose (K,rows). Dense.
struct Operand {
    const void* data;
    bool transposed;
    Fp8Format fp8 = Fp8Format::None;  // if either operand is in FP8, `b` is e4m3 and neither is transposed
};

// Makes the result alpha * a * b^T + beta * addend. The addend, which BLAS calls C, is like `out`, and may be null.
struct AlphaBeta {
    float alpha = 1.0f;
    const void* addend = nullptr;
    float beta = 0.0f;
};

// out (M,N) = a (M,K) * b (N,K)^T + bias (N), added to what is there if `accumulate`. Sums are in fp32.
struct Gemm {
    void* out;
    DType out_type;
    Operand a, b;
    DType type;  // of the bias, and of a and b unless they are in FP8
    int64_t M, N, K;
    const void* bias = nullptr;
    bool accumulate = false;
    int batch = 1;                   // strided batch: each GEMM's a, b, out and addend follow the last one's
    AlphaBeta alpha_beta{};          // with `accumulate`, only its alpha
    const float* unscale = nullptr;  // FP8 only: a further scale, on the device and aligned to 16
    bool long_sums = false;          // FP8 only: keep all of fp32's bits, though the result is bf16
    int sm_count = 0;                // that cuBLASLt should plan for; 0: all

    // Whether each row of the operands and the result starts on a multiple of 16 bytes, in a 16-bit type.
    bool has_packed_rows() const {
        const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
        return (N | K) % 8 == 0 && (address(a.data) | address(b.data) | address(out)) % 16 == 0;
    }
    LLMC_HOST_DEVICE bool is_fp8() const { return a.fp8 != Fp8Format::None; }
    LLMC_HOST_DEVICE AlphaBeta applied_alpha_beta() const {
        return accumulate ? AlphaBeta{alpha_beta.alpha, out, 1.0f} : alpha_beta;
    }
};

// Adds a hash of 4-byte words to *total, on the device.
using Fingerprint = void (*)(unsigned long long* total, const void* words, int64_t count, cudaStream_t stream);

// Returns false, having done nothing, if cuBLASLt has no algorithm for it. Given a `fingerprint`, a large GEMM that is
// seen for the first time is autotuned: it waits for the device, and times the algorithms that give the same bits.
bool cublas_gemm(const Gemm& gemm, bool tf32, cudaStream_t stream, Fingerprint fingerprint = nullptr);

// On the ops' stream, by cuBLASLt or else by the fallback kernel. The operands are floatX.
void run_gemm(const Gemm& gemm);

}  // namespace llmc::cuda
