// Where the rows of a strided tensor of shape (samples, channels, rows, C) lie. A row's C elements are adjacent.
#pragma once

#include "llmc/base/dtype.h"

namespace llmc {

struct RowLayout {
    int64_t rows = 0, channels = 1, samples = 1;
    int64_t row_stride = 0, channel_stride = 0, sample_stride = 0;  // in elements; unused where the extent is 1

    LLMC_HOST_DEVICE static RowLayout dense(int64_t N, int64_t C) { return {N, 1, 1, C, 0, 0}; }

    LLMC_HOST_DEVICE int64_t count() const { return rows * channels * samples; }

    LLMC_HOST_DEVICE bool is_dense(int64_t C) const { return channels == 1 && samples == 1 && row_stride == C; }

    // The first element of row n, counting rows fastest and samples slowest.
    LLMC_HOST_DEVICE int64_t offset(int64_t n) const {
        if (channels == 1 && samples == 1) return n * row_stride;
        const int64_t plane = n / rows, sample = plane / channels;
        return (n - plane * rows) * row_stride + (plane - sample * channels) * channel_stride + sample * sample_stride;
    }
};

}  // namespace llmc
