#include "tools/front/back_ends.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/io/notice.h"

namespace llmc {
namespace {

std::string program_path(BackEnd back_end) {
    const std::string folder = parent_directory(std::filesystem::read_symlink("/proc/self/exe").string());
    return join_path(folder, back_end == BackEnd::kCuda ? "llmx-cuda" : "llmx-cpu");
}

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

// Empty if nothing is in the way.
std::string obstacle_to_cuda() {
    if (!path_exists(program_path(BackEnd::kCuda))) return "this llmx was built without CUDA";
    return has_gpu() ? "" : "no NVIDIA GPU was found";
}

void describe(BackEnd back_end) {
    std::fflush(stdout);
    const pid_t child = ::fork();
    if (child < 0) fail("cannot start a process: %s", std::strerror(errno));
    if (child == 0) ::_exit(report_errors([&]() -> int { hand_over(back_end, {"--version"}); }));
    ::waitpid(child, nullptr, 0);
}

}  // namespace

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

void describe_back_ends() {
    describe(BackEnd::kCpu);
    const std::string obstacle = obstacle_to_cuda();
    if (obstacle.empty()) return describe(BackEnd::kCuda);
    std::printf("cuda: %s\n", obstacle.c_str());
}

}  // namespace llmc
