// Describes a tensor in global memory to TMA, Hopper's Tensor Memory Accelerator.
#pragma once

#include <cstdint>

namespace llmc::cuda {

// Every TMA load moves one panel: 64 rows of 128 bytes, whose 16-byte packet c of row r lands at packet c ^ (r % 8).
// That is the 128-byte swizzle, which wgmma reads, and which puts a column's packets on different banks.
inline constexpr int kPanelRows = 64, kPanelRowBytes = 128, kPanelBytes = kPanelRows * kPanelRowBytes;

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

// Of a dense (planes,rows,columns) tensor of 2-byte elements, whose address and row length are multiples of 16
// bytes. What a copy finds outside it reads as zeros.
TensorMap make_tensor_map(const void* data, int64_t columns, int64_t rows, int64_t planes = 1);

}  // namespace llmc::cuda
