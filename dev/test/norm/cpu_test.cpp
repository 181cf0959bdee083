// The CPU norm family, in each instruction set that this processor runs, and the checker that judges it.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <functional>
#include <random>

#include "dev/test/norm/check.h"
#include "llmc/cpu/norm.h"
#include "llmc/cpu/norm_kernels.h"
#include "llmc/cpu/threads.h"

namespace llmc::norm_test {
namespace {

using cpu::Isa;
constexpr NormKind kKinds[] = {NormKind::Layer, NormKind::Rms};
constexpr DType kTypes[] = {DType::FP32, DType::BF16, DType::FP16};

struct Cpu : Backend {
    void forward(const NormForward& args) override { cpu::norm_forward(args); }
    void backward(const NormBackward& args) override { cpu::norm_backward(args); }
    size_t backward_workspace(const NormBackward& args) override { return cpu::norm_backward_workspace(args); }
};

// The stores that only tensors larger than the cache get, on small ones.
struct Streaming : Cpu {
    void forward(const NormForward& args) override {
        LLMC_FOR_ISA(norm_forward_rows)(args, 0, args.layout.count(), cpu::Stores::Streamed);
    }
    void backward(const NormBackward& args) override {
        if (args.dbias != nullptr) Cpu::backward(args);  // for the column sums
        LLMC_FOR_ISA(norm_backward_rows)(args, 0, args.layout.count(), {}, cpu::Stores::Streamed);
    }
};

Outputs expect_right(Backend& backend, const Case& test) {
    Outputs outputs;
    EXPECT_EQ(check_forward(backend, test, &outputs), "") << "forward: " << test.name();
    EXPECT_EQ(check_backward(backend, test, &outputs), "") << "backward: " << test.name();
    return outputs;
}

NormForward in_place(std::vector<float>& row, NormKind kind, float eps = 1e-5f) {
    NormForward args;
    args.kind = kind;
    args.eps = eps;
    args.C = static_cast<int64_t>(row.size());
    args.layout = RowLayout::dense(1, args.C);
    args.inp = args.out = row.data();
    return args;
}

class CpuNorm : public testing::TestWithParam<Isa> {
  protected:
    void SetUp() override {
        if (GetParam() > cpu::best_isa()) GTEST_SKIP() << "this processor lacks it";
        cpu::set_isa(GetParam());
    }
    void TearDown() override {
        cpu::set_isa(cpu::best_isa());
        cpu::set_thread_count(0);
    }
    Cpu backend_;
};

INSTANTIATE_TEST_SUITE_P(EachIsa, CpuNorm, testing::Values(Isa::Portable, Isa::Avx2, Isa::Avx512),
                         [](const auto& info) { return std::string(cpu::name_of(info.param)); });

TEST_P(CpuNorm, SmallCases) {
    for (const NormKind kind : kKinds) {
        for (const DType type : kTypes) {
            for (const Case& test : small_cases(kind, type)) expect_right(backend_, test);
        }
    }
}

TEST_P(CpuNorm, LargeCases) {
    for (const Case& test : large_cases(NormKind::Layer, DType::FP32)) expect_right(backend_, test);
    for (const Case& test : large_cases(NormKind::Rms, DType::BF16)) expect_right(backend_, test);
}

TEST_P(CpuNorm, RandomCases) {
    std::mt19937 random(7);
    for (int trial = 0; trial < 300; trial++) {
        Case test;
        test.kind = kKinds[random() % 2];
        test.dtype = kTypes[random() % 3];
        test.features = kForms[random() % std::size(kForms)];
        test.C = static_cast<int64_t>(1 + random() % 300) * (test.has(kRope) ? 2 : 1);
        const auto gap = static_cast<int64_t>(test.has(kOverInput | kSumOverInput) ? 0 : random() % 3);
        test.layout = RowLayout::dense(static_cast<int64_t>(1 + random() % 20), test.C + gap);
        test.shifted = static_cast<Shifted>(random() % 10);
        expect_right(backend_, test);
    }
}

TEST_P(CpuNorm, BitsDoNotDependOnOtherRows) {
    for (const NormKind kind : kKinds) {
        EXPECT_EQ(
            check_rows_are_independent(backend_, dense_case(kind, DType::FP32, 0, 75, kFused), {1, 255, 256, 4096}),
            "");
    }
}

TEST_P(CpuNorm, BitsDoNotDependOnThreads) {
    const Case test = dense_case(NormKind::Layer, DType::FP32, 333, 770, kFused);
    cpu::set_thread_count(1);
    const Outputs alone = expect_right(backend_, test);
    for (const int threads : {2, 7}) {
        cpu::set_thread_count(threads);
        EXPECT_TRUE(expect_right(backend_, test) == alone) << threads << " threads";
    }
}

TEST_P(CpuNorm, StreamedStoresGiveTheSameBits) {
    Streaming streaming;
    for (const DType type : kTypes) {
        for (const int64_t C : {5, 33, 64, 203}) {
            for (const Case& test : {dense_case(NormKind::Rms, type, 35, C, kWeight | kFrozenWeight),
                                     dense_case(NormKind::Layer, type, 35, C, kAffine | kFrozenWeight)}) {
                EXPECT_TRUE(expect_right(streaming, test) == expect_right(backend_, test)) << test.name();
            }
        }
    }
}

// Streamed rows this wide are written in groups, and the rows left over one by one.
TEST_P(CpuNorm, WideRowsInGroupsGiveTheSameBits) {
    Streaming streaming;
    for (const auto& [kind, features] : {std::pair{NormKind::Layer, kAffine}, std::pair{NormKind::Rms, kWeight}}) {
        for (const auto& [N, C] : {std::pair{17, 2560}, {20, 2688}, {23, 4224}, {18, 2576}}) {
            for (const Values values : {Values::Random, Values::Offset}) {
                Case test = dense_case(kind, DType::FP32, N, C, features);
                test.values = values;
                test.layout.row_stride += N % 2 * 3;
                Outputs grouped, apart;
                EXPECT_EQ(check_forward(streaming, test, &grouped), "") << test.name();
                EXPECT_EQ(check_forward(backend_, test, &apart), "") << test.name();
                EXPECT_TRUE(grouped == apart) << test.name();
            }
        }
    }
}

TEST_P(CpuNorm, AddingThenNormalisingGivesTheFusedBits) {
    constexpr int64_t C = 203;
    std::vector<bf16> inp(C), residual(C), added(C), fused(C), unfused(C);
    for (int64_t c = 0; c < C; c++) {
        inp[c] = narrow<bf16>(scatter(1, c));
        residual[c] = narrow<bf16>(9 * scatter(2, c));
        added[c] = narrow<bf16>(widen(inp[c]) + widen(residual[c]));
    }
    NormForward args;
    args.dtype = DType::BF16, args.C = C, args.layout = RowLayout::dense(1, C);
    args.inp = added.data(), args.out = unfused.data();
    cpu::norm_forward(args);
    args.inp = inp.data(), args.residual = residual.data(), args.out = fused.data();
    cpu::norm_forward(args);
    EXPECT_EQ(std::memcmp(fused.data(), unfused.data(), C * sizeof(bf16)), 0);
}

TEST_P(CpuNorm, VarianceDoesNotCancel) {
    std::vector<float> row{40000, 40001, 40002, 40003};
    cpu::norm_forward(in_place(row, NormKind::Layer));
    for (int c = 0; c < 4; c++) EXPECT_NEAR(row[c], (c - 1.5) / std::sqrt(1.25001), 1e-6);
}

// From a mean far below the spread to one far above it, across the point where the second walk starts.
TEST_P(CpuNorm, VarianceIsAccurateAtAnyOffset) {
    for (float offset = 0.01f; offset < 1e5f; offset *= 1.3f) {
        std::vector<float> row(1000);
        for (int c = 0; c < 1000; c++) row[c] = offset + scatter(1, c);
        NormForward args = in_place(row, NormKind::Layer);
        float rstd = 0;
        args.rstd = &rstd;
        const double expected = reference_forward(args).rstd.value[0];
        cpu::norm_forward(args);
        EXPECT_NEAR(rstd / expected, 1, 4e-7) << offset;
    }
}

TEST_P(CpuNorm, AnyConstantRowNormalisesToZero) {
    for (const float value : {0.0f, 0.1f, 1234.0f, 1234.567f, -3.3e7f, 1e19f}) {
        for (const int C : {3, 768, 1601}) {
            std::vector<float> row(C, value);
            cpu::norm_forward(in_place(row, NormKind::Layer, 1e-12f));
            EXPECT_EQ(row, std::vector<float>(C, 0)) << value << " x " << C;
        }
    }
}

TEST_P(CpuNorm, NanSpoilsItsOwnRowAlone) {
    for (const NormKind kind : kKinds) {
        std::vector<float> rows(63);
        for (int i = 0; i < 63; i++) rows[i] = i == 41 ? NAN : scatter(1, i);
        NormForward args = in_place(rows, kind);
        args.C = 21, args.layout = RowLayout::dense(3, 21);
        cpu::norm_forward(args);
        for (int i = 0; i < 63; i++) EXPECT_EQ(std::isnan(rows[i]), i / 21 == 1) << i;
    }
}

// Rows past element 2^31 of tensors that are reserved, and touched only there.
TEST_P(CpuNorm, OffsetsHaveSixtyFourBits) {
    constexpr int64_t N = (1 << 21) + 1, C = 1024, kLast = (N - 1) * C;
    constexpr size_t kBytes = 2 * N * C * sizeof(bf16);
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) GTEST_SKIP() << "cannot reserve 8 GiB of addresses";
    bf16 *inp = static_cast<bf16*>(memory), *out = inp + N * C;
    for (int64_t c = 0; c < C; c++) inp[kLast + c] = narrow<bf16>(scatter(1, c));
    NormForward args;
    args.dtype = DType::BF16, args.C = C, args.layout = RowLayout::dense(1, C), args.inp = inp + kLast;
    const ForwardReference want = reference_forward(args);
    args.layout = RowLayout::dense(N, C), args.inp = inp, args.out = out;
    LLMC_FOR_ISA(norm_forward_rows)(args, N - 2, N, cpu::Stores::Cached);
    EXPECT_EQ(want.out.mismatch("out", out + kLast, DType::BF16), "");
    munmap(memory, kBytes);
}

TEST(NormArguments, AreRefusedByName) {
    std::vector<float> data(64);
    const std::pair<const char*, std::function<void(NormForward&)>> mistakes[] = {
        {"width is 0", [](NormForward& a) { a.C = 0; }},
        {"negative", [](NormForward& a) { a.layout.channels = -1; }},
        {"more than memory", [](NormForward& a) { a.layout.rows = a.layout.samples = INT64_MAX; }},
        {"param_dtype is BF16", [](NormForward& a) { a.param_dtype = DType::BF16; }},
        {"out is null", [](NormForward& a) { a.out = nullptr; }},
        {"residual is null", [&](NormForward& a) { a.sum = &data[32]; }},
        {"mean is null", [](NormForward& a) { a.reuse_statistics = true; }},
        {"bias is not aligned", [&](NormForward& a) { a.bias = reinterpret_cast<char*>(&data[32]) + 2; }},
        {"out overlaps inp", [&](NormForward& a) { a.out = &data[1]; }},
        {"out overlaps a strided inp", [](NormForward& a) { a.layout.row_stride = 9; }},
        {"even width", [&](NormForward& a) { a.rope.table = &data[32]; }},
    };
    for (const auto& [message, make] : mistakes) {
        NormForward args = in_place(data, NormKind::Layer);
        args.C = 7, args.layout = RowLayout::dense(2, 7);
        make(args);
        try {
            cpu::norm_forward(args);
            ADD_FAILURE() << "accepted: " << message;
        } catch (const Error& error) {
            EXPECT_NE(std::string(error.what()).find(message), std::string::npos) << error.what();
        }
    }
}

TEST(NormChecker, FailsBrokenKernels) {
    struct Broken : Cpu {
        std::function<void(NormForward)> kernel;
        void forward(const NormForward& args) override { kernel(args); }
    } broken;
    const auto spoil = [](int64_t index, float factor) {
        return [=](const NormForward& args) {
            cpu::norm_forward(args);
            float& element = static_cast<float*>(args.out)[index];
            element = index < 0 ? 0 : element * factor;
        };
    };
    const std::function<void(NormForward)> kernels[] = {
        [](const NormForward&) {},
        [](NormForward args) { args.layout.rows--, cpu::norm_forward(args); },
        [](NormForward args) { args.eps *= 10, cpu::norm_forward(args); },
        spoil(5, NAN),
        spoil(5, 1.0001f),
        spoil(-1, 0),
    };
    for (const auto& kernel : kernels) {
        broken.kernel = kernel;
        EXPECT_NE(check_forward(broken, dense_case(NormKind::Layer, DType::FP32, 7, 33)), "") << &kernel - kernels;
    }
}

}  // namespace
}  // namespace llmc::norm_test
