// The commands that `llmx` does itself. Each takes the words after its name and returns the exit code.
#pragma once

#include <string>
#include <vector>

namespace llmc {

int tokenize_command(const std::vector<std::string>& arguments);
int prepare_command(const std::vector<std::string>& arguments);
int plot_command(const std::vector<std::string>& arguments);
int doctor_command(const std::vector<std::string>& arguments);
int completion_command(const std::vector<std::string>& arguments);

}  // namespace llmc
