// Weight-only quantisation on a GPU: how a matrix is stored in 8 or 4 bits, and how a kernel turns it back into 16-bit
// values in registers, on their way to the tensor cores.
//
// The order of the terms in a dot product is free, so a row is laid out for the lanes that read it. Four lanes read
// four adjacent packets. Each packet has kParts parts of 8 weights, and part j of lane t's goes with packet 4j + t of
// the input. So the four lanes also read adjacent packets of the input.
//
//   int8   2 parts a packet, and one fp32 scale a row, which multiplies the finished sum
//   int4   4 parts a packet, and one 16-bit scale a packet. Each run of 8 packets is followed by a packet of their
//          scales, so that whatever copies a row brings them along. That is 4.5 bits a weight
//
// Converting integers one by one would take longer than reading them. Instead, their bits are put into the fraction of
// a float whose last place is 1, two to a word, and one packed multiply-add does the rest.
#pragma once

#include "llmc/cuda/common/row_ptx.cuh"
#include "llmc/cuda/common/thread_group.cuh"
#include "llmc/cuda/matmul/weight_rows.h"

namespace llmc::cuda {

// A codec's `part` gives 8 weights as a packet of E. Its `Scale` is what it needs besides the packet, and scale_of
// reads that for packet p of a run of 8.
template <class E, WeightFormat kFormat>
struct Codec {
    static constexpr int kParts = 1;
    struct Scale {};

    static LLMC_DEVICE Scale scale_of(const uint4* /*run*/, int /*p*/) { return {}; }
    static LLMC_DEVICE uint4 part(uint4 packet, int /*j*/, Scale) { return packet; }
};

LLMC_DEVICE uint32_t word_of(uint4 packet, int w) {
    return w == 0 ? packet.x : w == 1 ? packet.y : w == 2 ? packet.z : packet.w;
}

// A word has weights 0, 2, 1 and 3 of four, as signed bytes.
template <class E>
struct Codec<E, WeightFormat::Int8> : Codec<E, WeightFormat::Native> {
    static constexpr int kParts = 2;

    static LLMC_DEVICE uint4 part(uint4 packet, int j, typename Codec::Scale) {
        const uint32_t first = word_of(packet, 2 * j), second = word_of(packet, 2 * j + 1);
        return {pair(first), pair(first >> 8), pair(second), pair(second >> 8)};
    }

    // Of bytes 0 and 2, exactly. bf16's fraction has room for 7 bits, so it is (128 + those) - (128, or 256 if the sign
    // is set). In fp16 it is (1024 + 128 + the byte) - 1152.
    static LLMC_DEVICE uint32_t pair(uint32_t word) {
        if constexpr (dtype_of<E> == DType::BF16) {
            return fma_pair<E>(mask_and_flip(word, 0x007f007fu, 0x43004300u), 0x3f803f80u,
                               mask_and_flip(word, 0x00800080u, 0xc300c300u));
        } else {
            return fma_pair<E>(mask_and_flip(word, 0x00ff00ffu, 0x64806480u), 0x3c003c00u, 0xe480e480u);
        }
    }
};

// A word has weights 0, 2, 4, 6, 1, 3, 5 and 7 of a part, as levels from 0 to 15. A weight is (kBase + level) * step +
// offset, where offset is -(kBase + 8) * step, rounded to E. That rounding shifts the grid by up to half a step, by an
// amount that depends on the step's last bits. The quantiser knows it, and so gets to choose the shift at no cost.
template <class E>
struct Codec<E, WeightFormat::Int4> {
    static constexpr int kParts = 4;
    static constexpr float kBase = dtype_of<E> == DType::BF16 ? 128 : 1024;
    static constexpr uint32_t kBaseBits = dtype_of<E> == DType::BF16 ? 0x43004300u : 0x64006400u;
    struct Scale {
        uint32_t step, offset;  // each twice
    };

    static LLMC_DEVICE Scale scale_of(const uint4* run, int p) {
        const uint32_t step = reinterpret_cast<const uint16_t*>(run + kRunPackets)[p] * 0x00010001u;
        return {step, fma_pair<E>(step, (kBaseBits + 0x00080008u) | 0x80008000u, 0)};
    }

