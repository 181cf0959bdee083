// The matrix products and the MLP's ops for floatX.
#include "llmc/activation.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/sm90_activation.cuh"
#include "llmc/cuda/matmul/sm90_softmax.cuh"
#include "llmc/matmul.cuh"
#include "llmc/ops.h"
#include "llmc/ops/profile.h"

namespace llmc {

void cuda::run_gemm(const Gemm& gemm) {
    if (cublas_gemm(gemm, tf32_allowed(), stream(), warming_up() ? fingerprint : nullptr)) return;
    // On rows that are not whole packets it rounds before it adds a bias, but not before it adds to what is there.
    if (gemm.bias && gemm.out_type == gemm.type && !gemm.has_packed_rows()) {
        Gemm onto_bias = gemm;
        onto_bias.bias = nullptr, onto_bias.accumulate = true;
        repeat_row(static_cast<floatX*>(gemm.out), static_cast<const floatX*>(gemm.bias), gemm.M, gemm.N, stream());
        if (cublas_gemm(onto_bias, tf32_allowed(), stream())) return;
    }
    simt_gemm<floatX>(gemm, stream());
}

namespace {

using cuda::run_gemm;

constexpr DType kType = dtype_of<floatX>;

using cuda::Fp8Format;

template <class Out>
cuda::Gemm forward_gemm(Out* out, const floatX* inp, const Linear& linear, int64_t N) {
    cuda::Gemm p{out, dtype_of<Out>, {inp, false}, {linear.weight, false}, kType, N, linear.OC, linear.C, linear.bias};
    if (!linear.fp8.weight) return p;
    p.a.fp8 = Fp8Format::E4M3;
    p.b = {linear.fp8.weight, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    return p;
}

cuda::Gemm input_gradient_gemm(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    cuda::Gemm p{dinp, kType, {dout, false}, {linear.weight, true}, kType, N, linear.C, linear.OC};
    if (!linear.fp8.weight) return p;
    p.a = {linear.fp8.dout.data, false, Fp8Format::E5M2};
    p.b = {linear.fp8.transposed, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    p.alpha_beta.alpha = 1.0f / linear.fp8.dout.scale;
    return p;
}

// ---- Hopper's fused products, which exist in bf16. Each returns false, having done nothing, if it cannot do the job.

namespace fused = cuda::sm90_gemm;

template <class E>
void run_fastest(const cuda::Gemm& gemm) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (fused::wins_without_epilogue(gemm)) return fused::run_without_epilogue<E>(gemm, cuda::stream());
    }
    run_gemm(gemm);
}

template <class E>
bool fused_residual(const cuda::Gemm& gemm, const E* residual) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (!fused::wins_with_residual(gemm)) return false;
        fused::run_with_residual(gemm, residual, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

template <class E>
bool fused_gelu_forward(const cuda::Gemm& gemm, E* act, Saved saved) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (!fused::suits(gemm) || !cuda::aligned16(act)) return false;
        profile::mark_gemm("product + GELU", gemm.M, gemm.K, gemm.N, gemm.is_fp8());
        const auto run = saved == Saved::Derivative ? fused::gelu_forward<Saved::Derivative, E>
                                                    : fused::gelu_forward<Saved::Input, E>;
        run(gemm, act, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

template <class E>
bool fused_gelu_backward(const cuda::Gemm& gemm, E* pre, Fp8Out<e5m2> dpre8, float* dbias, Saved saved) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (!fused::suits(gemm)) return false;
        profile::mark_gemm("input gradient + GELU", gemm.M, gemm.N, gemm.K, gemm.is_fp8());
        void* workspace = cuda::scratch(fused::gelu_backward_workspace(gemm.M, gemm.N));
        const auto run = saved == Saved::Derivative ? fused::gelu_backward<Saved::Derivative, E>
                                                    : fused::gelu_backward<Saved::Input, E>;
        run(gemm, pre, dpre8, dbias, workspace, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

template <class E, class Job>
bool fused_head_backward(const Job& job) {
    if constexpr (dtype_of<E> == DType::BF16) {
        const cuda::Gemm logits = forward_gemm(job.spare, job.inp, job.head, job.N);
        if (!fused::suits(logits) || !cuda::aligned16(job.dinp)) return false;
        fused::Softmax softmax{job.spare,  job.inp,    job.head.weight,         job.targets,
                               job.losses, job.dloss,  static_cast<int>(job.N), job.head.C,
                               job.V,      job.head.OC};
        softmax.use_workspace(cuda::scratch(softmax.workspace_bytes()));
        profile::mark_gemm("product + softmax", job.N, job.head.C, job.head.OC);
        fused::softmax_forward(logits, softmax, cuda::stream());
        // Not matmul_backward_weight, which may want the scratch memory too.
        profile::mark_gemm("weight gradient", job.N, job.head.C, job.head.OC);
        run_gemm({job.dweight,
                  DType::FP32,
                  {job.spare, true},
                  {softmax.scaled_inp, true},
                  kType,
                  job.head.OC,
                  job.head.C,
                  job.N,
                  nullptr,
                  job.accumulate});
        matmul_backward_input(job.dinp, job.spare, job.head, job.N);
        fused::scale_rows(job.dinp, softmax, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

void activation_pass(floatX* act, cuda::SlopeOf<floatX>* slopes, const floatX* pre, Activation activation, int64_t N,
                     int H, bool e4m3_out) {
    profile::mark_pass("activation", (activation == Activation::Gelu && !slopes ? 2 : 3) * N * H);
    if (e4m3_out)
        return cuda::activation_forward(reinterpret_cast<e4m3*>(act), pre, activation, N, H, cuda::stream(), slopes);
    cuda::activation_forward(act, pre, activation, N, H, cuda::stream(), slopes);
}

}  // namespace

std::shared_ptr<const PackedMatrix> pack_matrix(const floatX*, int, int, WeightFormat format) {
    if (format == WeightFormat::Native || (format == WeightFormat::BF16 && kType == DType::BF16)) return nullptr;
    fail("this CUDA build holds weights as %s only; %s weights need --device cpu", name_of(kType),
         format == WeightFormat::Int8 ? "int8" : "bf16");
}

void matmul_forward(floatX* out, const floatX* inp, const Linear& linear, int64_t N) {
    profile::mark_gemm("product", N, linear.C, linear.OC, linear.fp8.weight != nullptr);
    run_fastest<floatX>(forward_gemm(out, inp, linear, N));
}

bool matmul_residual_forward(floatX* sum, const floatX* inp, const floatX* residual, const Linear& linear, int64_t N) {
    // It saves a pass over memory, which counts only once the rows outgrow the cache.
    cuda::Gemm gemm = forward_gemm(sum, inp, linear, N);
    const bool is_large = N * linear.OC >= int64_t{cuda::device_limits().sm_count} << 16;
    if (!is_large || !gemm.has_packed_rows() || !cuda::aligned16(residual, linear.bias)) return false;
    profile::mark_gemm("product + residual", N, linear.C, linear.OC, gemm.is_fp8());
    if (fused_residual(gemm, residual)) return true;
    gemm.alpha_beta = {1.0f, residual, 1.0f};
    run_gemm(gemm);
    return true;
}

void logits_forward(float* out, const floatX* inp, const Linear& linear, int64_t N) {
    run_gemm(forward_gemm(out, inp, linear, N));
}

void matmul_backward_input(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    profile::mark_gemm("input gradient", N, linear.C, linear.OC, linear.fp8.weight != nullptr);
    run_fastest<floatX>(input_gradient_gemm(dinp, dout, linear, N));
}

void activation_forward(floatX* act, const floatX* pre, Activation activation, int64_t N, int H, bool e4m3_out) {
    activation_pass(act, nullptr, pre, activation, N, H, e4m3_out);
}

void matmul_activation_forward(floatX* act, floatX* pre, const floatX* inp, const Linear& up, Activation activation,
                               int64_t N, Saved saved) {
    const bool is_gelu = activation == Activation::Gelu;
    if (is_gelu && fused_gelu_forward(forward_gemm(pre, inp, up, N), act, saved)) return;
    matmul_forward(pre, inp, up, N);
    auto* slopes = saved == Saved::Derivative ? reinterpret_cast<cuda::SlopeOf<floatX>*>(pre) : nullptr;
    activation_pass(act, slopes, pre, activation, N, is_gelu ? up.OC : up.OC / 2, up.fp8.weight != nullptr);
}

void matmul_activation_backward(floatX* pre, float* dbias, floatX* spare, const floatX* dout, const Linear& down,
                                Activation activation, int64_t N, Fp8Out<e5m2> dpre8, Saved saved) {
    if (activation == Activation::Gelu &&
        fused_gelu_backward(input_gradient_gemm(pre, dout, down, N), pre, dpre8, dbias, saved))
        return;
    matmul_backward_input(spare, dout, down, N);
    profile::mark_pass("activation backward", (activation == Activation::Gelu ? 3 : 5) * N * down.C);
    void* workspace = cuda::scratch(cuda::activation_backward_workspace(N, down.C));
    cuda::activation_backward(pre, dbias, spare, activation, N, down.C, workspace, cuda::stream(), dpre8, saved);
}

void head_backward(const HeadBackward& job) {
    if (!fused_head_backward<floatX>(job)) head_backward_in_passes(job);
}

}  // namespace llmc
