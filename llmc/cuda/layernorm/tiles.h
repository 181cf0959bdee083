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

// Of a thread's packs, how many lie within the row at any width that is given this many. Tiles are 1 to 4, or 8.
LLMC_HOST_DEVICE constexpr int certain_packs(int packs) { return packs > 4 ? 4 : packs - 1; }

// Rows that the packed kernels send for to L2. The `early` first ones are asked for while the kernel before is still
// ending, when memory would be idle. After that, whoever reads a row asks for the one `ahead` of it, unless that is 0.
struct Lookahead {
    int early = 0, ahead = 0;
};

inline constexpr int kFewRowsWarps = 8;  // the most that the few-rows kernel gives a row

// The shared memory of the RowTeams in a block, where `threads` counts those of a whole cluster.
LLMC_HOST_DEVICE constexpr int team_bytes(int threads, int warp_size) { return 16 * (1 + threads / warp_size); }

// The backward kernel needs about 50 registers for each pack that a thread holds.
LLMC_HOST_DEVICE constexpr int max_backward_threads(int packs) { return packs > 2 ? 256 : 512; }

}  // namespace llmc::cuda::norm
