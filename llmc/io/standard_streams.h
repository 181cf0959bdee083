// stdout, for results. A command that could not write them has failed. (notice.h has stderr.)
#pragma once

#include <functional>
#include <string_view>

namespace llmc {

// Writes and flushes, or throws an Error with the cause.
void print(std::string_view bytes);

// The body of each command's `main`: report_errors, and an error too if anything written to stdout was lost.
int run_command(const std::function<int()>& body);

}  // namespace llmc
