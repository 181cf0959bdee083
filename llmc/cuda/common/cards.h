// The classes of GPU that we serve, with their published limits. LLMX_CARD names one, and a newer GPU then keeps to its
// limits and takes its kernels, so that they can be tested and timed there. It needs no CUDA.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "llmc/base/error.h"

namespace llmc::cuda {

struct DeviceLimits {
    int sm_count;
    int shared_per_block;  // bytes, opted in
    int shared_per_sm;
    int l2_bytes;
    int arch;  // of the code that the driver loaded, such as 90; an older one than the GPU's if that is all we carry
    double bandwidth = 3.35e12;  // of memory, in bytes a second. A named card has that of the GPU that plays it
};

struct Card {
    const char* name;
    DeviceLimits limits;
};

// clang-format off
inline constexpr Card kCards[] = {
    //           SMs  shared: block, SM      L2        arch
    {"t4",      { 40,  64 << 10,  64 << 10,   4 << 20,  75}},
    {"a100",    {108, 163 << 10, 164 << 10,  40 << 20,  80}},
    {"rtx3090", { 82,  99 << 10, 100 << 10,   6 << 20,  86}},
    {"rtx4090", {128,  99 << 10, 100 << 10,  72 << 20,  89}},
    {"h100",    {132, 227 << 10, 228 << 10,  50 << 20,  90}},
    {"b200",    {148, 227 << 10, 228 << 10, 126 << 20, 100}},
    {"rtx5090", {170,  99 << 10, 100 << 10,  96 << 20, 120}},
};
// clang-format on

// `real`, cut down to the card that LLMX_CARD names, if it names one.
inline DeviceLimits as_named_card(const DeviceLimits& real) {
    const char* name = std::getenv("LLMX_CARD");
    if (name == nullptr || *name == '\0') return real;
    std::string names;
    for (const auto& [known, card] : kCards) {
        names += format(" %s", known);
        if (std::strcmp(name, known) != 0) continue;
        // Of what we use, later GPUs have all of Hopper's instructions but wgmma, so Hopper's code can play theirs.
        const int arch = real.arch == 90 && card.arch > 90 ? card.arch : std::min(real.arch, card.arch);
        return {std::min(real.sm_count, card.sm_count),
                std::min(real.shared_per_block, card.shared_per_block),
                std::min(real.shared_per_sm, card.shared_per_sm),
                std::min(real.l2_bytes, card.l2_bytes),
                arch,
                real.bandwidth};
    }
    fail("LLMX_CARD is '%s', and must be one of:%s", name, names.c_str());
}

// The arch to choose kernels for, given the GPU's compute capability and the PTX version of the code that it loaded.
// wgmma exists on 9.0 alone, so Hopper's PTX on a later GPU counts as that GPU's.
inline int arch_of_loaded_code(int capability, int ptx_version) { return ptx_version == 90 ? capability : ptx_version; }

}  // namespace llmc::cuda