    static LLMC_DEVICE uint4 part(uint4 packet, int j, Scale scale) {
        const auto pair = [&, word = word_of(packet, j)](int i) {
            return fma_pair<E>(mask_and_flip(word >> 4 * i, 0x000f000fu, kBaseBits), scale.step, scale.offset);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};

// Calls body with the format as a constant.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `body` is host code in a launcher, and device code in a kernel
#endif
template <class Body>
LLMC_HOST_DEVICE void with_format(WeightFormat format, Body body) {
    switch (format) {
        case WeightFormat::Native:
        case WeightFormat::BF16: return body(std::integral_constant<WeightFormat, WeightFormat::Native>{});
        case WeightFormat::Int8: return body(std::integral_constant<WeightFormat, WeightFormat::Int8>{});
        case WeightFormat::Int4: return body(std::integral_constant<WeightFormat, WeightFormat::Int4>{});
    }
}

// The first column of part j of a row's packet p, where p counts no scales.
template <int kParts>
LLMC_DEVICE int column_of_part(int p, int j) {
    return 8 * ((p / 4 * kParts + j) * 4 + p % 4);
}

// ---- Quantising

// A block takes a row, whose largest weight becomes 127.
template <class E>
__global__ void quantise_int8_kernel(uint4* packets, float* row_scales, const E* weight, int C, int row_packets) {
    const E* row = weight + int64_t{blockIdx.x} * C;
    float peak = 1e-30f;
    for (int c = threadIdx.x; c < C; c += blockDim.x) peak = fmaxf(peak, fabsf(to_float(row[c])));
    peak = block_max(peak);
    if (threadIdx.x == 0) row_scales[blockIdx.x] = peak / 127;
    auto* words = reinterpret_cast<uint32_t*>(packets + int64_t{blockIdx.x} * row_packets);
    for (int w = threadIdx.x; w < 4 * row_packets; w += blockDim.x) {
        const int first = column_of_part<2>(w / 4, w % 4 / 2) + w % 2 * 4;
        uint32_t word = 0;
        for (int i = 0; i < 4 && first < C; i++) {
            const auto level = static_cast<int>(rintf(to_float(row[first + i]) * (127 / peak)));
            word |= static_cast<uint32_t>(level & 0xff) << (i / 2 * 8 + i % 2 * 16);
        }
        words[w] = word;
    }
}

// The 16 values that one step gives, as the codec computes them.
template <class E>
struct Int4Grid {
    static constexpr float kBase = Codec<E, WeightFormat::Int4>::kBase;
    float step, offset, inverse;

    LLMC_DEVICE explicit Int4Grid(float wanted)
        : step(as_stored<E>(wanted)), offset(as_stored<E>(-(kBase + 8) * step)), inverse(step == 0 ? 0 : 1 / step) {}
    LLMC_DEVICE float level(float weight) const {
        return fminf(fmaxf(rintf((weight - offset) * inverse) - kBase, 0), 15);
    }
    LLMC_DEVICE float nearest(float weight) const { return as_stored<E>(fmaf(kBase + level(weight), step, offset)); }
};

// A thread takes a packet, and keeps the best of 64 steps by squared error. They put the largest weight near either end
// of the grid, or a little beyond it. On SmolLM2-360M's matrices that error is a fifth below that of llama.cpp's Q4_0.
template <class E>
__global__ void quantise_int4_kernel(uint4* packets, const E* weight, int OC, int C, int runs) {
    const int64_t row = global_thread() / (runs * kRunPackets);
    if (row >= OC) return;
    const int p = static_cast<int>(global_thread() % (runs * kRunPackets));
    float values[32] = {}, peak = 0;
    int count = 0;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        const int column = column_of_part<4>(p, i / 8) + i % 8;
        if (column < C) values[i] = to_float(weight[row * C + column]), count++;
        if (fabsf(values[i]) > fabsf(peak)) peak = values[i];
    }
    Int4Grid<E> best(0);
    float least = INFINITY;
    for (int attempt = 0; attempt < 64 && peak != 0; attempt++) {
        const Int4Grid<E> grid(peak / (attempt < 40 ? -9.4f + 0.07f * attempt : 6.3f + 0.07f * (attempt - 40)));
        float error = 0;
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const float miss = i < count ? grid.nearest(values[i]) - values[i] : 0;
            error = fmaf(miss, miss, error);
        }
        if (error < least) least = error, best = grid;
    }
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 32; i++)
        words[i / 8] |= static_cast<uint32_t>(best.level(values[i])) << (i % 8 / 2 * 4 + i % 2 * 16);
    uint4* run = packets + (row * runs + p / kRunPackets) * (kRunPackets + 1);
    run[p % kRunPackets] = {words[0], words[1], words[2], words[3]};
    reinterpret_cast<E*>(run + kRunPackets)[p % kRunPackets] = from_float<E>(best.step);
}

// out (OC,C), with a thread for each packet of weights.
template <class E, WeightFormat kFormat>
__global__ void dequantise_kernel(E* out, WeightRows rows) {
    using Format = Codec<E, kFormat>;
    const int across = rows.runs() * kRunPackets, p = static_cast<int>(global_thread() % across);
    const int64_t row = global_thread() / across;
    if (row >= rows.OC || column_of_part<Format::kParts>(p, 0) >= rows.C) return;
    const uint4* run = rows.packets + row * rows.row_packets() + p / kRunPackets * run_stride(kFormat);
    const uint4 packet = run[p % kRunPackets];
    const auto scale = Format::scale_of(run, p % kRunPackets);
#pragma unroll
    for (int j = 0; j < Format::kParts; j++) {
        Packed128<E> values = as_packed<E>(Format::part(packet, j, scale));
        if (kFormat == WeightFormat::Int8)
            values = Packed128<E>::from([&](int i) { return values[i] * rows.row_scales[row]; });
        const int column = column_of_part<Format::kParts>(p, j);
        if (column < rows.C) store128(out + row * rows.C + column, values);
    }
}

}  // namespace llmc::cuda
