// The CUDA norm kernels against the double-precision reference, on a GPU or on the emulator.
#include <gtest/gtest.h>

#include <memory>
#include <random>

#include "dev/test/norm/check.h"
#include "dev/test/norm_cuda/gpu.h"

namespace llmc::norm_test {
namespace {

constexpr NormKind kKinds[] = {NormKind::Layer, NormKind::Rms};
constexpr DType kTypes[] = {DType::FP32, DType::BF16, DType::FP16};

void expect_right(Gpu& gpu, const Case& test) {
    EXPECT_EQ(check_forward(gpu, test), "") << "forward " << test.name();
    EXPECT_EQ(check_backward(gpu, test), "") << "backward " << test.name();
}

// Like sm_75: no clusters, and room for one or two stages of the ring.
void make_old_gpu(Gpu& gpu) {
    gpu.limits.sm_count = 2;
    gpu.limits.shared_bytes = 64 << 10;
    gpu.limits.max_cluster = 1;
}

TEST(NormCuda, SmallCases) {
    Gpu gpu;
    for (const NormKind kind : kKinds) {
        for (const DType type : kTypes) {
            for (const Case& test : small_cases(kind, type)) expect_right(gpu, test);
        }
    }
}

TEST(NormCuda, WideRowsAndManyRows) {
    Gpu gpu;
    for (const NormKind kind : kKinds) {
        for (const DType type : kTypes) {
            if (Gpu::is_emulator() && (kind != NormKind::Layer || type != DType::BF16)) continue;
            for (const Case& test : large_cases(kind, type)) expect_right(gpu, test);
        }
    }
}

// Each group takes several rows, so the ring wraps and the mbarriers are used again.
TEST(NormCuda, PersistentGroupsTakeManyRows) {
    Gpu gpu;
    gpu.limits.sm_count = 2;
    for (const auto& [N, C] : {std::pair{700, 64}, {101, 768}, {45, 1600}, {13, 8192}, {6, 8200}, {6, 32768}}) {
        expect_right(gpu, dense_case(NormKind::Layer, DType::BF16, N, C, kFused | kOverResidual | kFloatGrads));
    }
    expect_right(gpu, dense_case(NormKind::Rms, DType::FP32, 6, 20000, kWeight | kOverInput));
}

TEST(NormCuda, AGpuWithoutClustersOrMuchSharedMemory) {
    Gpu gpu;
    make_old_gpu(gpu);
    for (const auto& [N, C] : {std::pair{50, 768}, {7, 8192}, {3, 16384}, {2, 65536}, {2, 70000}}) {
        expect_right(gpu, dense_case(NormKind::Layer, DType::BF16, N, C, kFused));
        expect_right(gpu, dense_case(NormKind::Rms, DType::FP32, N, C, kWeight));
    }
}

TEST(NormCuda, MoreRowsThanTheGridHolds) {
    Gpu gpu;
    gpu.limits.sm_count = 1;
    gpu.limits.max_grid = 2;
    for (const auto& [N, C] : {std::pair{27, 768}, {27, 770}, {600, 8}, {3, 16384}}) {
        expect_right(gpu, dense_case(NormKind::Layer, DType::BF16, N, C, kFused));
    }
}

TEST(NormCuda, RandomShapesAndForms) {
    Gpu gpu;
    const cuda::norm::Limits own = gpu.limits;
    std::mt19937 random(3);
    const auto below = [&](size_t bound) { return static_cast<int64_t>(random() % bound); };
    for (int trial = 0; trial < (Gpu::is_emulator() ? 100 : 500); trial++) {
        const int64_t C = (below(4) == 0 ? 2 : 8) * (1 + below(size_t{2} << below(11)));
        const int64_t N = 1 + below(1 + 20000 / (C + 300));
        const NormKind kind = kKinds[below(2)];
        const unsigned plain = (kind == NormKind::Layer ? kAffine : kWeight) | (below(2) ? kResidual | kSum : 0);
        const unsigned form = below(2) ? plain : kForms[below(std::size(kForms))];
        gpu.limits = own;
        gpu.limits.sm_count = 1 + static_cast<int>(below(8));
        if (below(4) == 0) make_old_gpu(gpu);
        expect_right(gpu, dense_case(kind, kTypes[below(3)], N, C, form));
    }
}

// ---- The same bits

// One row goes to the few-rows kernel, and many to the register kernel.
TEST(NormCuda, RowsDoNotDependOnTheBatch) {
    Gpu gpu;
    const std::vector<int64_t> batches = {1, 255, 256, 4096}, few = {1, gpu.limits.sm_count + 1};
    for (const NormKind kind : kKinds) {
        const unsigned form = kind == NormKind::Layer ? kFused : kWeight;
        EXPECT_EQ(check_rows_are_independent(gpu, dense_case(kind, DType::FP32, 0, 40, form), batches), "");
        for (const int64_t C : {768, 770, 1600, 2816, 4096, 7000}) {
            for (const DType type : {DType::FP32, DType::BF16}) {
                EXPECT_EQ(check_rows_are_independent(gpu, dense_case(kind, type, 0, C, form), few), "") << C;
            }
        }
    }
}

Outputs outputs_of(Gpu& gpu, decltype(check_forward) check, const Case& test) {
    Outputs outputs;
    EXPECT_EQ(check(gpu, test, &outputs), "") << test.name();
    return outputs;
}

TEST(NormCuda, RowsDoNotDependOnAlignment) {
    Gpu gpu;
    for (const NormKind kind : kKinds) {
        for (const DType type : kTypes) {
            for (const int64_t C : {48, 768, 4096, kind == NormKind::Layer ? 40000 : 1600}) {
                const Case aligned = dense_case(kind, type, 2, C, kind == NormKind::Layer ? kFused : kWeight);
                Case shifted = aligned;
                shifted.shifted = Shifted::Inp;
                // Forward, the statistics too; backward, dinp.
                EXPECT_TRUE(outputs_of(gpu, check_forward, aligned) == outputs_of(gpu, check_forward, shifted)) << C;
                EXPECT_TRUE(outputs_of(gpu, check_backward, aligned).at(0) ==
                            outputs_of(gpu, check_backward, shifted).at(0))
                    << C;
            }
        }
    }
}

// Random bf16 tensors, already on the device.
struct Operands {
    Operands(Gpu& gpu, int64_t N, int64_t C)
        : test(dense_case(NormKind::Layer, DType::BF16, N, C)),
          tensors(gpu, test),
          inp(tensors.input()),
          other(tensors.random("other", true, DType::BF16, N * C, Shifted::Residual)),
          weight(tensors.random("weight", true, DType::BF16, C, Shifted::Weight)),
          bias(tensors.random("bias", true, DType::BF16, C, Shifted::Bias)),
          out(tensors.poisoned("out", true, DType::BF16, N * C)),
          sum(tensors.poisoned("sum", true, DType::BF16, N * C)),
          mean(tensors.poisoned("mean", true, DType::FP32, N)),
          rstd(tensors.poisoned("rstd", true, DType::FP32, N)),
          dweight(tensors.poisoned("dweight", true, DType::FP32, C)) {
        forward.dtype = forward.param_dtype = backward.dtype = backward.param_dtype = DType::BF16;
        forward.C = backward.C = C;
        forward.layout = backward.layout = test.layout;
        forward.inp = backward.inp = inp->device();
        forward.weight = backward.weight = weight->device();
        backward.mean = forward.mean = static_cast<float*>(mean->device());
        backward.rstd = forward.rstd = static_cast<float*>(rstd->device());
        forward.bias = bias->device(), forward.out = out->device();
        backward.dout = other->device(), backward.dinp = sum->device(), backward.dweight = dweight->device();
        const auto floats = static_cast<int64_t>(gpu.backward_workspace(backward) / sizeof(float));
        backward.workspace = tensors.poisoned("workspace", true, DType::FP32, floats)->device();
        tensors.upload();
    }

