// The GEMMs of a block, through cuBLASLt with a pass for what follows, and by our own Hopper kernels. N rows of C
// channels become OC. The FP8 variants read copies that were rounded beforehand, as a step's kernels do.
#include "dev/cuda/harness/lab.h"
#include "llmc/cuda/fp8/casts.cuh"
#include "llmc/cuda/matmul/sm90_activation.cuh"
#include "llmc/cuda/matmul/sm90_weight_gradient.cuh"

namespace llmc::lab {
namespace {

using namespace cuda;
namespace own = sm90_gemm;
using GeluFunctor = ActivationFunctor<Activation::Gelu, bf16>;

enum class Op { Forward, Gelu, GeluBackward, WeightGradient };
enum VariantId { kLibrary = 1, kOwn, kLibraryFp8, kOwnFp8 };

template <class F>
__global__ void round_kernel(F* to, const bf16* from, int64_t count) {
    if (global_thread() * 8 < count) store_span(to + global_thread() * 8, load_span<8>(from + global_thread() * 8));
}

// An operand in bf16, and in FP8 as it is and transposed.
template <class F>
struct Matrix {
    Matrix(const Array& values, int64_t rows, int columns)
        : wide(values),
          width(columns),
          host(rows * columns),
          rounded(2 * rows * columns),
          transposed(rounded.get() + rows * columns) {
        check(cudaMemcpy(host.data(), wide.at(0), host.size() * sizeof(bf16), cudaMemcpyDefault), "download a factor");
        launch(round_kernel<F>, thread_per_item(rows * columns / 8, nullptr), rounded.get(), wide.at<bf16>(0),
               rows * columns);
        fp8::transpose(transposed, rounded.get(), rows, columns, nullptr);
    }
    double at(int64_t row, int64_t column, bool in_fp8) const {
        const float value = widen(host[row * width + column]);
        return in_fp8 ? widen(to_fp8<F>(value)) : value;
    }

    const Array& wide;
    int64_t width;
    std::vector<bf16> host;
    Kept<F> rounded;
    F* transposed;
};

template <Op kOp>
class MatmulProblem : public Problem {
    static constexpr bool kGelu = kOp == Op::Gelu || kOp == Op::GeluBackward;
    static constexpr bool kOfWeights = kOp == Op::WeightGradient, kBackward = kOp == Op::GeluBackward;
    using Left = std::conditional_t<kOfWeights || kBackward, e5m2, e4m3>;

  public:
    // The result is (M,N), a sum over K.
    MatmulProblem(const Shape& s, Arrays& arrays)
        : M_(kOfWeights ? s[2] : s[0]),
          N_(static_cast<int>(kOfWeights || kBackward ? s[1] : s[2])),
          K_(s[0] * s[1] * s[2] / M_ / N_),
          a_(arrays.input("a", DType::BF16, M_ * K_), kOfWeights ? K_ : M_, static_cast<int>(kOfWeights ? M_ : K_)),
          b_(arrays.input("b", DType::BF16, N_ * K_, {-0.25f, 0.25f}), kOfWeights || kBackward ? K_ : N_,
             static_cast<int>(kOfWeights || kBackward ? N_ : K_)),
          bias_(arrays.parameter("bias", DType::BF16, N_)),
          one_(arrays.parameter("unscale", DType::FP32, 1, {1, 1})),
          dbias_(arrays.parameter("dbias", DType::FP32, N_)),
          out_(kBackward ? arrays.input("pre", DType::BF16, M_ * N_, {-3, 3})
                         : arrays.output("out", kOfWeights ? DType::FP32 : DType::BF16, M_ * N_)),
          act_(arrays.output("act", DType::BF16, kGelu ? M_ * N_ : 1)),
          dpre8_(arrays.output("dpre8", DType::BF16, kBackward ? M_ * N_ / 2 : 1)),
          workspace_(arrays.workspace(
              kOfWeights
                  ? std::max(split<bf16, bf16>().workspace_bytes(), split<e5m2, e4m3>().workspace_bytes())
                  : std::max(own::activation_epilogue_workspace(M_, N_), activation_backward_workspace(M_, N_)))) {}

