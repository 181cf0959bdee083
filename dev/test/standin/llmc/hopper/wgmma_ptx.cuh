// The stand-in's twin of llmc/hopper/wgmma_ptx.cuh. A product reads shared memory and writes its result only when it is
// waited for, which shows a result used, or a slot released, too soon.
#pragma once

#include <array>

#include "llmc/hopper/async_ptx.cuh"

namespace llmc::cuda::hopper {

inline uint64_t describe(const void* shared, int panel_stride) {
    return shared_address(shared) / 16 | panel_stride / 16 << 16;
}

inline void begin_products() {}
inline void commit_products() { standin::current->products.commit(); }

template <int kPending>
void wait_for_products() {
    standin::current->products.finish_all_but(kPending);
    __syncwarp();
}

template <class T>
void pin(T&) {}

using Terms = std::array<float, 16>;

// The 16 values that row `index` of an operand brings to one product.
inline Terms operand_terms(uint64_t descriptor, int index, bool transposed) {
    const uint32_t start = (descriptor & 0x3fff) * 16, panel_stride = (descriptor >> 16 & 0x3fff) * 16;
    const char* shared = swizzled(0);
    Terms terms;
    for (int k = 0; k < 16; k++) {
        const uint32_t address = start + (transposed ? index / 64 * panel_stride + k * kPanelRowBytes + index % 64 * 2
                                                     : index * kPanelRowBytes + k * 2);
        terms[k] = widen(*reinterpret_cast<const bf16*>(shared + (address ^ (address >> 7 & 7) << 4)));
    }
    return terms;
}

// left(r) gives the terms of this lane's row r.
template <class Left>
void defer_product(float (*d)[4], int groups, bool add, Left left, uint64_t b, bool transposed_b) {
    standin::current->products.add([=] {
        const Terms rows[2] = {left(0), left(1)};
        for (int c = 0; c < 2 * groups; c++) {
            const Terms column = operand_terms(b, c / 2 * 8 + standin::current->lane % 4 * 2 + c % 2, transposed_b);
            for (int r = 0; r < 2; r++) {
                float sum = add ? d[c / 2][2 * r + c % 2] : 0.0f;
                for (int k = 0; k < 16; k++) sum += rows[r][k] * column[k];
                d[c / 2][2 * r + c % 2] = sum;
            }
        }
    });
}

template <bool kAdd, bool kTransposedB, bool kTransposedA = false, int kGroups>
void wgmma(float (&d)[kGroups][4], uint64_t a, uint64_t b) {
    const int row = threadIdx.x % 128 / 32 * 16 + standin::current->lane / 4;
    defer_product(
        d, kGroups, kAdd, [=](int r) { return operand_terms(a, row + 8 * r, kTransposedA); }, b, kTransposedB);
}

template <bool kAdd, bool kTransposedB, int kGroups>
void wgmma(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
    const standin::Offer* quad = standin::warp_exchange(a, sizeof a) + standin::current->lane / 4 * 4;
    std::array<Terms, 2> rows;
    for (int i = 0; i < 32; i++) {
        const int r = i / 16, k = i % 16;
        rows[r][k] = widen(reinterpret_cast<const bf16*>(quad[k % 8 / 2].bytes)[2 * (r + k / 8 * 2) + k % 2]);
    }
    defer_product(
        d, kGroups, kAdd, [=](int r) { return rows[r]; }, b, kTransposedB);
}

}  // namespace llmc::cuda::hopper
