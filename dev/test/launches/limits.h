// Whether a card would accept a launch, by the limits in the CUDA programming guide's table of compute capabilities.
// Registers and __launch_bounds__ are known only to nvcc, and are not checked.
#pragma once

#include <string>

#include "dev/test/emulator/llmc/cuda/common/launch.cuh"

namespace llmc::test {

struct Kernel {
    std::string name;     // with its namespaces, template arguments and parameters
    size_t shared_bytes;  // of the __shared__ variables in its own body, but not in the functions that it calls
};

// From this program's symbol table. The emulator makes a __shared__ variable a static one, which has a symbol too.
const Kernel& kernel_at(const void* address);

// Why the card would refuse the launch, or run it wrongly. Empty if it fits.
std::string objection(const Kernel& kernel, const cuda::Launch& how, const cuda::DeviceLimits& card);

}  // namespace llmc::test