    bool supports(int variant, int) const override {
        const int arch = device_limits().arch;
        return variant == kLibrary || (variant == kLibraryFp8 ? arch >= 89 : arch == 90);
    }

    void run(int variant, int, int set, cudaStream_t stream) override {
        in_fp8_ = variant >= kLibraryFp8;
        if (variant == kLibrary || variant == kLibraryFp8) return by_library(set, stream);
        if (variant != kOwn && variant != kOwnFp8) no_kernel(variant);
        by_own_kernel(set, stream);
    }

    void compute_reference() override {
        const auto* bias = static_cast<const bf16*>(bias_.on_host());
        const auto* pre = kBackward ? static_cast<const bf16*>(out_.on_host()) : nullptr;
        for (int64_t i = 0; i < kSamples; i++) {
            const int64_t m = sample(i) / N_, n = sample(i) % N_;
            for (const bool in_fp8 : {false, true}) {
                double sum = kOfWeights || kBackward ? 0 : widen(bias[n]);
                for (int64_t k = 0; k < K_; k++) {
                    sum += (kOfWeights ? a_.at(k, m, in_fp8) : a_.at(m, k, in_fp8)) *
                           (kOfWeights || kBackward ? b_.at(k, n, in_fp8) : b_.at(n, k, in_fp8));
                }
                const double x = pre ? widen(pre[sample(i)]) : 0,
                             derivative = (exact_gelu(x + 1e-5) - exact_gelu(x - 1e-5)) / 2e-5;
                want_[in_fp8].push_back(kOp == Op::Gelu ? exact_gelu(sum) : kBackward ? sum * derivative : sum);
            }
        }
    }

    std::string mismatch() override {
        const void* got = (kOp == Op::Gelu ? act_ : kBackward && in_fp8_ ? dpre8_ : out_).on_host();
        const double usual = std::sqrt(K_) / 12;  // the size of a sum
        for (int64_t i = 0; i < kSamples; i++) {
            using Narrow = std::conditional_t<kBackward, e5m2, e4m3>;
            const int64_t at = sample(i);
            const double value = kOfWeights         ? static_cast<const float*>(got)[at]
                                 : kGelu && in_fp8_ ? widen(static_cast<const Narrow*>(got)[at])
                                                    : widen(static_cast<const bf16*>(got)[at]);
            const double want = want_[in_fp8_][i], rounding = kGelu && in_fp8_ ? 0.14 : 0.01;
            if (!(std::abs(value - want) <= rounding * std::abs(want) + (in_fp8_ ? 0.05 : 0.005) * usual)) {
                return format("element %lld is %g, not %g", static_cast<long long>(at), value, want);
            }
        }
        return "";
    }

  private:
    static constexpr int64_t kSamples = 200;
    int64_t sample(int64_t i) const { return (M_ * N_ - 1) - i * 2654435761 % (M_ * N_); }
    static double exact_gelu(double x) {
        return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    }

    template <class Wide, class Narrow>
    own::weight_gradient::Launcher<Wide, Narrow> split() const {
        return {K_, static_cast<int>(M_), N_};
    }

    Gemm describe(void* out, int set) const {
        Gemm p{out,
               out_.type(),
               {a_.wide.at(set), kOfWeights},
               {b_.wide.at(set), kOfWeights || kBackward},
               DType::BF16,
               M_,
               N_,
               K_};
        if (!kOfWeights && !kBackward) p.bias = bias_.at(0);
        if (!in_fp8_) return p;
        p.a = {p.a.transposed ? a_.transposed : a_.rounded.get(), false,
               kOfWeights || kBackward ? Fp8Format::E5M2 : Fp8Format::E4M3};
        p.b = {p.b.transposed ? b_.transposed : b_.rounded.get(), false, Fp8Format::E4M3};
        p.unscale = one_.at<float>(0);
        return p;
    }

