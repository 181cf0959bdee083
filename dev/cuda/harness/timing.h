// Times kernels as replayed graphs, so that the host's launch cost stays out of the figures.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <string>
#include <vector>

#include "dev/cuda/harness/arrays.h"

namespace llmc::lab {

// Enqueues one call on the arrays of `set`.
using Call = std::function<void(int set, cudaStream_t stream)>;

struct Timing {
    double microseconds = 0;  // the median, for one call
    double spread = 0;        // between the quartiles, as a share of the median
};

// How many sets of arrays a call that moves `bytes` must rotate over to find none of them in the cache.
int cold_sets(double bytes);

// The calls take turns, `repeats` times, so that drift in clocks or heat meets them all alike. Each rotates over
// `sets` sets; one set means a warm cache. `bytes` only sizes the graphs.
std::vector<Timing> benchmark(const std::vector<Call>& candidates, int sets, double bytes, int repeats);

// The two baselines: cudaMemcpyAsync, and a vectorised copy kernel under PDL. Each reads and writes `bytes` in all.
std::vector<Call> copies(Arrays& arrays, double bytes);

std::string gpu_name();

}  // namespace llmc::lab