    Case test;
    Tensors tensors;
    Tensor *inp, *other, *weight, *bias, *out, *sum, *mean, *rstd, *dweight;
    NormForward forward;
    NormBackward backward;
};

std::vector<unsigned char> fetch(Tensor* tensor) {
    EXPECT_TRUE(tensor->download(true));
    return tensor->bytes();
}

TEST(NormCuda, FusedAddGivesTheBitsOfTwoSteps) {
    Gpu gpu;
    for (const int64_t C : {768, 770}) {
        Operands x(gpu, 9, C);
        NormForward fused = x.forward;
        fused.residual = x.other->device(), fused.sum = x.sum->device();
        gpu.forward(fused);
        const auto together = fetch(x.out);
        x.out->poison(), x.out->upload();
        x.forward.inp = x.sum->device();
        gpu.forward(x.forward);
        EXPECT_TRUE(fetch(x.out) == together) << C;
    }
}

TEST(NormCuda, RepeatsGiveTheSameBits) {
    Gpu gpu;
    for (const int64_t C : {4096, 16384}) {
        Operands x(gpu, Gpu::is_emulator() ? 5 : C == 4096 ? 140 : 70, C);
        Outputs first;
        for (int repeat = 0; repeat < (Gpu::is_emulator() ? 2 : C == 4096 ? 1000 : 100); repeat++) {
            gpu.forward(x.forward);
            gpu.backward(x.backward);
            const Outputs outputs = {fetch(x.out), fetch(x.sum), fetch(x.dweight)};
            if (repeat == 0) first = outputs;
            ASSERT_TRUE(outputs == first) << "width " << C << ", repeat " << repeat;
        }
    }
}

// ---- Hard values and bad calls

TEST(NormCuda, ANanSpoilsItsOwnRowAndNoOther) {
    Gpu gpu;
    for (const NormKind kind : kKinds) {
        Operands x(gpu, 9, 64);
        x.inp->set(4 * 64 + 5, NAN);
        x.inp->upload();
        x.forward.kind = kind;
        gpu.forward(x.forward);
        fetch(x.out);
        for (int i = 0; i < 9 * 64; i++)
            ASSERT_EQ(std::isnan(element(x.out->host(), DType::BF16, i)), i / 64 == 4) << i;
    }
}

// No sum of these is exact in fp32.
TEST(NormCuda, AnyConstantRowGivesExactlyZero) {
    Gpu gpu;
    for (const int64_t C : {3, 768, 1601}) {
        for (const float value : {0.1f, 1234.567f, -7e9f}) {
            Tensor row(gpu, DType::FP32, C);
            for (int64_t c = 0; c < C; c++) row.set(c, value);
            row.upload();
            NormForward a;
            a.C = C, a.layout = RowLayout::dense(1, C), a.eps = 1e-12f, a.inp = a.out = row.device();
            gpu.forward(a);
            fetch(&row);
            for (int64_t c = 0; c < C; c++) ASSERT_EQ(element(row.host(), DType::FP32, c), 0) << C << " of " << value;
        }
    }
}

template <class Call>
std::string refusal(Call call) {
    try {
        call();
    } catch (const Error& error) {
        return error.what();
    }
    return "accepted";
}

TEST(NormCuda, BadArgumentsAreNamed) {
    Gpu gpu;
    Operands x(gpu, 2, 64);
    x.forward.out = nullptr;
    EXPECT_EQ(refusal([&] { gpu.forward(x.forward); }), "norm: out is null");
    x.backward.workspace = static_cast<float*>(x.backward.workspace) + 1;
    EXPECT_EQ(refusal([&] { gpu.backward(x.backward); }), "norm: workspace is not aligned to 16 bytes");
    x.backward.workspace = nullptr;
    EXPECT_EQ(refusal([&] { gpu.backward(x.backward); }).find("norm: workspace is null"), 0u);
}

// ---- What only a GPU can show. The emulator's programs do not have these.

#ifndef LLMC_TEST_ON_EMULATOR

// Each call reads what the one before wrote, as its input and as its weight, while their launches overlap.
TEST(NormCuda, ChainedCallsInAGraphWaitForEachOther) {
    Gpu gpu;
    for (const int64_t N : {1, 2000}) {
        Operands x(gpu, N, 4096);
        const auto chain = [&](bool one_by_one) {
            Tensor* turns[] = {x.inp, x.out};
            for (int link = 0; link < 40; link++) {
                x.forward.inp = x.forward.weight = x.backward.inp = x.backward.weight = turns[link % 2]->device();
                x.forward.out = turns[1 - link % 2]->device();
                x.forward.bias = link < 10 ? x.bias->device() : x.sum->device();
                gpu.forward(x.forward);
                if (one_by_one) fetch(x.mean);
                if (link % 3 == 0) gpu.backward(x.backward);
                if (one_by_one) fetch(x.mean);
            }
        };
        const std::vector<unsigned char> start = x.inp->bytes();
        chain(true);
        const Outputs apart = {fetch(x.inp), fetch(x.sum), fetch(x.dweight)};
        ASSERT_TRUE(std::isfinite(element(x.inp->host(), DType::BF16, 0)));
        gpu.upload(x.inp->device(), start.data(), start.size());
        gpu.replay_as_graph([&] { chain(false); });
        EXPECT_TRUE((Outputs{fetch(x.inp), fetch(x.sum), fetch(x.dweight)}) == apart) << N;
    }
}

// The last of 2^21 + 1 rows starts at element 2^31. The others are zeros, so dweight comes from it alone.
TEST(NormCuda, MoreElementsThanAnIntCounts) {
    Gpu gpu;
    constexpr int64_t kRows = (1 << 21) + 1, C = 1024, kRowBytes = 2 * C, kLast = (kRows - 1) * kRowBytes;
    if (gpu.free_bytes() < size_t{10} << 30) GTEST_SKIP() << "needs 10 GiB";
    Operands alone(gpu, 1, C);
    gpu.forward(alone.forward);
    gpu.backward(alone.backward);
    const Outputs expected = {fetch(alone.out), fetch(alone.sum), fetch(alone.dweight)};

    for (const int shift : {0, 2}) {  // the register kernels, then the general ones
        NormForward forward = alone.forward;
        NormBackward backward = alone.backward;
        forward.layout = backward.layout = RowLayout::dense(kRows, C);
        std::vector<std::shared_ptr<void>> owned;
        const auto zeros = [&](size_t bytes) {
            owned.emplace_back(gpu.allocate(bytes), [&](void* memory) { gpu.release(memory); });
            gpu.clear(owned.back().get(), bytes);
            return static_cast<char*>(owned.back().get());
        };
        char *inp = zeros(kRows * kRowBytes + shift) + shift, *out = zeros(kRows * kRowBytes);
        forward.inp = backward.inp = inp;
        backward.dout = backward.dinp = forward.out = out;
        backward.mean = forward.mean = reinterpret_cast<float*>(zeros(kRows * sizeof(float)));
        backward.rstd = forward.rstd = reinterpret_cast<float*>(zeros(kRows * sizeof(float)));
        backward.workspace = zeros(gpu.backward_workspace(backward));
        Outputs got(2, std::vector<unsigned char>(kRowBytes));
        gpu.upload(inp + kLast, alone.inp->host(), kRowBytes);
        gpu.forward(forward);
        gpu.download(got[0].data(), out + kLast, kRowBytes);
        gpu.upload(out + kLast, alone.other->host(), kRowBytes);
        alone.dweight->poison(), alone.dweight->upload();
        gpu.backward(backward);
        gpu.download(got[1].data(), out + kLast, kRowBytes);
        EXPECT_TRUE(got[0] == expected[0] && got[1] == expected[1]) << shift;
        fetch(alone.dweight);
        for (int64_t c = 0; c < C; c++) {
            ASSERT_EQ(element(alone.dweight->host(), DType::FP32, c), element(expected[2].data(), DType::FP32, c));
        }
    }
}

#endif

}  // namespace
}  // namespace llmc::norm_test
