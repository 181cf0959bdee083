// `llmx doctor`: what is here, whether it works, and what would make it faster.
#include <chrono>
#include <filesystem>

#include "llmc/base/error.h"
#include "llmc/io/command_line.h"
#include "llmc/io/file.h"
#include "llmc/io/progress.h"
#include "tools/front/back_ends.h"
#include "tools/front/captured.h"
#include "tools/front/commands.h"
#include "tools/front/machine.h"

namespace llmc {
namespace {

namespace fs = std::filesystem;

class ScratchFolder {
  public:
    ScratchFolder() : path_((fs::temp_directory_path() / "llmx-doctor-XXXXXX").string()) {
        if (!::mkdtemp(path_.data())) fail("cannot make %s; TMPDIR names another place", path_.c_str());
    }
    ~ScratchFolder() {
        std::error_code ignored;
        fs::remove_all(path_, ignored);
    }
    std::string operator/(const std::string& name) const { return join_path(path_, name); }

  private:
    std::string path_;
};

std::string output_of(const std::vector<std::string>& words) {
    const Captured done = capture(words);
    if (!done.succeeded)
        fail("%s failed: %s", words[1].c_str(), done.output.empty() ? "" : done.lines().back().c_str());
    return done.output;
}

// A tiny model learns a verse by heart, and must give it back after a trip through Hugging Face's format.
// Returns the lines in which the trainer names its kernels.
std::string self_test(BackEnd back_end) {
    const std::string opening = "Pack my box", rest = " with five dozen jugs, then count them all again.";
    const std::string program = program_path(back_end);
    const ScratchFolder folder;
    std::string text;
    for (int i = 0; i < 400; i++) text += opening + rest + "\n";
    write_file(folder / "verse.txt", text);
    // clang-format off
    const Captured trained{true, output_of({program, "train", "--text", folder / "verse.txt", "--out", folder / "run", "--vocab-size", "257",
               "--layers", "1", "--channels", "64", "--heads", "1", "-b", "4", "-t", "64", "-x", "150", "-l", "0.01",
               "-s", "0", "-v", "0", "-n", "150", "--profile"})};
    output_of({program, "convert", folder / "run", folder / "exported", "--to", "hf"});
    const std::string written = output_of({program, "generate", "--model", folder / "exported", "--prompt", opening,
                                           "--temperature", "0", "--max-tokens", std::to_string(rest.size())});
    // clang-format on
    if (written.find(rest) == std::string::npos)
        fail("the model did not learn its text, and wrote: %s", written.c_str());
    std::string kernels;
    for (const std::string& line : trained.lines())
        kernels += line.rfind("kernels for", 0) == 0 ? "    " + line + "\n" : "";
    return kernels;
}

bool passes_self_test(const char* name, BackEnd back_end) {
    std::printf("  %s: ", name);
    std::fflush(stdout);
    const auto began = std::chrono::steady_clock::now();
    std::string kernels;
    try {
        kernels = self_test(back_end);
    } catch (const std::exception& error) {
        std::printf("FAILED: %s\n", printable(error.what()).c_str());
        return false;
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    std::printf("ok; prepared, trained, exported and generated in %.1f s\n%s", took.count(), kernels.c_str());
    return true;
}

bool cuda_is_in_fp16() {
    return obstacle_to_cuda().empty() &&
           capture({program_path(BackEnd::kCuda), "--version"}).output.find(" in FP16,") != std::string::npos;
}

void print_machine(const Machine& machine) {
    std::printf("\nMachine\n  %d processors; %s of %s of memory available; %s free on this disk\n", machine.processors,
                format_bytes(machine.available_memory).c_str(), format_bytes(machine.memory).c_str(),
                format_bytes(machine.free_disk).c_str());
    for (const Card& card : machine.cards) {
        std::printf("  %s: sm_%d, %d MiB, driver %s\n", card.name.c_str(), card.capability, card.total_mib,
                    card.driver.c_str());
    }
}

}  // namespace

int doctor_command(const std::vector<std::string>& arguments) {
    CommandLine flags(
        "usage: llmx doctor\n\n"
        "Checks the machine, trains and runs a tiny model on each back end, and says what would make llmx faster.\n"
        "It downloads nothing, and fails if a self-test does.");
    if (!flags.parse(arguments)) return 0;
    const Machine machine = inspect_machine();
    print_version();
    print_machine(machine);

    std::puts("\nSelf-test");
    bool sound = passes_self_test("cpu", BackEnd::kCpu);
    if (obstacle_to_cuda().empty()) sound &= passes_self_test("cuda", BackEnd::kCuda);

    const std::vector<std::string> advice = speed_advice(machine, cuda_built_for(), cuda_is_in_fp16());
    std::puts(advice.empty() ? "\nNothing was found that would make it faster." : "\nTo go faster");
    for (const std::string& line : advice) std::printf("  %s\n", line.c_str());
    return sound ? 0 : 1;
}

}  // namespace llmc
