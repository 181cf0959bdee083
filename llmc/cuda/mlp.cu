// The MLP's ops for floatX. An activation is an epilogue of our Hopper GEMM where that can do the job, and otherwise a
// pass of its own.
#include "llmc/activation.cuh"
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/matmul/linear.h"
#include "llmc/cuda/matmul/sm90_gated.cuh"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

namespace sm90_gemm = cuda::sm90_gemm;

// A derivative is saved only where Hopper's epilogues can use it. A pass of its own has time to compute one again, and
// would be slowed by writing it.
Saved worth_saving(Saved asked) {
    return dtype_of<floatX> == DType::BF16 && cuda::device_limits().arch == 90 ? asked : Saved::Input;
}

// These two are templates so that only a bf16 build compiles the kernels. One that returns false has done nothing.
template <class F, class E>
bool fused_forward([[maybe_unused]] const cuda::Gemm& gemm, [[maybe_unused]] E* act, [[maybe_unused]] Saved saved,
                   [[maybe_unused]] float act_scale) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (!sm90_gemm::supports(gemm) || !cuda::aligned16(act)) return false;
        if (F::gated && (gemm.bias || gemm.N % (gemm.is_fp8() ? 32 : 16) != 0)) return false;
        static const std::string name = format("product + %s", F::name);
        profile::mark_gemm(name.c_str(), gemm.M, gemm.K, gemm.N, gemm.is_fp8());
        if constexpr (F::gated) {
            sm90_gemm::run_with_gate<F>(gemm, act, saved, cuda::stream(), act_scale);
        } else if (saved == Saved::Derivative) {
            sm90_gemm::run_with_activation<F, Saved::Derivative>(gemm, act, cuda::stream(), act_scale);
        } else {
            sm90_gemm::run_with_activation<F, Saved::Input>(gemm, act, cuda::stream(), act_scale);
        }
    }
    return dtype_of<E> == DType::BF16;
}

template <class E>
struct Backward {
    E* pre;
    const E* act;
    Fp8Out<e5m2> dpre8;
    float* dbias;
    Saved saved;

    template <class F>
    bool fused([[maybe_unused]] const cuda::Gemm& gemm) const {
        if constexpr (dtype_of<E> == DType::BF16) {
            const bool sums_columns = !F::gated && !(F::invertible && gemm.is_fp8());
            if (!sm90_gemm::supports(gemm) || (dbias && !sums_columns)) return false;
            if (F::invertible && !cuda::aligned16(act)) return false;
            static const std::string name = format("input gradient + %s", F::name);
            profile::mark_gemm(name.c_str(), gemm.M, gemm.N, gemm.K, gemm.is_fp8());
            if constexpr (F::gated) {
                sm90_gemm::run_with_gate_backward<F>(gemm, pre, dpre8, saved, cuda::stream());
            } else {
                // An invertible activation reads `act` whatever was saved, so one kernel serves.
                constexpr Saved kOther = F::invertible ? Saved::Derivative : Saved::Input;
                const auto run = saved == Saved::Derivative
                                     ? sm90_gemm::run_with_activation_backward<F, Saved::Derivative, E>
                                     : sm90_gemm::run_with_activation_backward<F, kOther, E>;
                void* workspace = cuda::scratch(sm90_gemm::activation_epilogue_workspace(gemm.M, gemm.N));
                run(gemm, pre, act, dpre8, dbias, workspace, cuda::stream());
            }
        }
        return dtype_of<E> == DType::BF16;
    }
};

void activation_pass(floatX* act, cuda::DerivativeOf<floatX>* derivatives, const floatX* pre, Activation activation,
                     int64_t N, int H, bool e4m3_out, float act_scale) {
    profile::mark_pass("activation", (is_gated(activation) || derivatives ? 3 : 2) * N * H);
    if (e4m3_out) {
        return cuda::activation_forward(reinterpret_cast<e4m3*>(act), pre, activation, N, H, cuda::stream(),
                                        derivatives, act_scale);
    }
    cuda::activation_forward(act, pre, activation, N, H, cuda::stream(), derivatives);
}

}  // namespace

void activation_forward(floatX* act, const floatX* pre, Activation activation, int64_t N, int H, bool e4m3_out,
                        float act_scale) {
    activation_pass(act, nullptr, pre, activation, N, H, e4m3_out, act_scale);
}

void matmul_activation_forward(floatX* act, floatX* pre, const floatX* inp, const Linear& up, Activation activation,
                               int64_t N, Saved saved) {
    if (up.read_only && cuda::skinny_activation_forward(act, inp, up, activation, N)) return;
    const Linear plain = cuda::unpacked(up);
    saved = worth_saving(saved);
    with_activation(activation, [&](auto traits) {
        using F = cuda::ActivationFunctor<decltype(traits)::kind, floatX>;
        floatX* const kept = F::gated && up.read_only ? nullptr : pre;
        if (fused_forward<F>(cuda::forward_gemm(kept, inp, plain, N), act, saved, up.fp8.act_scale)) return;
        matmul_forward(pre, inp, plain, N);
        const bool saves_derivatives = saved == Saved::Derivative && !F::invertible;
        auto* derivatives = saves_derivatives ? reinterpret_cast<cuda::DerivativeOf<floatX>*>(pre) : nullptr;
        activation_pass(act, derivatives, pre, activation, N, F::gated ? up.OC / 2 : up.OC, up.fp8.weight != nullptr,
                        up.fp8.act_scale);
    });
}

void matmul_activation_backward(floatX* pre, float* dbias, floatX* spare, const floatX* dout, const Linear& down,
                                Activation activation, int64_t N, Fp8Out<e5m2> dpre8, Saved saved) {
    saved = worth_saving(saved);
    with_activation(activation, [&](auto traits) {
        using F = cuda::ActivationFunctor<decltype(traits)::kind, floatX>;
        const Backward<floatX> backward{pre, spare, dpre8, dbias, saved};
        if (backward.fused<F>(cuda::input_gradient_gemm(pre, dout, down, N))) return;
        matmul_backward_input(F::invertible ? pre : spare, dout, down, N);  // into whichever the pass does not need
        profile::mark_pass("activation backward", (F::gated ? 5 : 3) * N * down.C);
        void* workspace = cuda::scratch(cuda::activation_backward_workspace(N, down.C));
        cuda::activation_backward(pre, dbias, spare, activation, N, down.C, workspace, cuda::stream(), dpre8, saved);
    });
}

}  // namespace llmc
