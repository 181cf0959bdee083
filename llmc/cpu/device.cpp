// The processor as a device: its threads, its description and the clock of --profile. Ops finish before they return.
#include "llmc/device.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>

#include "llmc/base/error.h"
#include "llmc/cpu/gemm.h"
#include "llmc/cpu/threads.h"
#include "llmc/ops/profile.h"

namespace llmc::device {
namespace {

std::string processor_name() {
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line);) {
        const size_t colon = line.find(": ");
        if (line.rfind("model name", 0) == 0 && colon != std::string::npos) return line.substr(colon + 2);
    }
    return "CPU";
}

// The best of a few bursts, each much shorter than a time slice so that other processes do not lower it.
double flops_of_one_core() {
    double best = 0;
    for (int burst = 0; burst < 16; burst++) {
        const auto start = std::chrono::steady_clock::now();
        const double operations = LLMC_FOR_ISA(run_multiply_adds)();
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        best = std::max(best, operations / elapsed.count());
    }
    return best;
}

}  // namespace

void open(const Options& options) {
    if (options.threads < 0) fail("%d threads: give a positive number, or 0 for one per core", options.threads);
    // A bad LLMX_ISA or LLMX_MATMUL is reported here rather than by the first op.
    cpu::active_isa();
    cpu::uses_onednn();
    cpu::set_thread_count(options.threads);
}

int count() { return 1; }

Info info() {
    const int threads = cpu::thread_count();
    std::string libraries = format("%s kernels", cpu::name_of(cpu::active_isa()));
    if (cpu::uses_onednn()) libraries += ", oneDNN " + cpu::onednn_version();
    const double peak_flops = flops_of_one_core() * std::min(threads, cpu::usable_cores());
    return {"cpu", processor_name(), libraries, DType::FP32, threads, peak_flops, 0};
}

std::string telemetry() {
    double load = 0;
    getloadavg(&load, 1);
    return format("%d threads, load %.2f, %zu MiB in use", cpu::thread_count(), load, used_bytes() >> 20);
}

void share_processors(bool) {}
void synchronize() {}

void Graph::run(const std::function<void()>& body) { body(); }

}  // namespace llmc::device

void llmc::profile::stamp(Clock* clock, int slot, const char*) {
    clock->turn(slot, std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
}
