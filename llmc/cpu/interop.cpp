// device_interop.h where device memory is host memory.
#include "llmc/base/error.h"
#include "llmc/device.h"
#include "llmc/ops/device_interop.h"

std::shared_ptr<char> llmc::device::allocate_staging(size_t bytes) {
    try {
        return make_array<char>(bytes);
    } catch (const Error&) {
        return nullptr;
    }
}
