// The norm programs' arrays and references. It holds no kernel.
#include <algorithm>

#include "dev/cuda/norm/common.cuh"
#include "dev/test/norm/reference.h"

namespace llmc::lab {
namespace {

// One op at one shape and precision. Args is NormForward or NormBackward.
template <class Args>
class NormProblem : public Problem {
  public:
    struct Program {
        NormKind kind;
        Residual residual;
        std::vector<NormVariant> variants;
        Launchers<Args> launchers;
    };

    NormProblem(const Program& program, const Shape& shape, DType type)
        : program_(program), N_(shape[0]), C_(shape[1]), type_(type) {}

    bool supports(int number, int block_size) const override {
        const auto variant = std::find_if(program_.variants.begin(), program_.variants.end(),
                                          [&](const NormVariant& listed) { return listed.number == number; });
        if (variant == program_.variants.end()) no_kernel(number);
        const auto pack = static_cast<int64_t>(16 / size_of(type_));
        unsigned met = kAnyShape;
        if (C_ % 2 == 0) met |= kPairs;
        if (C_ % pack == 0) met |= kPacks;
        if (row_threads(C_) <= block_size) met |= kRowInRegisters;
        if (shared_sums_bytes(program_.kind, C_, block_size) <= static_cast<size_t>(device_limits().shared_per_block))
            met |= kSharedSums;
        if (N_ * C_ / pack <= INT32_MAX) met |= kIntIndex;
        return (variant->needs & ~met) == 0;
    }

    void run(int number, int block_size, int set, cudaStream_t stream) override {
        program_.launchers.at(static_cast<size_t>(type_))(number, on_device(set), block_size, stream);
    }

  protected:
    virtual Args on_device(int set) const = 0;

    bool is_layernorm() const { return program_.kind == NormKind::Layer; }

    Args without_tensors() const {
        Args a;
        a.kind = program_.kind;
        a.dtype = a.param_dtype = type_;
        a.C = C_, a.layout = RowLayout::dense(N_, C_);
        return a;
    }

    const Program program_;
    const int64_t N_, C_;
    const DType type_;
};

class ForwardProblem : public NormProblem<NormForward> {
  public:
    // The input's mean is not 0, so that a kernel that forgets it is wrong.
    ForwardProblem(const Program& program, const Shape& shape, DType type, Arrays& arrays)
        : NormProblem(program, shape, type),
          inp_(arrays.input("inp", type, N_ * C_, {-1, 2})),
          residual_(arrays.input("residual", type, is_fused() ? N_ * C_ : 0)),
          weight_(arrays.parameter("weight", type, C_)),
          bias_(arrays.parameter("bias", type, C_)),
          out_(arrays.output("out", type, N_ * C_)),
          sum_(arrays.output("sum", type, is_fused() ? N_ * C_ : 0)),
          mean_(arrays.output("mean", DType::FP32, N_)),
          rstd_(arrays.output("rstd", DType::FP32, N_)) {}

    void compute_reference() override {
        reference_ = norm_test::reference_forward(
            with_inputs(inp_.on_host(), residual_.on_host(), weight_.on_host(), bias_.on_host()));
    }

    std::string mismatch() override {
        std::string wrong = reference_.out.mismatch("out", out_.on_host(), type_);
        if (wrong.empty() && is_fused()) wrong = reference_.sum.mismatch("sum", sum_.on_host(), type_);
        if (wrong.empty() && is_layernorm()) wrong = reference_.mean.mismatch("mean", mean_.on_host(), DType::FP32);
        return wrong.empty() ? reference_.rstd.mismatch("rstd", rstd_.on_host(), DType::FP32) : wrong;
    }

  private:
    bool is_fused() const { return program_.residual == Residual::Added; }

    NormForward with_inputs(const void* inp, const void* residual, const void* weight, const void* bias) const {
        NormForward a = without_tensors();
        a.eps = kEps;
        a.inp = inp, a.residual = is_fused() ? residual : nullptr;
        a.weight = weight, a.bias = is_layernorm() ? bias : nullptr;
        return a;
    }

    NormForward on_device(int set) const override {
        NormForward a = with_inputs(inp_.at(set), residual_.at(set), weight_.at(0), bias_.at(0));
        a.out = out_.at(set), a.sum = is_fused() ? sum_.at(set) : nullptr;
        a.mean = mean_.at<float>(set), a.rstd = rstd_.at<float>(set);
        return a;
    }