    void by_library(int set, cudaStream_t stream) const {
        if (kOfWeights && in_fp8_) {
            fp8::transpose(a_.transposed, a_.rounded.get(), K_, static_cast<int>(M_), stream);
            fp8::transpose(b_.transposed, b_.rounded.get(), K_, N_, stream);
        }
        if (!cublas_gemm(describe((kBackward ? act_ : out_).at(set), set), false, stream))
            fail("cuBLASLt declines this shape");
        if (kOp == Op::Gelu && in_fp8_)
            activation_forward(act_.at<e4m3>(set), out_.at<bf16>(set), Activation::Gelu, M_, N_, stream);
        if (kOp == Op::Gelu && !in_fp8_)
            activation_forward(act_.at<bf16>(set), out_.at<bf16>(set), Activation::Gelu, M_, N_, stream);
        if (!kBackward) return;
        activation_backward(out_.at<bf16>(set), dbias_.at<float>(0), act_.at<bf16>(set), Activation::Gelu, M_, N_,
                            workspace_.at(0), stream, {in_fp8_ ? dpre8_.at<e5m2>(set) : nullptr});
    }

    void by_own_kernel(int set, cudaStream_t stream) const {
        const Gemm p = describe(out_.at(set), set);
        if constexpr (kOfWeights) {
            float* out = out_.at<float>(set);
            if (!in_fp8_)
                return split<bf16, bf16>().run(out, false, false, 1, a_.wide.template at<bf16>(set),
                                               b_.wide.template at<bf16>(set), workspace_.at(0), stream);
            fp8::transpose(b_.transposed, b_.rounded.get(), K_, N_, stream);
            split<e5m2, e4m3>().run(out, false, false, 1, a_.rounded.get(), b_.transposed, workspace_.at(0), stream);
        } else if constexpr (kBackward) {
            own::run_with_activation_backward<GeluFunctor, Saved::Input>(p, out_.at<bf16>(set), act_.at<bf16>(set),
                                                                         {dpre8_.at<e5m2>(set)}, dbias_.at<float>(0),
                                                                         workspace_.at(0), stream);
        } else if constexpr (kGelu) {
            own::run_with_activation<GeluFunctor, Saved::Input>(p, act_.at<bf16>(set), stream);
        } else {
            own::run_without_epilogue<bf16>(p, stream);
        }
    }

    int64_t M_;
    int N_;
    int64_t K_;
    Matrix<Left> a_;
    Matrix<e4m3> b_;
    Array &bias_, &one_, &dbias_, &out_, &act_, &dpre8_, &workspace_;
    std::vector<double> want_[2];  // from the bf16 operands, and from the FP8 ones
    bool in_fp8_ = false;
};

template <Op kOp>
Entry entry(const char* name, std::vector<Shape> shapes, const char* library, const char* ours) {
    return {name,
            "NxCxOC",
            std::move(shapes),
            {{kLibrary, library, {0}}, {kOwn, ours, {0}}, {kLibraryFp8, "1 in FP8", {0}}, {kOwnFp8, "2 in FP8", {0}}},
            [](const Shape& s, DType) { return 2.0 * (s[0] * (s[1] + s[2]) + s[1] * s[2]); },
            [](const Shape& shape, DType type, Arrays& arrays) -> std::unique_ptr<Problem> {
                if (type != DType::BF16 || (shape[0] | shape[1] | shape[2]) % 16 != 0)
                    fail("this entry takes bf16, and multiples of 16");
                return std::make_unique<MatmulProblem<kOp>>(shape, arrays);
            },
            [](const Shape& s) { return 2.0 * s[0] * s[1] * s[2]; }};
}

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    using namespace llmc::lab;
    return run_named_entry(
        {entry<Op::Forward>("forward", {{65536, 768, 2304}, {65536, 768, 768}, {65536, 3072, 768}}, "cuBLASLt",
                            "our kernel"),
         entry<Op::Gelu>("gelu", {{65536, 768, 3072}, {16384, 1600, 6400}}, "cuBLASLt, then a pass for GELU",
                         "GELU between the steps of the next tile"),
         entry<Op::GeluBackward>("gelu_backward", {{65536, 3072, 768}, {16384, 6400, 1600}},
                                 "cuBLASLt, then a pass for the derivative and the bias gradient",
                                 "both between the steps of the next tile"),
         entry<Op::WeightGradient>("weight_gradient", {{65536, 768, 2304}, {65536, 768, 768}, {65536, 768, 3072}},
                                   "cuBLASLt, after transposing any FP8 factor",
                                   "the sum split evenly; only the narrow FP8 factor is transposed")},
        argc, argv);
}
