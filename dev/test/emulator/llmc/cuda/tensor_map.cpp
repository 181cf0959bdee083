// Replaces llmc/cuda/tensor_map.cpp in the emulator.
#include "llmc/cuda/sm90/tensor_map.h"

#include "dev/test/emulator/fibers.h"

namespace llmc::cuda {

TensorMap make_tensor_map(const void* data, int64_t columns, int64_t rows, int64_t planes) {
    const uint64_t address = reinterpret_cast<uintptr_t>(data);
    if (address % 16 != 0 || columns % 8 != 0) emulator::stop("a misaligned tensor map");
    return {{address, uint64_t(columns), uint64_t(rows), uint64_t(planes)}};
}

}  // namespace llmc::cuda
