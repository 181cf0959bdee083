// What the GPU is and how it is doing: device::info and device::telemetry.
#include <cublasLt.h>
#include <dlfcn.h>

#include <tuple>

#include "llmc/base/floatx.h"
#include "llmc/cuda/common/launch_types.h"
#include "llmc/cuda/common/runtime.h"
#include "llmc/device.h"

namespace llmc::device {
namespace {

using cuda::check;

int current_gpu() {
    cuda::stream();  // opens the device
    int gpu = 0;
    check(cudaGetDevice(&gpu), "find the current GPU");
    return gpu;
}

double attribute(cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, current_gpu()), "read the GPU's properties");
    return value;
}

// Dense bf16 or fp16 with fp32 sums. Datasheet figures for the GPUs that llm.c lists, so that MFU compares with its
// own; for the others, an estimate from the SMs and the clock.
double peak_bf16_flops(const cudaDeviceProp& card) {
    // A MIG slice has its card's name, and a part of its SMs.
    const std::tuple<const char*, double, int> datasheet[] = {{"A100", 312, 108},        {"H100 PCIe", 756, 114},
                                                              {"H100 80GB", 988.8, 132}, {"H200", 988.8, 132},
                                                              {"RTX 4090", 165.2, 128},  {"RTX 3090", 71.2, 82}};
    const std::string name = card.name;
    for (const auto& [part, tflops, sms] : datasheet) {
        const size_t at = name.find(part);
        if (at != std::string::npos && !std::isdigit(name[at + std::strlen(part)]))
            return tflops * 1e12 * (static_cast<double>(card.multiProcessorCount) / sms);
    }
    const bool geforce = name.find("GeForce") != std::string::npos;  // half rate when summing in fp32
    const int arch = 10 * card.major + card.minor;
    const int per_clock = arch == 80 ? 2048 : arch == 90 ? 4096 : card.major == 10 ? 8192 : geforce ? 512 : 1024;
    return 1e3 * attribute(cudaDevAttrClockRate) * card.multiProcessorCount * per_clock;
}

// NVML comes with the driver, so it is loaded at run time. Every call used here returns 0 on success.
class Nvml {
  public:
    Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
        char bus_id[32];  // NVML numbers GPUs its own way
        check(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, current_gpu()), "read the GPU's address");
        if (!call("nvmlInit_v2") || !call("nvmlDeviceGetHandleByPciBusId_v2", &bus_id[0], &card_)) card_ = nullptr;
    }

    bool present() const { return card_ != nullptr; }

    template <class Value = unsigned, class... Selector>
    Value read(const char* function, Selector... selector) const {
        Value value{};
        call(function, card_, selector..., &value);
        return value;
    }

  private:
    template <class... Args>
    bool call(const char* function, Args... args) const {
        void* address = library_ ? dlsym(library_, function) : nullptr;
        return address != nullptr && reinterpret_cast<int (*)(Args...)>(address)(args...) == 0;
    }

    void* library_;
    void* card_ = nullptr;
};

// TF32 runs at half of bf16's rate. Before sm_80 there is neither, and an SM does 64 fp32 multiply-adds a clock.
double peak_flops(const cudaDeviceProp& card) {
    if (card.major < 8 && dtype_of<floatX> != DType::FP16)
        return 1e3 * attribute(cudaDevAttrClockRate) * card.multiProcessorCount * 128;
    return peak_bf16_flops(card) / (dtype_of<floatX> == DType::FP32 ? 2 : 1);
}

}  // namespace

Info info() {
    cudaDeviceProp card;
    check(cudaGetDeviceProperties(&card, current_gpu()), "read the GPU's properties");
    const size_t blas = cublasLtGetVersion();
    return {"cuda",
            card.name,
            format("CUDA %d.%d, cuBLASLt %zu.%zu.%zu", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, blas / 10000,
                   blas / 100 % 100, blas % 100),
            dtype_of<floatX>,
            card.multiProcessorCount,
            peak_flops(card),
            2e3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8,
            cuda::kernel_arch()};
}

std::string telemetry() {
    static const Nvml nvml;
    if (!nvml.present()) return "no telemetry: the driver's NVML library was not found";
    struct Load {
        unsigned compute, memory;
    };
    constexpr int kSmClock = 1, kCoreSensor = 0;
    constexpr unsigned long long kPowerCauses = 0x4 | 0x80, kHeatCauses = 0x20 | 0x40, kIdleCause = 0x1;
    const auto load = nvml.read<Load>("nvmlDeviceGetUtilizationRates");
    const auto causes = nvml.read<unsigned long long>("nvmlDeviceGetCurrentClocksThrottleReasons") & ~kIdleCause;
    const char* throttle = causes & kPowerCauses ? "power" : causes & kHeatCauses ? "heat" : causes ? "other" : "none";
    return format("compute %u%% | memory %u%% | fan %u%% | %u / %u MHz | %u / %u W | %u C | throttle %s", load.compute,
                  load.memory, nvml.read("nvmlDeviceGetFanSpeed"), nvml.read("nvmlDeviceGetClockInfo", kSmClock),
                  nvml.read("nvmlDeviceGetMaxClockInfo", kSmClock), nvml.read("nvmlDeviceGetPowerUsage") / 1000,
                  nvml.read("nvmlDeviceGetPowerManagementLimit") / 1000,
                  nvml.read("nvmlDeviceGetTemperature", kCoreSensor), throttle);
}

}  // namespace llmc::device
