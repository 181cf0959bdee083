// The lab on the emulator: its harness catches broken kernels, and its norm variants are right.
#include <gtest/gtest.h>

#include <set>

#define LLMC_LAB_NO_MAIN
#include "dev/cuda/fused_residual_forward.cu"
#include "dev/cuda/layernorm_backward.cu"
#include "dev/cuda/layernorm_forward.cu"
#include "dev/cuda/rmsnorm_backward.cu"
#include "dev/cuda/rmsnorm_forward.cu"
#include "dev/test/norm/reference.h"

namespace llmc::lab {
namespace {

enum Defect { kNone, kWritesNothing, kWritesNan, kSkipsLastRow, kOverruns, kUnderruns, kDefects };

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
        if (defect >= kDefects) no_kernel(defect);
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

// Lists the numbers below `count`.
Entry copy_entry(int count) {
    Entry entry;
    entry.name = "copy";
    for (int number = 0; number < count; number++) entry.variants.push_back({number, "", {0}});
    entry.make = [](const Shape& shape, DType, Arrays& arrays) { return std::make_unique<Copy>(shape, arrays); };
    return entry;
}

// Each broken variant follows a right one, whose output it must not inherit.
TEST(Lab, FailsBrokenKernels) {
    const Entry entry = copy_entry(kDefects);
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

std::string refusal(const Entry& entry, const std::vector<Variant>& variants) {
    try {
        check_variants(entry, variants, {3, 64}, DType::FP32);
    } catch (const Error& error) {
        return error.what();
    }
    return "accepted";
}

TEST(Lab, RefusesAListedNumberWithNoKernel) {
    const Entry entry = copy_entry(kDefects + 1);
    EXPECT_EQ(refusal(entry, entry.variants).find("variant 6 has no kernel"), 0u);
}

// This is what every program's own switch is held to, each time that it runs.
TEST(Lab, RefusesAProgramThatRunsAKernelForAnUnlistedNumber) {
    const Entry entry = copy_entry(1);
    EXPECT_EQ(refusal(entry, entry.variants).find("copy accepts variant 1, which it does not list"), 0u);
}

// Checking also shows that the program has no kernel for an unlisted number. The shapes are rows of one warp that leave
// the last block part empty, rows of three warps with a short last one, and an odd width.
void expect_variants_right(const Entry& entry) {
    emulator::limits.sm_count = 1;  // so that 37 rows are more than a persistent kernel takes at once
    for (const DType type : {DType::FP32, DType::BF16, DType::FP16}) {
        // The two smallest blocks, and in bf16 the third too, which holds several of the wide rows.
        std::vector<Variant> variants = entry.variants;
        for (Variant& variant : variants) {
            const std::vector<int> all = variant.block_sizes;
            variant.block_sizes.resize(std::min<size_t>(2, all.size()));
            if (type == DType::BF16 && all.size() > 2) variant.block_sizes.push_back(all[2]);
        }
        for (const Shape& shape : {Shape{type == DType::BF16 ? 37 : 7, 768}, Shape{3, 1600}, Shape{5, 33}}) {
            std::set<int> numbers;
            for (const Trial& trial : check_variants(entry, variants, shape, type)) {
                EXPECT_EQ(trial.fault, "") << "variant " << trial.variant->number << ", block " << trial.block_size
                                           << ", width " << shape[1] << ", " << name_of(type);
                numbers.insert(trial.variant->number);
            }
            EXPECT_GE(numbers.size(), shape[1] == 33 ? 6u : entry.variants.size());
        }
    }
}

TEST(Lab, LayerNormForward) { expect_variants_right(layernorm_forward_entry()); }
TEST(Lab, RmsNormForward) { expect_variants_right(rmsnorm_forward_entry()); }
TEST(Lab, FusedResidualForward) { expect_variants_right(fused_residual_forward_entry()); }
TEST(Lab, LayerNormBackward) { expect_variants_right(layernorm_backward_entry()); }
TEST(Lab, RmsNormBackward) { expect_variants_right(rmsnorm_backward_entry()); }

}  // namespace
}  // namespace llmc::lab
