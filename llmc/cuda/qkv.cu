// The QKV GEMM with QK-norm and RoPE as its epilogue, for floatX.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/linear.h"
#include "llmc/cuda/matmul/sm90_qk.cuh"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

namespace sm90_gemm = cuda::sm90_gemm;

// A template, so that only a bf16 build compiles the kernels.
template <class E>
auto launcher_for([[maybe_unused]] int HS) {
    void (*run)(const cuda::Gemm&, const float*, float*, float, int, int, cudaStream_t) = nullptr;
    if constexpr (dtype_of<E> == DType::BF16) {
        if (HS == 64) run = sm90_gemm::run_with_qk_transform<64, E>;
        if (HS == 128) run = sm90_gemm::run_with_qk_transform<128, E>;
    }
    return run;
}

}  // namespace

bool matmul_qk_forward(floatX* qkv, QkStats stats, const floatX* inp, const Linear& linear,
                       const QkTransform& transform, const Heads& heads, int B, int T) {
    const cuda::Gemm gemm = cuda::forward_gemm(qkv, inp, linear, int64_t{B} * T);
    const auto run = launcher_for<floatX>(heads.HS);
    const float* frequencies = transform.rope_frequencies;
    if (!run || !frequencies || !cuda::aligned16(frequencies) || transform.norm == QkNorm::Learned) return false;
    if (linear.packed || !sm90_gemm::supports(gemm)) return false;
    const bool normed = transform.norm == QkNorm::Fixed;
    profile::mark_gemm(normed ? "product + QK-norm, RoPE" : "product + RoPE", gemm.M, gemm.K, gemm.N, gemm.is_fp8());
    run(gemm, frequencies, normed ? stats.rstd : nullptr, transform.eps, heads.NH + heads.NKV, T, cuda::stream());
    return true;
}

}  // namespace llmc
