// A Linear's matrix as the decoding kernels read it: rows of 16-byte packets, in floatX or quantised. quantised.cuh
// gives the layout within a row.
#pragma once

#include <cuda_runtime.h>

#include "llmc/device.h"
#include "llmc/ops.h"

namespace llmc::cuda {

inline constexpr int kRunPackets = 8;  // of weights: a cache line

// The packets of the input that go with one packet of weights.
LLMC_HOST_DEVICE constexpr int parts_of(WeightFormat format) {
    return format == WeightFormat::Int4 ? 4 : format == WeightFormat::Int8 ? 2 : 1;
}
// The packets that a run takes with its scales.
LLMC_HOST_DEVICE constexpr int run_stride(WeightFormat format) { return kRunPackets + (format == WeightFormat::Int4); }

struct WeightRows {
    const uint4* packets;     // (OC,row_packets())
    const float* row_scales;  // (OC) for int8, and otherwise null
    WeightFormat format;
    int OC, C;

    LLMC_HOST_DEVICE int input_packets() const { return C / static_cast<int>(16 / sizeof(floatX)); }
    LLMC_HOST_DEVICE int runs() const { return (input_packets() - 1) / (kRunPackets * parts_of(format)) + 1; }
    // Quantised rows are padded to whole runs.
    LLMC_HOST_DEVICE int row_packets() const {
        return parts_of(format) == 1 ? input_packets() : runs() * run_stride(format);
    }
};

}  // namespace llmc::cuda

namespace llmc {

class PackedMatrix {
  public:
    cuda::WeightRows rows;  // it points into these two
    device::Array<uint4> packets;
    device::Array<float> row_scales;
};

namespace cuda {

inline WeightRows rows_of(const Linear& linear) {
    if (linear.packed) return linear.packed->rows;
    return {reinterpret_cast<const uint4*>(linear.weight), nullptr, WeightFormat::Native, linear.OC, linear.C};
}

}  // namespace cuda
}  // namespace llmc
