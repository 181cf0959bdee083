// The steps from a scalar loop to the shipped CPU norms. The lab's own kernels take dense rows with a weight, and a
// bias exactly when they are LayerNorm; parameters have the rows' type and column sums are fp32.
#pragma once

#include "llmc/cpu/norm_kernels.h"

namespace llmc::cpu {

// variants_simd.cpp. `four_sums` picks the shipped way of summing a row over a single running sum.
LLMC_PER_ISA(void simple_forward_rows(const NormForward& args, int64_t begin, int64_t end, bool four_sums);)
LLMC_PER_ISA(void simple_backward_rows(const NormBackward& args, int64_t begin, int64_t end, const ColumnSums& sums,
                                       bool four_sums);)
LLMC_PER_ISA(void copy_floats(float* to, const float* from, int64_t count, Stores stores);)

}  // namespace llmc::cpu

namespace llmc::lab {

enum class Step { Scalar, OneSum, FourSums, ShippedUnstreamed, Shipped };

struct Variant {
    int number;
    cpu::Isa isa;
    Step step;
    const char* idea;
};

inline constexpr Variant kVariants[] = {
    {1, cpu::Isa::Portable, Step::Scalar, "plain loops: each addition waits for the one before"},
    {2, cpu::Isa::Avx2, Step::OneSum, "8 lanes to an addition"},
    {3, cpu::Isa::Avx512, Step::OneSum, "16 lanes"},
    {4, cpu::Isa::Avx2, Step::FourSums, "2 with four sums in flight"},
    {5, cpu::Isa::Avx512, Step::FourSums, "3 with four sums in flight"},
    {6, cpu::Isa::Avx512, Step::ShippedUnstreamed, "fewer walks, and the next row fetched while one is written"},
    {7, cpu::Isa::Portable, Step::Shipped, "shipped, in 4 lanes"},
    {8, cpu::Isa::Avx2, Step::Shipped, "shipped, in 8 lanes"},
    {9, cpu::Isa::Avx512, Step::Shipped, "shipped: 6, with large outputs streamed past the cache"},
};

// Each runs in the active instruction set, on all threads if the tensor is large.
void forward(Step step, const NormForward& args);
void backward(Step step, const NormBackward& args);
size_t backward_workspace(const NormBackward& args);

enum class Copy { Library, Cached, Streamed };  // memcpy, or vectors with either kind of store
void copy_bytes(void* to, const void* from, size_t bytes, Copy how);

}  // namespace llmc::lab
