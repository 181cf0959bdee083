// The stand-in's twin of llmc/cuda/interop.cpp.
#include "llmc/device.h"
#include "llmc/ops/device_interop.h"

std::shared_ptr<char> llmc::device::allocate_staging(size_t bytes) { return make_array<char>(bytes); }
