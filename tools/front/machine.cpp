#include "tools/front/machine.h"

#include <glob.h>
#include <sched.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <fstream>

#include "llmc/base/error.h"
#include "tools/front/captured.h"

namespace llmc {
namespace {

std::string first_line(const std::string& path) {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
}

uint64_t memory_figure(const std::string& name) {
    std::ifstream file("/proc/meminfo");
    for (std::string line; std::getline(file, line);) {
        if (line.rfind(name, 0) == 0) return 1024 * std::strtoull(&line[name.size()], nullptr, 10);
    }
    return 0;
}

// From "always [madvise] never".
std::string selected(const std::string& choices) {
    const size_t open = choices.find('[');
    return open == std::string::npos ? "" : choices.substr(open + 1, choices.find(']') - open - 1);
}

bool has_nvidia_hardware() {
    glob_t devices{};
    ::glob("/sys/bus/pci/devices/*/", 0, nullptr, &devices);
    const bool found =
        std::any_of(devices.gl_pathv, devices.gl_pathv + devices.gl_pathc, [](const std::string& device) {
            return first_line(device + "vendor") == "0x10de" && first_line(device + "class").rfind("0x03", 0) == 0;
        });
    ::globfree(&devices);
    return found;
}

std::vector<Card> list_cards() {
    const Captured listing = capture({"nvidia-smi", "--format=csv,noheader,nounits",
                                      "--query-gpu=name,driver_version,compute_cap,memory.used,memory.total"});
    std::vector<Card> cards;
    for (const std::string& line : listing.lines()) {
        char name[128], driver[32];
        int major = 0, minor = 0, used = 0, total = 0;  // a GPU that shares the host's memory gives no figures
        if (std::sscanf(line.c_str(), "%127[^,], %31[^,], %2d.%1d, %9d, %9d", name, driver, &major, &minor, &used,
                        &total) >= 4) {
            cards.push_back({name, driver, 10 * major + minor, used, total});
        }
    }
    return cards;
}

void advise_on_cards(const Machine& machine, const std::vector<int>& built_for, bool in_fp16,
                     std::vector<std::string>& advice) {
    if (machine.cards.empty()) {
        advice.emplace_back(machine.has_nvidia_hardware
                                ? "There is an NVIDIA card, but nvidia-smi does not list it: install NVIDIA's driver."
                                : "An NVIDIA GPU would train far faster than any CPU.");
    }
    for (const Card& card : machine.cards) {
        const char* name = card.name.c_str();
        const std::string rebuild = format("build with GPU_COMPUTE_CAPABILITY=%d", card.capability);
        if (card.capability < 75) {
            advice.push_back(format("%s is sm_%d, and llmx needs sm_75 or later.", name, card.capability));
        } else if (built_for.empty()) {
            advice.push_back(format("%s is unused: install the CUDA toolkit and %s.", name, rebuild.c_str()));
        } else if (std::count(built_for.begin(), built_for.end(), card.capability) == 0) {
            advice.push_back(format("llmx has no code made for %s: %s.", name, rebuild.c_str()));
        }
        // The GTX 16 series is sm_75 without tensor cores.
        if (card.capability == 75 && !in_fp16 && card.name.find("GTX") == std::string::npos)
            advice.push_back(format("%s uses its tensor cores only in a build with PRECISION=FP16.", name));
        if (card.used_mib > card.total_mib / 5) {
            advice.push_back(
                format("Other programs hold %d of the %d MiB of %s.", card.used_mib, card.total_mib, name));
        }
    }
}

void advise_on_cpu(const Machine& machine, std::vector<std::string>& advice) {
    for (const char* name : {"LLMX_ISA", "LLMX_MATMUL", "CUDA_LAUNCH_BLOCKING"}) {
        if (std::getenv(name))
            advice.push_back(format("%s is set, and overrules what is fastest here: unset it.", name));
    }
    const char* threads = std::getenv("OMP_NUM_THREADS");
    if (const long count = threads ? std::strtol(threads, nullptr, 10) : 0; count > 0 && count != machine.processors) {
        advice.push_back(format("OMP_NUM_THREADS is %ld, with %d processors: unset it for one thread a core.", count,
                                machine.processors));
    }
    if (machine.load > 0.5 * machine.processors) {
        advice.push_back(format("The load is %.1f on %d processors: stop other work, or lower --threads.", machine.load,
                                machine.processors));
    }
    if (machine.huge_pages == "never") {
        advice.emplace_back("Huge pages are off: write madvise to /sys/kernel/mm/transparent_hugepage/enabled.");
    }
    if (machine.governor == "powersave" || machine.governor == "conservative") {
        advice.push_back("The CPU's governor is " + machine.governor +
                         ": `cpupower frequency-set -g performance` may raise its clock.");
    }
    if (machine.cards.empty())
        advice.emplace_back("On the CPU, `generate` and `serve` decode faster with --weights bf16, int8 or int4.");
}

}  // namespace

Machine inspect_machine() {
    Machine machine;
    cpu_set_t allowed;
    machine.processors = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    ::getloadavg(&machine.load, 1);
    machine.memory = memory_figure("MemTotal:");
    machine.available_memory = memory_figure("MemAvailable:");
    if (struct statvfs disk{}; ::statvfs(".", &disk) == 0) machine.free_disk = uint64_t{disk.f_bavail} * disk.f_frsize;
    machine.huge_pages = selected(first_line("/sys/kernel/mm/transparent_hugepage/enabled"));
    machine.governor = first_line("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor");
    machine.cards = list_cards();
    machine.has_nvidia_hardware = has_nvidia_hardware();
    return machine;
}

std::vector<std::string> speed_advice(const Machine& machine, const std::vector<int>& cuda_built_for,
                                      bool cuda_in_fp16) {
    std::vector<std::string> advice;
    advise_on_cards(machine, cuda_built_for, cuda_in_fp16, advice);
    advise_on_cpu(machine, advice);
    return advice;
}

}  // namespace llmc