    Array &inp_, &residual_, &weight_, &bias_, &out_, &sum_, &mean_, &rstd_;
    norm_test::ForwardReference reference_;
};

class BackwardProblem : public NormProblem<NormBackward> {
  public:
    // The statistics are inputs like any other: the formulas do not need them to be those of the rows.
    BackwardProblem(const Program& program, const Shape& shape, DType type, Arrays& arrays)
        : NormProblem(program, shape, type),
          inp_(arrays.input("inp", type, N_ * C_, {-1, 2})),
          dout_(arrays.input("dout", type, N_ * C_)),
          weight_(arrays.parameter("weight", type, C_)),
          mean_(arrays.input("mean", DType::FP32, N_, {0.4f, 0.6f})),
          rstd_(arrays.input("rstd", DType::FP32, N_, {1.0f, 1.3f})),
          dinp_(arrays.output("dinp", type, N_ * C_)),
          dweight_(arrays.output("dweight", DType::FP32, C_)),
          dbias_(arrays.output("dbias", DType::FP32, C_)),
          workspace_(arrays.workspace(
              std::max(shipped_workspace(without_tensors()), sizeof(float) * max_partials(N_) * kColumnSums * C_))) {}

    void compute_reference() override {
        NormBackward a = without_tensors();
        a.dout = dout_.on_host(), a.inp = inp_.on_host(), a.weight = weight_.on_host();
        a.mean = static_cast<const float*>(mean_.on_host()), a.rstd = static_cast<const float*>(rstd_.on_host());
        reference_ = norm_test::reference_backward(a);
    }

    std::string mismatch() override {
        std::string wrong = reference_.dinp.mismatch("dinp", dinp_.on_host(), type_);
        if (wrong.empty() && is_layernorm()) wrong = reference_.dbias.mismatch("dbias", dbias_.on_host(), DType::FP32);
        return wrong.empty() ? reference_.dweight.mismatch("dweight", dweight_.on_host(), DType::FP32) : wrong;
    }

  private:
    NormBackward on_device(int set) const override {
        NormBackward a = without_tensors();
        a.dout = dout_.at(set), a.inp = inp_.at(set), a.weight = weight_.at(0);
        a.mean = mean_.at<float>(set), a.rstd = rstd_.at<float>(set);
        a.dinp = dinp_.at(set), a.dweight = dweight_.at(set), a.dbias = is_layernorm() ? dbias_.at(set) : nullptr;
        a.workspace = workspace_.at(0);
        return a;
    }

    Array &inp_, &dout_, &weight_, &mean_, &rstd_, &dinp_, &dweight_, &dbias_, &workspace_;
    norm_test::BackwardReference reference_;
};

// `tensors` is how many (N,C) tensors any kernel must read or write.
template <class ProblemOfOp>
Entry entry_of(const std::string& name, int tensors, const typename ProblemOfOp::Program& program) {
    Entry entry;
    entry.name = name;
    entry.axes = "NxC";
    entry.shapes = {{8192, 768}, {65536, 768}};
    for (const NormVariant& v : program.variants) entry.variants.push_back({v.number, v.change, v.block_sizes});
    entry.bytes = [=](const Shape& shape, DType type) { return 1.0 * tensors * shape[0] * shape[1] * size_of(type); };
    entry.make = [=](const Shape& shape, DType type, Arrays& arrays) {
        return std::make_unique<ProblemOfOp>(program, shape, type, arrays);
    };
    return entry;
}

}  // namespace

Entry forward_entry(const std::string& name, NormKind kind, Residual residual, const std::vector<NormVariant>& variants,
                    const Launchers<NormForward>& launchers) {
    return entry_of<ForwardProblem>(name, residual == Residual::Added ? 4 : 2, {kind, residual, variants, launchers});
}

Entry backward_entry(const std::string& name, NormKind kind, const std::vector<NormVariant>& variants,
                     const Launchers<NormBackward>& launchers) {
    return entry_of<BackwardProblem>(name, 3, {kind, Residual::Absent, variants, launchers});
}

int max_partials(int64_t N) { return static_cast<int>(std::min<int64_t>(N, 8 * device_limits().sm_count)); }

}  // namespace llmc::lab
