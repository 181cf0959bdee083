#include "tools/front/back_ends.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "llmc/base/notice.h"
#include "llmc/base/version.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "tools/front/captured.h"

// make gives the GPUs that it builds for.
#ifndef LLMX_ARCHS
#define LLMX_ARCHS
#endif

namespace llmc {
namespace {

bool has_gpu_device_file() {
    for (int n = 0; n < 16; n++) {
        if (::access(format("/dev/nvidia%d", n).c_str(), R_OK | W_OK) == 0) return true;
    }
    return false;
}

// Starting CUDA can take a second, and llmx-cuda must do it anyway. So the driver is asked only where a look at /dev
// does not settle it, as under WSL or before the driver's first use.
bool has_gpu() {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (visible[0] == '\0' || visible[0] == '-')) return false;
    void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver) return false;
    if (has_gpu_device_file()) return true;
    const auto start = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
    const auto count_devices = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
    int count = 0;
    return start && count_devices && start(0) == 0 && count_devices(&count) == 0 && count > 0;
}

void print_answer(BackEnd back_end, const char* question) {
    std::fputs(capture({program_path(back_end), question}).output.c_str(), stdout);
}

}  // namespace

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe").string(); }

std::string program_path(BackEnd back_end) {
    return join_path(parent_directory(own_path()), back_end == BackEnd::kCuda ? "llmx-cuda" : "llmx-cpu");
}

std::string obstacle_to_cuda() {
    if (!path_exists(program_path(BackEnd::kCuda))) return "this llmx was built without CUDA";
    return has_gpu() ? "" : "no NVIDIA GPU was found";
}

std::vector<int> cuda_built_for() {
    return path_exists(program_path(BackEnd::kCuda)) ? std::vector<int>{LLMX_ARCHS} : std::vector<int>();
}

std::string take_device_flag(std::vector<std::string>& arguments) {
    const std::string flag = "--device";
    std::string device = "auto";
    for (auto word = arguments.begin(); word != arguments.end() && *word != "--";) {
        if (*word == flag) {
            if (word + 1 == arguments.end()) fail("--device needs a value (cpu or cuda)");
            device = word[1];
            word = arguments.erase(word, word + 2);
        } else if (word->rfind(flag + "=", 0) == 0) {
            device = word->substr(flag.size() + 1);
            word = arguments.erase(word);
        } else {
            ++word;
        }
    }
    parse_choice(flag, device, {"cpu", "cuda", "auto"});
    return device;
}

BackEnd choose_back_end(const std::string& device) {
    if (device == "cpu") {
        notice("device: cpu");
        return BackEnd::kCpu;
    }
    const std::string obstacle = obstacle_to_cuda();
    if (obstacle.empty()) {
        notice("device: cuda");
        return BackEnd::kCuda;
    }
    if (device == "cuda") fail("--device cuda: %s", obstacle.c_str());
    notice("device: cpu (%s)", obstacle.c_str());
    return BackEnd::kCpu;
}

void hand_over(BackEnd back_end, const std::vector<std::string>& words) {
    std::string program = program_path(back_end);
    std::vector<char*> argv = {program.data()};
    for (const std::string& word : words) argv.push_back(const_cast<char*>(word.c_str()));
    argv.push_back(nullptr);
    std::fflush(stdout);
    ::execv(program.c_str(), argv.data());
    fail("cannot run %s, which belongs beside llmx: %s", program.c_str(), std::strerror(errno));
}

void print_version() {
    std::printf("llmx %s\n", kLlmxVersion);
    print_answer(BackEnd::kCpu, "--version");
    if (const std::string obstacle = obstacle_to_cuda(); obstacle.empty()) {
        print_answer(BackEnd::kCuda, "--version");
    } else {
        std::printf("cuda: %s\n", obstacle.c_str());
    }
    std::string targets;
    for (const int capability : cuda_built_for()) targets += format(" sm_%d", capability);
    if (!targets.empty()) std::printf("built for:%s\n", targets.c_str());
    print_answer(BackEnd::kCpu, "--libraries");
}

}  // namespace llmc
