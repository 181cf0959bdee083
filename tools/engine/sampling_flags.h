// The flags by which `generate` and `chat` draw their tokens.
#pragma once

#include "llmc/infer/generator.h"
#include "llmc/io/command_line.h"

namespace llmc {

void declare_sampling_flags(CommandLine& flags, Request& request, int64_t& seed);
void declare_stop_flag(CommandLine& flags, Request& request);

}  // namespace llmc
