// The launch plans of the CUDA norms, for every width on several GPUs. No kernel runs.
#include "llmc/cuda/layernorm/plan.h"

#include <gtest/gtest.h>

namespace llmc::cuda::norm {
namespace {

constexpr Limits kHopper = {32, 132, 227 << 10, kMaxCluster}, kTuring = {32, 40, 64 << 10, 1};
constexpr Limits kH200 = {32, 132, 227 << 10, kMaxCluster, 0x7fffffff, 4.8e12};
constexpr Limits kGpus[] = {kHopper, kH200, kTuring, {32, 170, 99 << 10, kMaxCluster}, {64, 104, 64 << 10, 1}};

alignas(16) char memory[32];

NormForward forward_of(int64_t N, int64_t C, DType type = DType::BF16) {
    NormForward a;
    a.dtype = a.param_dtype = type, a.C = C, a.layout = RowLayout::dense(N, C);
    a.inp = a.weight = a.bias = a.out = memory;
    return a;
}

NormBackward backward_of(int64_t N, int64_t C, DType type = DType::BF16) {
    NormBackward a;
    a.dtype = type, a.C = C, a.layout = RowLayout::dense(N, C);
    a.inp = a.dout = a.dresidual = a.dinp = memory;
    return a;
}

// Empty, or the rule that a launch breaks.
std::string fault(const RowSplit& split, int block_rows, int max_threads, int64_t packs, const Limits& gpu) {
    const int threads = split.threads * block_rows;
    const int64_t group = int64_t{split.threads} * split.cluster;
    if (threads % gpu.warp_size != 0 || threads < kMinWarps * gpu.warp_size) return "not four or more whole warps";
    if (threads > max_threads) return "too many threads";
    if (split.threads % gpu.warp_size != 0 && gpu.warp_size % split.threads != 0) return "a group straddles warps";
    if (split.cluster > gpu.max_cluster || (split.cluster > 1 && block_rows > 1)) return "a bad cluster";
    if (split.packs > 0 && group * split.packs < packs) return "the row is not covered";
    if (split.packs > 0 && group * certain_packs(split.packs) > packs) return "an untested pack lies beyond the row";
    return {};
}

bool operator==(const RowSplit& a, const RowSplit& b) {
    return a.threads == b.threads && a.cluster == b.cluster && a.packs == b.packs;
}

TEST(NormPlan, EveryWidthHasALegalLaunchThatIgnoresTheBatch) {
    for (const Limits& gpu : kGpus) {
        for (const DType type : {DType::FP32, DType::BF16}) {
            for (int64_t C = 1; C <= 300000; C += C < 600 ? 1 : C < 20000 ? 8 : 184) {
                const int64_t packs = row_packs(C, type);
                for (const int64_t N : {int64_t{1}, int64_t{777}, int64_t{1} << 33}) {
                    const ForwardPlan forward = plan_forward(forward_of(N, C, type), gpu);
                    const bool is_few = forward.kernel == ForwardKernel::FewRows;
                    const int block_rows = is_few ? min_block_rows(forward.split, gpu) : forward.block_rows;
                    ASSERT_EQ(fault(forward.split, block_rows, kMaxThreads, packs, gpu), "") << N << "x" << C;
                    ASSERT_TRUE(forward.split == plan_forward(forward_of(2, C, type), gpu).split) << C;

                    const NormBackward a = backward_of(N, C, type);
                    const BackwardPlan plan = plan_backward(a, gpu);
                    const int max_threads = plan.packed ? max_backward_threads(plan.split.packs) : kMaxThreads;
                    ASSERT_EQ(fault(plan.split, plan.block_rows, max_threads, packs, gpu), "") << N << "x" << C;
                    ASSERT_TRUE(plan.split == plan_backward(backward_of(2, C, type), gpu).split) << C;
                    ASSERT_TRUE(plan.partials >= 1 && plan.partials <= 65535) << N << "x" << C;
                    ASSERT_LE(partial_floats(a, plan) * sizeof(float), workspace_bytes(a, gpu));
                    const size_t ring = plan.packed ? plan.stages * stage_bytes(a, plan.split, plan.block_rows) : 0;
                    ASSERT_LE(ring + reduction_bytes(plan.split, plan.block_rows, gpu), gpu.shared_bytes) << C;
                }
            }
        }
    }
}

TEST(NormPlan, CommonShapesTakeTheFastKernels) {
    for (const int64_t C : {64, 128, 768, 1600, 2816, 3584, 4096, 8192}) {
        for (const Limits& gpu : {kHopper, kTuring}) {
            EXPECT_EQ(plan_forward(forward_of(1, C), gpu).kernel, ForwardKernel::FewRows) << C;
            EXPECT_EQ(plan_forward(forward_of(8192, C), gpu).kernel, ForwardKernel::Registers) << C;
            EXPECT_TRUE(plan_backward(backward_of(8192, C), gpu).packed) << C;
        }
    }
    EXPECT_EQ(plan_forward(forward_of(64, 262144, DType::FP32), kHopper).kernel, ForwardKernel::Registers);
    EXPECT_TRUE(plan_backward(backward_of(64, 65536), kHopper).packed);
}

TEST(NormPlan, AnyMisalignedPointerTakesTheGeneralKernels) {
    for (const auto input : {&NormForward::inp, &NormForward::residual, &NormForward::weight, &NormForward::bias}) {
        NormForward a = forward_of(999, 768);
        a.*input = memory + 8;
        EXPECT_EQ(plan_forward(a, kHopper).kernel, ForwardKernel::General);
    }
    for (const auto output : {&NormForward::out, &NormForward::sum}) {
        NormForward a = forward_of(999, 768);
        a.*output = memory + 8;
        EXPECT_EQ(plan_forward(a, kHopper).kernel, ForwardKernel::General);
    }
    const size_t workspace = workspace_bytes(backward_of(999, 768), kHopper);
    for (const auto input :
         {&NormBackward::dout, &NormBackward::inp, &NormBackward::weight, &NormBackward::dresidual}) {
        NormBackward a = backward_of(999, 768);
        a.*input = memory + 8;
        EXPECT_FALSE(plan_backward(a, kHopper).packed);
        EXPECT_EQ(workspace_bytes(a, kHopper), workspace);
    }
    NormBackward a = backward_of(999, 768);
    a.dinp = memory + 8;
    EXPECT_FALSE(plan_backward(a, kHopper).packed);
}

TEST(NormPlan, OnlyStridesInUseCount) {
    EXPECT_TRUE(is_whole_packs(768, {1, 1, 1, 769, 3, 5}, DType::BF16));
    EXPECT_TRUE(is_whole_packs(768, {2, 2, 2, -768, 0, 8}, DType::BF16));
    EXPECT_TRUE(is_whole_packs(768, {2, 1, 1, 772, 0, 0}, DType::FP32));
    EXPECT_FALSE(is_whole_packs(768, {2, 1, 1, 772, 0, 0}, DType::BF16));
    EXPECT_FALSE(is_whole_packs(768, {2, 2, 1, 768, 4, 0}, DType::BF16));
    EXPECT_FALSE(is_whole_packs(768, {2, 1, 2, 768, 0, 4}, DType::BF16));
    EXPECT_FALSE(is_whole_packs(770, {1, 1, 1, 776, 0, 0}, DType::BF16));
}

}  // namespace
}  // namespace llmc::cuda::norm
