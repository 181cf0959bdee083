// The one-thread norm kernels of each instruction set, which norm.cpp divides among threads.
#pragma once

#include "llmc/cpu/isa.h"
#include "llmc/norm.h"

namespace llmc::cpu {

// Below this, waking a thread costs more than it saves. Measured on Zen 5.
inline constexpr int64_t kNormThreadedElements = 64 << 10;

// Streamed stores are non-temporal: they bypass the caches, which saves reading the lines that they overwrite.
enum class Stores { Cached, Streamed };

// One chunk of rows' column sums, each (C), or null if it is not wanted.
struct ColumnSums {
    float *dweight, *dbias, *dinp_sum;
};

LLMC_PER_ISA(void norm_forward_rows(const NormForward& args, int64_t begin, int64_t end, Stores stores);)
// Overwrites `sums`.
LLMC_PER_ISA(void norm_backward_rows(const NormBackward& args, int64_t begin, int64_t end, const ColumnSums& sums,
                                     Stores stores);)
// Columns [begin, end) of total = the sum of `count` partial rows, which are `pitch` apart, in their order.
LLMC_PER_ISA(void norm_add_partials(const NormBackward& args, void* total, const float* partials, int64_t count,
                                    int64_t pitch, int64_t begin, int64_t end);)

}  // namespace llmc::cpu
