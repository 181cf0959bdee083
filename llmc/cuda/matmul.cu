// The GEMM, MLP and head ops for floatX. Each takes our Hopper kernel where that can do the job and is faster, and
// otherwise cuBLASLt, with the SIMT kernel as the last resort.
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
    // On rows that are not whole packets, cuBLASLt rounds before it adds a bias, but not before it adds to what is
    // there. So the bias goes into the output first.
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

// out (N,OC) = inp (N,C) * weight (OC,C)^T + bias.
template <class Out>
cuda::Gemm forward_gemm(Out* out, const floatX* inp, const Linear& linear, int64_t N) {
    cuda::Gemm p{out, dtype_of<Out>, {inp, false}, {linear.weight, false}, kType, N, linear.OC, linear.C, linear.bias};
    if (!linear.fp8.weight) return p;
    p.a.fp8 = Fp8Format::E4M3;
    p.b = {linear.fp8.weight, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    return p;
}

// dinp (N,C) = dout (N,OC) * weight (OC,C). FP8 tensor cores cannot transpose, so they read a transposed copy.
cuda::Gemm input_gradient_gemm(floatX* dinp, const floatX* dout, const Linear& linear, int64_t N) {
    cuda::Gemm p{dinp, kType, {dout, false}, {linear.weight, true}, kType, N, linear.C, linear.OC};
    if (!linear.fp8.weight) return p;
    p.a = {linear.fp8.dout.data, false, Fp8Format::E5M2};
    p.b = {linear.fp8.transposed, false, Fp8Format::E4M3};
    p.unscale = linear.fp8.unscale;
    p.alpha_beta.alpha = 1.0f / linear.fp8.dout.scale;
    return p;
}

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

template <class E>
bool fused_activation_forward(const cuda::Gemm& gemm, E* act, Activation activation, Saved saved) {
    return with_activation(activation, [&](auto traits) {
        using F = cuda::ActivationFunctor<decltype(traits)::kind, E>;
        constexpr bool kHasEpilogue = dtype_of<E> == DType::BF16 && !F::gated;
        if constexpr (kHasEpilogue) {
            if (!sm90_gemm::supports(gemm) || !cuda::aligned16(act)) return false;
            static const std::string name = format("product + %s", F::name);
            profile::mark_gemm(name.c_str(), gemm.M, gemm.K, gemm.N, gemm.is_fp8());
            const auto run = saved == Saved::Derivative ? sm90_gemm::run_with_activation<F, Saved::Derivative, E>
                                                        : sm90_gemm::run_with_activation<F, Saved::Input, E>;
            run(gemm, act, cuda::stream());
        }
        return kHasEpilogue;
    });
}

template <class E>
bool fused_activation_backward(const cuda::Gemm& gemm, E* pre, Fp8Out<e5m2> dpre8, float* dbias, Activation activation,
                               Saved saved) {
    return with_activation(activation, [&](auto traits) {
        using F = cuda::ActivationFunctor<decltype(traits)::kind, E>;
        constexpr bool kHasEpilogue = dtype_of<E> == DType::BF16 && !F::gated;
        if constexpr (kHasEpilogue) {
            if (!sm90_gemm::supports(gemm)) return false;
            static const std::string name = format("input gradient + %s", F::name);
            profile::mark_gemm(name.c_str(), gemm.M, gemm.N, gemm.K, gemm.is_fp8());
            void* workspace = cuda::scratch(sm90_gemm::activation_epilogue_workspace(gemm.M, gemm.N));
            const auto run = saved == Saved::Derivative
                                 ? sm90_gemm::run_with_activation_backward<F, Saved::Derivative, E>
                                 : sm90_gemm::run_with_activation_backward<F, Saved::Input, E>;
            run(gemm, pre, dpre8, dbias, workspace, cuda::stream());
        }
        return kHasEpilogue;
    });
}

// sm90_softmax.cuh explains why `inp` and `dinp` are scaled by rows.
template <class E, class Job>
bool fused_head_backward(const Job& job) {
    if constexpr (dtype_of<E> == DType::BF16) {
        const cuda::Gemm logits = forward_gemm(job.spare, job.inp, job.head, job.N);
        if (!sm90_gemm::supports(logits) || !cuda::aligned16(job.dinp)) return false;
        sm90_gemm::Softmax softmax{job.spare,  job.inp,    job.head.weight,         job.targets,
                                   job.losses, job.dloss,  static_cast<int>(job.N), job.head.C,
                                   job.V,      job.head.OC};
        softmax.use_workspace(cuda::scratch(softmax.workspace_bytes()));
        profile::mark_gemm("product + softmax", job.N, job.head.C, job.head.OC);
        sm90_gemm::softmax_forward(logits, softmax, cuda::stream());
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
        sm90_gemm::scale_rows(job.dinp, softmax, cuda::stream());
    }
    return dtype_of<E> == DType::BF16;
}

void activation_pass(floatX* act, cuda::DerivativeOf<floatX>* derivatives, const floatX* pre, Activation activation,
                     int64_t N, int H, bool e4m3_out) {
    profile::mark_pass("activation", (is_gated(activation) || derivatives ? 3 : 2) * N * H);
    if (e4m3_out)
        return cuda::activation_forward(reinterpret_cast<e4m3*>(act), pre, activation, N, H, cuda::stream(),
                                        derivatives);
    cuda::activation_forward(act, pre, activation, N, H, cuda::stream(), derivatives);
}

}  // namespace

std::shared_ptr<const PackedMatrix> pack_matrix(const floatX*, int, int, WeightFormat format) {
    const auto refuse = [](const char* name) {
        fail("this CUDA build holds weights as %s only; %s weights need --device cpu", name_of(kType), name);
    };
    switch (format) {
        case WeightFormat::Native: break;
        case WeightFormat::BF16:
            if (kType != DType::BF16) refuse("bf16");
            break;
        case WeightFormat::Int8: refuse("int8");
    }
    return nullptr;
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
    if (fused_activation_forward(forward_gemm(pre, inp, up, N), act, activation, saved)) return;
    matmul_forward(pre, inp, up, N);
    auto* derivatives = saved == Saved::Derivative ? reinterpret_cast<cuda::DerivativeOf<floatX>*>(pre) : nullptr;
    activation_pass(act, derivatives, pre, activation, N, is_gated(activation) ? up.OC / 2 : up.OC,
                    up.fp8.weight != nullptr);
}

void matmul_activation_backward(floatX* pre, float* dbias, floatX* spare, const floatX* dout, const Linear& down,
                                Activation activation, int64_t N, Fp8Out<e5m2> dpre8, Saved saved) {
    if (fused_activation_backward(input_gradient_gemm(pre, dout, down, N), pre, dpre8, dbias, activation, saved))
        return;
    matmul_backward_input(spare, dout, down, N);
    profile::mark_pass("activation backward", (is_gated(activation) ? 5 : 3) * N * down.C);
    void* workspace = cuda::scratch(cuda::activation_backward_workspace(N, down.C));
    cuda::activation_backward(pre, dbias, spare, activation, N, down.C, workspace, cuda::stream(), dpre8, saved);
}

void head_backward(const HeadBackward& job) {
    if (!fused_head_backward<floatX>(job)) head_backward_in_passes(job);
}

}  // namespace llmc
