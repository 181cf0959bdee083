// Finding llmx-cpu and llmx-cuda, choosing between them, and starting one.
#pragma once

#include <string>
#include <vector>

namespace llmc {

enum class BackEnd { kCpu, kCuda };

// Takes --device out of the arguments, and returns its value: "cpu", "cuda" or "auto".
std::string take_device_flag(std::vector<std::string>& arguments);

// Says on stderr which it is, and why if the GPU was passed over. A device that was asked for and cannot be had is an
// Error.
BackEnd choose_back_end(const std::string& device);

// Becomes that program, so that signals and the exit code are its own.
[[noreturn]] void hand_over(BackEnd back_end, const std::vector<std::string>& words);

// One line for each back end: its device and libraries, or why it cannot run.
void describe_back_ends();

}  // namespace llmc
