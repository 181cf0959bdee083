// The commands of llmx that run a model. Each gets the words after its name, calls device::open, and returns the exit
// code. `llmx` has already taken out --device, chosen the back end and said so on stderr.
#pragma once

#include <string>
#include <vector>

namespace llmc {

int train_command(const std::vector<std::string>& arguments);
int generate_command(const std::vector<std::string>& arguments);
int chat_command(const std::vector<std::string>& arguments);
int eval_command(const std::vector<std::string>& arguments);
int convert_command(const std::vector<std::string>& arguments);
int serve_command(const std::vector<std::string>& arguments);

// What `serve` is built on, with its version; empty in a build without it.
std::string server_library();

}  // namespace llmc
