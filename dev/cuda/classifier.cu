// Softmax, the loss and their gradient in place, as a pass of its own. On Hopper a training step has no such pass:
// llmc/cuda/matmul/sm90_softmax.cuh does this within the head's GEMMs.
#include "dev/cuda/harness/lab.h"
#include "llmc/classifier.cuh"

namespace llmc::lab {
namespace {

template <class E>
class ClassifierProblem : public Problem {
  public:
    ClassifierProblem(const Shape& shape, Arrays& arrays)
        : N_(shape[0]),
          V_(static_cast<int>(shape[1])),
          Vp_(static_cast<int>(round_up(V_, 128))),
          logits_(arrays.input("logits", dtype_of<E>, N_ * Vp_, {-4, 4})),
          losses_(arrays.output("losses", DType::FP32, N_)),
          targets_(N_) {
        std::vector<int> targets(N_);
        for (int64_t n = 0; n < N_; n++) targets[n] = target(n);
        cuda::check(cudaMemcpy(targets_.get(), targets.data(), N_ * sizeof(int), cudaMemcpyDefault), "upload targets");
    }

    bool supports(int variant, int block) const override {
        if (variant == 4 && block < cuda::classifier_threads(Vp_ * sizeof(E))) return false;
        return variant < 3 || Vp_ * sizeof(E) + 1024 <= static_cast<size_t>(cuda::device_limits().shared_per_block);
    }

    void run(int variant, int block, int set, cudaStream_t stream) override {
        using cuda::RowPlace;
        constexpr int W = cuda::Packed128<E>::size;
        const cuda::Classification<E> job{
            logits_.at<E>(set), losses_.at<float>(set), targets_.get(), kDloss, N_, V_, Vp_};
        if (variant == 1) return cuda::launch_classifier<1, RowPlace::Global>(job, block, stream);
        if (variant == 2) return cuda::launch_classifier<W, RowPlace::Global>(job, block, stream);
        if (variant == 3) return cuda::launch_classifier<W, RowPlace::Shared>(job, block, stream);
        if (variant == 4) return cuda::launch_classifier<W, RowPlace::Registers>(job, block, stream);
        no_kernel(variant);
    }

    void compute_reference() override {
        const auto* logits = static_cast<const E*>(logits_.on_host());
        for (int64_t n = N_ - 1; n >= 0; n -= kRowStep) {
            std::vector<double>& p = softmaxes_.emplace_back(Vp_);
            double sum = 0;
            for (int v = 0; v < V_; v++) sum += p[v] = std::exp(widen(logits[n * Vp_ + v]));
            for (double& share : p) share /= sum;
        }
    }

    std::string mismatch() override {
        const auto* dlogits = static_cast<const E*>(logits_.on_host());
        const auto* losses = static_cast<const float*>(losses_.on_host());
        int64_t n = N_ - 1;
        for (const std::vector<double>& p : softmaxes_) {
            if (!(std::abs(losses[n] + std::log(p[target(n)])) < 1e-4))
                return format("loss %d is %g", static_cast<int>(n), losses[n]);
            for (int v = 0; v < Vp_; v++) {
                const double want = kDloss * (p[v] - (v == target(n))), got = widen(dlogits[n * Vp_ + v]);
                const double slack = (sizeof(E) == 2 ? 0x1.1p-8 : 1e-5) * std::abs(want) + 1e-7;
                if (!(std::abs(got - want) <= slack))
                    return format("dlogits[%d][%d] is %g, not %g", static_cast<int>(n), v, got, want);
            }
            n -= kRowStep;
        }
        return "";
    }

  private:
    static constexpr float kDloss = 4;
    static constexpr int64_t kRowStep = 97;  // between the rows that are checked
    int target(int64_t n) const { return static_cast<int>(n * 7919 % V_); }

    int64_t N_;
    int V_, Vp_;
    Array &logits_, &losses_;
    Kept<int> targets_;
    std::vector<std::vector<double>> softmaxes_;
};

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_lab(
        {"classifier",
         "NxV",
         {{4096, 50257}},
         {{1, "a block to a row, which it reads three times", {256, 512, 1024}},
          {2, "128-bit loads and stores", {256, 512, 1024}},
          {3, "the row waits in shared memory: one read and one write", {256, 512, 1024}},
          {4, "the row moves on to registers, and the next one loads meanwhile. The shipped kernel", {512}}},
         [](const lab::Shape& s, DType type) { return 2.0 * s[0] * round_up(s[1], 128) * size_of(type); },
         lab::make_problem<lab::ClassifierProblem>},
        argc, argv);
}
