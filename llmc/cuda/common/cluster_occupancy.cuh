// How many clusters of a kernel run at once. The emulator has a twin of this file.
#pragma once

#include "llmc/cuda/common/launch.cuh"

namespace llmc::cuda {

// Often fewer than the multiprocessors would hold, because a cluster must lie within one group of them.
template <class... Params>
int resident_clusters(void (*kernel)(Params...), const Launch& how) {
    allow_shared(kernel, how.shared_bytes);
    cudaLaunchAttribute size = {};
    size.id = cudaLaunchAttributeClusterDimension;
    size.val.clusterDim = {static_cast<unsigned>(how.cluster), 1, 1};
    const cudaLaunchConfig_t config = {how.grid, how.block, how.shared_bytes, how.stream, &size, 1};
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "size a launch");
    return clusters;
}

}  // namespace llmc::cuda
