// Runs of numbers that a file holds in any element type and the host sees as fp32.
#pragma once

#include <algorithm>
#include <vector>

#include "llmc/base/dtype.h"
#include "llmc/io/file.h"

namespace llmc {

inline constexpr int64_t kFloatIoPiece = 1 << 20;

inline void read_floats(const InputFile& file, uint64_t offset, DType stored, float* values, int64_t count) {
    if (stored == DType::FP32) return file.read_at(offset, values, count * sizeof(float));
    std::vector<uint16_t> staged(std::min(count, kFloatIoPiece));
    for (int64_t done = 0; done < count; done += kFloatIoPiece) {
        const int64_t piece = std::min(kFloatIoPiece, count - done);
        file.read_at(offset + done * size_of(stored), staged.data(), piece * size_of(stored));
        convert(values + done, DType::FP32, staged.data(), stored, piece);
    }
}

inline void write_floats(OutputFile& file, DType stored, const float* values, int64_t count) {
    if (stored == DType::FP32) return file.write(values, count * sizeof(float));
    std::vector<uint16_t> staged(std::min(count, kFloatIoPiece));
    for (int64_t done = 0; done < count; done += kFloatIoPiece) {
        const int64_t piece = std::min(kFloatIoPiece, count - done);
        convert(staged.data(), stored, values + done, DType::FP32, piece);
        file.write(staged.data(), piece * size_of(stored));
    }
}

}  // namespace llmc
