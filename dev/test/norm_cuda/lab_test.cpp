// The lab on the emulator: its harness catches broken kernels, and its norm variants are right.
#include <gtest/gtest.h>

#include <set>

#include "dev/cuda/norm/backward_problem.cuh"
#include "dev/cuda/norm/forward_problem.cuh"

namespace llmc::lab {
namespace {

enum Defect { kNone, kWritesNothing, kWritesNan, kSkipsLastRow, kOverruns, kUnderruns };

// Copies (N, C) floats, with the defect that its variant's number names.
class Copy : public Problem {
  public:
    Copy(const Shape& shape, Arrays& arrays)
        : C_(shape[1]),
          count_(shape[0] * shape[1]),
          inp_(arrays.input("inp", DType::FP32, count_)),
          out_(arrays.output("out", DType::FP32, count_)),
          expected_(count_) {}

    void run(int defect, int, int set, cudaStream_t) override {
        float* out = out_.at<float>(set);
        std::copy_n(inp_.at<float>(set), defect == kWritesNothing ? 0 : count_ - (defect == kSkipsLastRow ? C_ : 0),
                    out);
        if (defect == kWritesNan) out[5] = NAN;
        if (defect == kOverruns) out[count_] = 0;
        if (defect == kUnderruns) out[-1] = 0;
    }
    void compute_reference() override { std::copy_n(inp_.at<float>(0), count_, expected_.value.begin()); }
    std::string mismatch() override { return expected_.mismatch("out", out_.on_host(), DType::FP32); }

  private:
    int64_t C_, count_;
    Array &inp_, &out_;
    norm_test::Expected expected_;
};

// Each broken variant follows a right one, whose output it must not inherit.
TEST(Lab, FailsBrokenKernels) {
    Entry entry;
    entry.make = [](const Shape& shape, DType, Arrays& arrays) { return std::make_unique<Copy>(shape, arrays); };
    const std::pair<Defect, std::string> cases[] = {{kWritesNothing, "out[0] is"},
                                                    {kWritesNan, "out[5] is"},
                                                    {kSkipsLastRow, "out[128] is"},
                                                    {kOverruns, "out was overrun"},
                                                    {kUnderruns, "out was overrun"}};
    for (const auto& [defect, fault] : cases) {
        const std::vector<Variant> variants = {{kNone, "", {0}}, {defect, "", {0}}};
        const std::vector<Trial> trials = check_variants(entry, variants, {3, 64}, DType::FP32);
        ASSERT_EQ(trials.size(), 2u);
        EXPECT_EQ(trials[0].fault, "");
        EXPECT_EQ(trials[1].fault.substr(0, fault.size()), fault);
    }
}

// One precision for each entry, since each costs a compilation.
template <class Kind, class floatX>
void expect_variants_right() {
    Entry entry;
    entry.variants = Kind::variants();
    entry.make = [](const Shape& shape, DType, Arrays& arrays) {
        return std::make_unique<typename Kind::template Of<floatX>>(shape, arrays);
    };
    for (Variant& variant : entry.variants) variant.block_sizes.resize(std::min<size_t>(2, variant.block_sizes.size()));
    for (const Shape& shape : {Shape{37, 768}, Shape{3, 1600}, Shape{5, 33}}) {
        std::set<int> numbers;
        for (const Trial& trial : check_variants(entry, entry.variants, shape, dtype_of<floatX>)) {
            EXPECT_EQ(trial.fault, "") << "variant " << trial.variant->number << " at width " << shape[1];
            numbers.insert(trial.variant->number);
        }
        EXPECT_GE(numbers.size(), shape[1] == 33 ? 6u : 10u);
    }
}

TEST(Lab, LayerNormForward) { expect_variants_right<ForwardEntry<true, false>, bf16>(); }
TEST(Lab, RmsNormForward) { expect_variants_right<ForwardEntry<false, false>, float>(); }
TEST(Lab, FusedResidualForward) { expect_variants_right<ForwardEntry<true, true>, fp16>(); }
TEST(Lab, LayerNormBackward) { expect_variants_right<BackwardEntry<true>, bf16>(); }
TEST(Lab, RmsNormBackward) { expect_variants_right<BackwardEntry<false>, float>(); }

}  // namespace
}  // namespace llmc::lab
