// The sizes that the norm kernels and their launch plans agree on.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc::cuda::norm {

inline constexpr int kPackBytes = 16;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxCluster = 8;  // the largest size that every device with clusters accepts

inline constexpr int kColumnSums = 3;      // dweight, dbias and dinp_sum, in that order
inline constexpr int kMaxStages = 4;       // of the backward kernel's ring
inline constexpr int kStripColumns = 256;  // in a block of the general backward kernel

// Of a thread's packs, how many lie within the row at any width that is given this many. These need no bounds
// test. A thread has 1 to 4 packs, or 8.
LLMC_HOST_DEVICE constexpr int certain_packs(int packs) { return packs > 4 ? 4 : packs - 1; }

// L2 prefetch, in rows. The first `early` are prefetched while the previous kernel is still ending, when memory would
// be idle. After that, the group that reads row n prefetches row n + `ahead`, unless that is 0.
struct Prefetch {
    int early = 0, ahead = 0;
};

inline constexpr int kFewRowsWarps = 8;  // the most that the few-rows kernel gives a row

// The shared memory of the RowTeams in a block, where `threads` counts those of a whole cluster: 16 bytes
// of mbarriers, and two float2 for each warp.
LLMC_HOST_DEVICE constexpr int reduction_bytes(int threads, int warp_size) { return 16 * (1 + threads / warp_size); }

// The backward kernel needs about 50 registers for each pack that a thread holds: its weights, x^ and three column
// sums, as floats. An SM has 65,536, so 512 threads may have 128 each, and 256 threads the most there can be, 255.
LLMC_HOST_DEVICE constexpr int max_backward_threads(int packs) { return packs > 2 ? 256 : 512; }

}  // namespace llmc::cuda::norm
