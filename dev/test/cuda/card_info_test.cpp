// What the CUDA back end says of its GPU, with mocks of the CUDA runtime and of NVML. It needs no GPU.
#include <cublasLt.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "llmc/cuda/common/cards.h"
#include "llmc/cuda/common/runtime.h"
#include "llmc/device.h"

namespace {

// CUDA numbers the GPUs in another order than NVML, and knows one more.
constexpr const char* kBusIds[] = {"0000:3c:00.0", "0000:1a:00.0", "0000:2b:00.0", "0000:4d:00.0"};
int current_gpu = 0;
cudaDeviceProp current_card{};

// NVML is opened once in a process, so each reading takes a new one.
[[noreturn]] void print_telemetry_and_exit(int gpu) {
    // Once it is loaded, its name finds it before a real driver's.
    const auto mock = std::filesystem::read_symlink("/proc/self/exe").replace_filename("mock_nvml.so");
    if (dlopen(mock.c_str(), RTLD_NOW) == nullptr) std::_Exit(1);
    current_gpu = gpu;
    std::fputs(llmc::device::telemetry().c_str(), stderr);
    std::_Exit(0);
}

double peak_tflops(const char* name, int major, int minor, int multiprocessors) {
    std::snprintf(current_card.name, sizeof current_card.name, "%s", name);
    current_card.major = major;
    current_card.minor = minor;
    current_card.multiProcessorCount = multiprocessors;
    return llmc::device::info().peak_flops / 1e12;
}

TEST(Telemetry, ReadsTheCardThatThisRankTrainsOn) {
    const std::string lines[] = {
        "compute 99% | memory 49% | fan 0% | 1500 / 1980 MHz | 699 / 700 W | 80 C | throttle power",
        "compute 10% | memory 5% | fan 0% | 1500 / 1980 MHz | 100 / 700 W | 40 C | throttle none",
        "compute 55% | memory 27% | fan 0% | 1500 / 1980 MHz | 350 / 700 W | 60 C | throttle heat"};
    for (int gpu = 0; gpu < 3; gpu++) {
        EXPECT_EXIT(print_telemetry_and_exit(gpu), testing::ExitedWithCode(0), testing::Eq(lines[gpu]));
    }
}

TEST(Telemetry, DoesNotFallBackToAnotherCard) {
    EXPECT_EXIT(print_telemetry_and_exit(3), testing::ExitedWithCode(0), "^no telemetry");
}

TEST(CardInfo, TakesThePeakFromADatasheetOnlyForThatVeryCard) {
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA A100-SXM4-80GB", 8, 0, 108), 312);
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA H100 PCIe", 9, 0, 114), 756);
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA H100 80GB HBM3", 9, 0, 132), 988.8);
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA RTX A1000", 8, 6, 18), 18 * 1.024);
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA GeForce RTX 3060", 8, 6, 28), 28 * 0.512);
}

TEST(CardInfo, GivesASliceItsShareAndAT4ItsTensorCoresOnlyInFp16) {
    EXPECT_DOUBLE_EQ(peak_tflops("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 8, 0, 14), 312.0 * 14 / 108);
    // The mock's clock is 1 GHz. At a T4's 1.59, these are its datasheet's 65 and 8.1.
    const bool in_fp16 = llmc::device::info().precision == llmc::DType::FP16;
    EXPECT_DOUBLE_EQ(peak_tflops("Tesla T4", 7, 5, 40), 40 * (in_fp16 ? 1.024 : 0.128));
}

TEST(Cards, KernelsFollowTheCodeThatWasLoaded) {
    using llmc::cuda::arch_of_loaded_code;
    EXPECT_EQ(arch_of_loaded_code(90, 90), 90);
    EXPECT_EQ(arch_of_loaded_code(120, 80), 80);
    EXPECT_EQ(arch_of_loaded_code(90, 75), 75);
    EXPECT_EQ(arch_of_loaded_code(103, 100), 100);
    EXPECT_EQ(arch_of_loaded_code(120, 90), 120);
}

TEST(Cards, ANamedCardNeverGetsMoreThanTheRealOneHas) {
    const auto as = [](const char* name, int arch) {
        setenv("LLMX_CARD", name, 1);
        return llmc::cuda::as_named_card({132, 227 << 10, 228 << 10, 50 << 20, arch});
    };
    EXPECT_EQ(as("rtx4090", 90).shared_per_block, 101376);
    EXPECT_EQ(as("a100", 90).sm_count, 108);
    EXPECT_EQ(as("b200", 90).sm_count, 132);
    EXPECT_EQ(as("b200", 90).arch, 100);
    EXPECT_EQ(as("b200", 80).arch, 80);
    EXPECT_THROW(as("voodoo", 90), llmc::Error);
    EXPECT_EQ(as("", 90).arch, 90);
}

}  // namespace

cudaStream_t llmc::cuda::stream() { return nullptr; }
int llmc::cuda::kernel_arch() { return 90; }
size_t cublasLtGetVersion() { return 0; }
const char* cudaGetErrorString(cudaError_t) { return "a mock's error"; }

cudaError_t cudaGetDevice(int* device) {
    *device = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int) {
    *prop = current_card;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
    *value = 1'000'000;  // as a clock, 1 GHz
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
    std::snprintf(pciBusId, len, "%s", kBusIds[device]);
    return cudaSuccess;
}
