// Finding llmx-cpu and llmx-cuda, choosing between them, and starting one.
#pragma once

#include <string>
#include <vector>

namespace llmc {

enum class BackEnd { kCpu, kCuda };

std::string own_path();
std::string program_path(BackEnd back_end);
// Empty if nothing is in the way.
std::string obstacle_to_cuda();
// The compute capabilities that llmx-cuda has code for; none if it is not there.
std::vector<int> cuda_built_for();

// Takes --device out of the arguments, and returns its value: "cpu", "cuda" or "auto".
std::string take_device_flag(std::vector<std::string>& arguments);

// Says on stderr which it is, and why if the GPU was passed over. A device that was asked for and cannot be had is an
// Error.
BackEnd choose_back_end(const std::string& device);

// Becomes that program, so that signals and the exit code are its own.
[[noreturn]] void hand_over(BackEnd back_end, const std::vector<std::string>& words);

// The version; for each back end its device and libraries, or why it cannot run; and the libraries that they share.
void print_version();

}  // namespace llmc
