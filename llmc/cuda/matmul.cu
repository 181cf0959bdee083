// The plain GEMM ops for floatX. Each takes our Hopper kernel where that can do the job and is faster, and otherwise
// cuBLASLt, with the SIMT kernel as the last resort. Those with larger epilogues are in mlp.cu, head.cu and qkv.cu.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/linear.h"
#include "llmc/cuda/matmul/sm90.cuh"
#include "llmc/matmul.cuh"
#include "llmc/ops/kernel_choice.h"
#include "llmc/ops/profile.h"

namespace llmc {

void cuda::run_gemm(const Gemm& asked) {
    Gemm gemm = asked;
    if (sms_shared()) gemm.sm_count = reliable_sms(device_limits().sm_count);
    if (cublas_gemm(gemm, tf32_allowed(), stream(), warming_up() ? fingerprint : nullptr))
        return note_kernel("GEMM", "cuBLASLt");
    // On rows that are not whole packets, cuBLASLt rounds before it adds a bias, but not before it adds to what is
    // there. So the bias goes into the output first.
    if (gemm.bias && gemm.out_type == gemm.type && !gemm.has_packed_rows()) {
        Gemm onto_bias = gemm;
        onto_bias.bias = nullptr, onto_bias.accumulate = true;
        repeat_row(static_cast<floatX*>(gemm.out), static_cast<const floatX*>(gemm.bias), gemm.M, gemm.N, stream());
        if (cublas_gemm(onto_bias, tf32_allowed(), stream())) return;
    }
    const bool matters = gemm.M * gemm.N * gemm.K >= int64_t{1} << 28;  // about 0.1 ms without tensor cores
    note_kernel("GEMM", matters ? "SIMT" : "SIMT for small shapes",
                matters ? "cuBLASLt has no kernel for one of its shapes" : nullptr);
    simt_gemm<floatX>(gemm, stream());
}

namespace {

using cuda::forward_gemm;
using cuda::input_gradient_gemm;
using cuda::run_gemm;

// ---- Hopper's GEMM and its epilogues. These are templates so that only a bf16 build compiles the kernels. Each that
// returns false has done nothing.

namespace sm90_gemm = cuda::sm90_gemm;

template <class E>
void run_fastest(const cuda::Gemm& gemm) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (sm90_gemm::wins_without_epilogue(gemm)) return sm90_gemm::run_without_epilogue<E>(gemm, cuda::stream());
    }
    run_gemm(gemm);
}

template <class E>
bool fused_residual(const cuda::Gemm& gemm, const E* residual) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (!sm90_gemm::wins_with_residual(gemm)) return false;
        sm90_gemm::run_with_residual(gemm, residual, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

}  // namespace

void matmul_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N) {
    profile::mark_gemm("product", N, linear.C, linear.OC, linear.fp8.weight != nullptr);
    if (!cuda::skinny_forward(out, inp, linear, N))
        run_fastest<floatX>(forward_gemm(out, inp, cuda::unpacked(linear), N));
}

bool matmul_residual_forward(floatX* sum, const floatX* inp, const floatX* residual, const Linear& linear, int64_t N) {
    // It saves a pass over memory, which counts only once the rows outgrow the cache.
    cuda::Gemm gemm = forward_gemm(sum, inp, linear, N);
    const bool is_large = N * linear.OC >= int64_t{cuda::device_limits().sm_count} << 16;
    if (!is_large || linear.packed || !gemm.has_packed_rows() || !cuda::aligned16(residual, linear.bias)) return false;
    profile::mark_gemm("product + residual", N, linear.C, linear.OC, gemm.is_fp8());
    if (fused_residual(gemm, residual)) return true;
    gemm.alpha_beta = {gemm.alpha_beta.alpha, residual, 1.0f};
    run_gemm(gemm);
    return true;
}

void logits_forward(float* out, const floatX* inp, const Linear& linear, int64_t N) {
    if (!cuda::skinny_logits(out, inp, linear, N)) run_gemm(forward_gemm(out, inp, cuda::unpacked(linear), N));
}

void matmul_backward_input(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    profile::mark_gemm("input gradient", N, linear.C, linear.OC, linear.fp8.weight != nullptr);
    run_fastest<floatX>(input_gradient_gemm(dinp, dout, linear, N));
}

}  // namespace llmc
