// The emulator's twin of llmc/cuda/common/cluster_occupancy.cuh.
#pragma once

#include "llmc/cuda/common/launch.cuh"

namespace llmc::cuda {

// As on a real card, some multiprocessors are left over.
template <class... Params>
int resident_clusters(void (*)(Params...), const Launch& how) {
    return std::max(1, (emulator::limits.sm_count - 1) / how.cluster);
}

}  // namespace llmc::cuda
