// head_backward for floatX. On Hopper the softmax is an epilogue of the head's GEMM, in bf16 or in FP8.
#include "llmc/cuda/common/runtime.h"
#include "llmc/cuda/fp8/casts.cuh"
#include "llmc/cuda/matmul/linear.h"
#include "llmc/cuda/matmul/sm90_softmax_fp8.cuh"
#include "llmc/cuda/matmul/sm90_weight_gradient.cuh"
#include "llmc/encoder.cuh"
#include "llmc/ops/profile.h"

namespace llmc {
namespace {

namespace sm90_gemm = cuda::sm90_gemm;

// These are templates so that only a bf16 build compiles the kernels. One that returns false has done nothing.

// sm90_softmax.cuh explains why `inp` and `dinp` are scaled by rows.
template <class Softmax, class Job>
bool in_bf16(const Job& job) {
    const Linear head{job.head.weight, nullptr, job.head.OC, job.head.C, {}};
    const cuda::Gemm logits = cuda::forward_gemm(job.spare, job.inp, head, job.N);
    if (job.cap > 0 || !sm90_gemm::supports(logits) || !cuda::aligned16(job.dinp)) return false;
    Softmax softmax{job.spare, job.inp, head.weight, job.targets, job.losses, job.dloss, static_cast<int>(job.N),
                    head.C,    job.V,   head.OC};
    softmax.use_workspace(cuda::scratch(softmax.workspace_bytes()));
    profile::mark_gemm("product + softmax", job.N, head.C, head.OC);
    sm90_gemm::softmax_forward(logits, softmax, cuda::stream());
    // Not matmul_backward_weight, which may want the scratch memory too.
    if (job.dweight) profile::mark_gemm("weight gradient", job.N, head.C, head.OC);
    const cuda::Gemm weight_gradient{
        job.dweight, DType::FP32, {job.spare, true}, {softmax.scaled_inp, true}, DType::BF16, head.OC, head.C,
        job.N,       nullptr,     job.accumulate};
    if (job.dweight) cuda::run_gemm(weight_gradient);
    matmul_backward_input(job.dinp, job.spare, head, job.N);
    sm90_gemm::scale_rows(job.dinp, softmax, cuda::stream());
    return true;
}

template <class Softmax, class Job>
bool in_fp8(const Job& job) {
    const int N = static_cast<int>(job.N), C = job.head.C, Vp = job.head.OC;
    Linear head = job.head;
    cuda::Gemm logits = cuda::forward_gemm(job.spare, job.inp, head, N);
    if (!head.fp8.weight || N % 16 != 0 || !sm90_gemm::supports(logits)) return false;
    if (!cuda::aligned16(job.dinp, job.dweight, head.weight)) return false;
    const cudaStream_t stream = cuda::stream();
    Softmax softmax{reinterpret_cast<e5m2*>(job.spare),
                    job.inp,
                    head.weight,
                    head.fp8.weight,
                    head.fp8.unscale,
                    job.targets,
                    job.losses,
                    job.dloss,
                    job.cap,
                    N,
                    C,
                    job.V,
                    Vp};
    using Gradient = std::remove_pointer_t<decltype(softmax.weights)>;
    const sm90_gemm::weight_gradient::Launcher<Gradient, Gradient> weight_gradient(N, Vp, C);

    // The weight gradient's workspace is as large as the gradient. e fills only half of `spare`, and the rest often
    // holds it.
    const size_t own_bytes = softmax.lay_out(nullptr), half = size_t{1} * N * Vp;
    const size_t more_bytes =
        job.dweight ? std::max(weight_gradient.workspace_bytes(), cuda::encoder_backward_workspace(N, C)) : 0;
    char* const scratch = static_cast<char*>(cuda::scratch(own_bytes + (more_bytes > half ? more_bytes : 0)));
    void* const more = more_bytes > half ? scratch + own_bytes : reinterpret_cast<char*>(job.spare) + half;
    softmax.lay_out(scratch);

    profile::mark_gemm("product + softmax", N, C, Vp, true);
    logits.a.data = softmax.inp8;
    sm90_gemm::fp8_softmax_forward(logits, softmax, stream);

    if (job.dweight) {
        profile::mark_gemm("weight gradient", N, C, Vp, true);
        cuda::fp8::transpose(softmax.scaled_inp_t, softmax.scaled_inp, N, C, stream);
        weight_gradient.run(job.dweight, false, job.accumulate, job.dloss / Softmax::kInputScale, softmax.weights,
                            softmax.scaled_inp_t, more, stream);
        cuda::encoder_backward(job.dweight, nullptr, softmax.target_terms, softmax.target_rows, 1, N, C, more, stream);
    }

    // This sum is over the vocabulary, and most of its terms are tiny beside the largest.
    profile::mark_gemm("input gradient", N, C, Vp, true);
    head.fp8.dout = {softmax.weights, 1.0f};
    cuda::Gemm input_gradient = cuda::input_gradient_gemm(job.dinp, nullptr, head, N);
    input_gradient.long_sums = true;
    cuda::run_gemm(input_gradient);
    cuda::launch(sm90_gemm::finish_input_gradient_kernel<Softmax>,
                 cuda::with_pdl(cuda::thread_per_item(int64_t{N} * C / 8, stream)), job.dinp, softmax);
    return true;
}

template <class E, class Job>
bool fused([[maybe_unused]] const Job& job) {
    if constexpr (dtype_of<E> == DType::BF16) {
        if (in_fp8<sm90_gemm::Fp8Softmax>(job) || in_bf16<sm90_gemm::Softmax>(job)) return true;
    }
    return false;
}

}  // namespace

void head_backward(const HeadBackward& job) {
    if (!fused<floatX>(job)) head_backward_in_passes(job);
}

}  // namespace llmc
