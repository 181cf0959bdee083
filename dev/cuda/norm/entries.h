// What a norm program hands the harness: its table of variants, and a function that launches one by its number.
// entries.cu does the rest for all five programs: the arrays, the reference, and which shapes a variant takes.
#pragma once

#include <array>

#include "dev/cuda/harness/lab.h"
#include "llmc/norm.h"

namespace llmc::lab {

// The kernels that keep a row in registers give each lane 24 elements, so that one warp holds exactly GPT-2's 768
// channels. A wider row takes more warps.
inline constexpr int kLaneColumns = 24;

// What a variant needs of a shape. Where it is not met, the harness leaves the variant out and says so.
enum Needs : unsigned {
    kAnyShape = 0,
    kPairs = 1,           // C is even
    kPacks = 2,           // C is a multiple of x128::size
    kRowInRegisters = 4,  // a block has enough threads to hold a row
    kSharedSums = 8,      // shared memory has room for each warp's column sums
    kIntIndex = 16,       // an int can count the tensor's packs
};

struct NormVariant {
    int number;
    std::string change;            // what it does differently, in a line
    std::vector<int> block_sizes;  // {0} if it chooses its own
    unsigned needs = kAnyShape;
};

// One launcher for each precision: fp32, bf16 and fp16, in the order of DType.
template <class Args>
using Launchers = std::array<void (*)(int kernel_num, const Args& args, int block_size, cudaStream_t stream), 3>;

enum class Residual { Absent, Added };

Entry forward_entry(const std::string& name, NormKind kind, Residual residual, const std::vector<NormVariant>& variants,
                    const Launchers<NormForward>& launchers);
Entry backward_entry(const std::string& name, NormKind kind, const std::vector<NormVariant>& variants,
                     const Launchers<NormBackward>& launchers);

// How many (3, C) rows of partial column sums a backward variant may leave in the workspace.
int max_partials(int64_t N);

// ---- The kernels of llmc/layernorm.cuh, which shipped.cu compiles once for all the programs

void shipped_forward(const NormForward& args, cudaStream_t stream);
void shipped_backward(const NormBackward& args, cudaStream_t stream);
size_t shipped_workspace(const NormBackward& args);
// The last step of a backward pass: adds up the workspace, as (partials, 3, C), into dweight and dbias.
void shipped_column_sums(const NormBackward& args, int partials, cudaStream_t stream);

}  // namespace llmc::lab
