// Clipping, AdamW on fp32 master weights, and their rounding to floatX, for P parameters.
#include "dev/cuda/harness/lab.h"
#include "llmc/adamw.cuh"

namespace llmc::lab {
namespace {

const UpdateState kStep{{1e-2f, 0.9f, 0.95f, 1e-8f, 0.1f}, 0.5f, 0.25f, 7};
constexpr StepTotals kTotals{3.0f, 4.0f};

__global__ void moments_kernel(OptimizerVectors x, UpdateRule rule, float clipping, int64_t count) {
    const int64_t i = cuda::global_thread();
    if (i >= count) return;
    const float grad = x.grads[i] * clipping;
    x.m[i] += (1 - rule.beta1) * (grad - x.m[i]);
    x.v[i] += (1 - rule.beta2) * (grad * grad - x.v[i]);
}

__global__ void descent_kernel(OptimizerVectors x, UpdateState step, int64_t count) {
    const int64_t i = cuda::global_thread();
    if (i >= count) return;
    const float direction = x.m[i] / step.correction1 / (sqrtf(x.v[i] / step.correction2) + step.rule.eps);
    x.master[i] -= step.rule.learning_rate * (direction + step.rule.weight_decay * x.master[i]);
}

class AdamwProblem : public Problem {
  public:
    AdamwProblem(const Shape& shape, Arrays& arrays)
        : P_(shape[0]),
          params_(arrays.output("params", dtype_of<floatX>, P_)),
          master_(arrays.input("master", DType::FP32, P_)),
          m_(arrays.input("m", DType::FP32, P_)),
          v_(arrays.input("v", DType::FP32, P_, {0.1f, 1})),
          grads_(arrays.input("grads", DType::FP32, P_)),
          state_(1),
          totals_(1) {
        cuda::check(cudaMemcpy(state_.get(), &kStep, sizeof kStep, cudaMemcpyDefault), "upload the rule");
        cuda::check(cudaMemcpy(totals_.get(), &kTotals, sizeof kTotals, cudaMemcpyDefault), "upload the totals");
    }

    bool supports(int variant, int) const override { return variant < 3 || P_ % 4 == 0; }

    void run(int variant, int, int set, cudaStream_t stream) override {
        const OptimizerVectors x{params_.at<floatX>(set), master_.at<float>(set), m_.at<float>(set), v_.at<float>(set),
                                 grads_.at<float>(set)};
        if (variant == 2) return cuda::launch_adamw<1>(x, {{0, P_, true}}, state_.get(), totals_.get(), stream);
        if (variant == 3) return cuda::launch_adamw<4>(x, {{0, P_, true}}, state_.get(), totals_.get(), stream);
        if (variant != 1) no_kernel(variant);
        const cuda::Launch how = cuda::thread_per_item(P_, stream);
        cuda::launch(moments_kernel, how, x, kStep.rule, kStep.rule.clipping(kTotals.grad_norm), P_);
        cuda::launch(descent_kernel, how, x, kStep, P_);
        cuda::launch(cuda::round_weights_kernel<floatX>, how, x.params, x.master, kStep.rounding_seed, P_, 0);
    }

    void compute_reference() override {
        const float *w = on_host(master_), *m = on_host(m_), *v = on_host(v_), *grads = on_host(grads_);
        const UpdateRule& rule = kStep.rule;
        for (int64_t i = P_ - 1; i >= 0; i -= kCheckStep) {
            const double grad = grads[i] / kTotals.grad_norm, mean = rule.beta1 * m[i] + (1 - rule.beta1) * grad;
            const double square = rule.beta2 * v[i] + (1 - rule.beta2) * grad * grad;
            const double direction = mean / kStep.correction1 / (std::sqrt(square / kStep.correction2) + rule.eps);
            want_.push_back({i, w[i] - rule.learning_rate * (direction + rule.weight_decay * w[i]), mean, square});
        }
    }

    std::string mismatch() override {
        const float *w = on_host(master_), *m = on_host(m_), *v = on_host(v_);
        const auto* params = static_cast<const floatX*>(params_.on_host());
        for (const auto& [i, weight, mean, square] : want_) {
            const double error = std::abs(w[i] - weight) + std::abs(m[i] - mean) + std::abs(v[i] - square);
            if (error < 1e-6 && widen(params[i]) == widen(round_stochastically<floatX>(w[i], kStep.rounding_seed, i)))
                continue;
            return format("parameter %lld has weight %g, m %g and v %g, not %g, %g and %g", static_cast<long long>(i),
                          w[i], m[i], v[i], weight, mean, square);
        }
        return "";
    }

  private:
    static constexpr int64_t kCheckStep = 101;
    struct Updated {
        int64_t index;
        double weight, mean, square;
    };
    static const float* on_host(Array& array) { return static_cast<const float*>(array.on_host()); }

    int64_t P_;
    Array &params_, &master_, &m_, &v_, &grads_;
    Kept<UpdateState> state_;
    Kept<StepTotals> totals_;
    std::vector<Updated> want_;
};

}  // namespace
}  // namespace llmc::lab

int main(int argc, char** argv) {
    using namespace llmc;
    return lab::run_lab({"adamw",
                         "P",
                         {{124475904}},
                         {{1, "a kernel each for the moments, the step and the rounding", {0}},
                          {2, "one sweep", {0}},
                          {3, "128-bit loads and stores: the shipped kernel", {0}}},
                         [](const lab::Shape& s, DType type) { return (28.0 + size_of(type)) * s[0]; },
                         [](const lab::Shape& shape, DType type, lab::Arrays& arrays) -> std::unique_ptr<lab::Problem> {
                             lab::require_build_type(type, dtype_of<floatX>);
                             return std::make_unique<lab::AdamwProblem>(shape, arrays);
                         }},
                        argc, argv);
}
