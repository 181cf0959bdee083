// The shape of one weight matrix's LoRA adapter. It holds no floatX, so services may use it too.
#pragma once

#include <cstdint>

#include "llmc/base/dtype.h"

namespace llmc {

// A matrix (OC,C) may be several stacked ones, as Q, K and V are. Each of those parts that is adapted becomes
// W + scale * B A, with an A (rank,C) and a B (its rows,rank) of its own. In memory all the As come first, then the Bs.
struct LoraShape {
    struct Part {
        int first_row, rows;  // in the matrix
    };
    static constexpr int kMaxParts = 3;

    int OC = 0, C = 0, rank = 0;
    float scale = 0;
    int parts = 0;  // 0: the matrix has no adapter
    Part part[kMaxParts] = {};

    LLMC_HOST_DEVICE int width() const { return parts * rank; }  // R: the rows of all the As
    LLMC_HOST_DEVICE int64_t a_offset(int p) const { return int64_t{p} * rank * C; }
    LLMC_HOST_DEVICE int64_t b_offset(int p) const {
        int64_t offset = a_offset(parts);
        for (int i = 0; i < p; i++) offset += int64_t{part[i].rows} * rank;
        return offset;
    }
    LLMC_HOST_DEVICE int64_t size() const { return b_offset(parts); }

    // Together the Bs are a block-diagonal matrix (OC,R). This is where its element lies in memory, or -1 for a zero.
    LLMC_HOST_DEVICE int64_t place_of(int row, int column) const {
        const int p = column / rank, own_row = row - part[p].first_row;
        return own_row >= 0 && own_row < part[p].rows ? b_offset(p) + int64_t{own_row} * rank + column % rank : -1;
    }
};

}  // namespace llmc
