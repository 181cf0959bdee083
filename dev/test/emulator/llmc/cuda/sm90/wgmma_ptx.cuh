// Replaces llmc/cuda/sm90/wgmma_ptx.cuh in the emulator. A wgmma reads shared memory and writes its result only when it
// is waited for, which shows a result used, or a slot released, too soon.
#pragma once

#include <array>

#include "llmc/cuda/sm90/async_ptx.cuh"

namespace llmc::cuda::sm90 {

inline uint64_t matrix_descriptor(const void* shared, int panel_stride) {
    return shared_address(shared) / 16 | panel_stride / 16 << 16;
}

inline void wgmma_fence() {}
inline void wgmma_commit() { emulator::current->wgmmas.commit(); }

template <int kPending>
void wgmma_wait() {
    emulator::current->wgmmas.finish_all_but(kPending);
    __syncwarp();
}

template <class T>
void pin(T&) {}

// What one row of an operand brings to one wgmma: 32 bytes of T.
template <class T>
using Terms = std::array<float, 32 / sizeof(T)>;

template <class T>
Terms<T> operand_terms(uint64_t descriptor, int index, bool transposed) {
    const uint32_t start = (descriptor & 0x3fff) * 16, panel_stride = (descriptor >> 16 & 0x3fff) * 16;
    const char* shared = swizzled(0);
    Terms<T> terms;
    for (uint32_t k = 0; k < 32 / sizeof(T); k++) {
        const uint32_t address = start + (transposed ? index / 64 * panel_stride + k * kPanelRowBytes + index % 64 * 2
                                                     : index * kPanelRowBytes + k * sizeof(T));
        terms[k] = widen(*reinterpret_cast<const T*>(shared + (address ^ (address >> 7 & 7) << 4)));
    }
    return terms;
}

// These two return a function that gives the terms of this lane's row r.
template <class T>
auto left_rows(uint64_t a, bool transposed = false) {
    const int row = threadIdx.x % 128 / 32 * 16 + emulator::current->lane / 4;
    return [=](int r) { return operand_terms<T>(a, row + 8 * r, transposed); };
}

template <class T>
auto left_rows(const uint32_t (&a)[4], bool = false) {
    constexpr int kWord = 4 / sizeof(T);
    const emulator::Offer* quad = emulator::warp_exchange(a, sizeof a) + emulator::current->lane / 4 * 4;
    std::array<Terms<T>, 2> rows;
    for (int i = 0; i < 16 * kWord; i++) {
        const int r = i % 2, k = i / 2, word = r + k / (4 * kWord) * 2;
        rows[r][k] = widen(reinterpret_cast<const T*>(quad[k / kWord % 4].bytes)[word * kWord + k % kWord]);
    }
    return [=](int r) { return rows[r]; };
}

template <class B, class Left>
void defer_wgmma(float (*d)[4], int groups, bool add, Left left, uint64_t b, bool transposed_b) {
    emulator::current->wgmmas.add([=] {
        const Terms<B> rows[2] = {left(0), left(1)};
        for (int c = 0; c < 2 * groups; c++) {
            const auto column = operand_terms<B>(b, c / 2 * 8 + emulator::current->lane % 4 * 2 + c % 2, transposed_b);
            for (int r = 0; r < 2; r++) {
                float sum = add ? d[c / 2][2 * r + c % 2] : 0.0f;
                for (size_t k = 0; k < column.size(); k++) sum += rows[r][k] * column[k];
                d[c / 2][2 * r + c % 2] = sum;
            }
        }
    });
}

template <bool kAdd, bool kTransposedB, bool kTransposedA = false, int kGroups, class Left>
void wgmma(float (&d)[kGroups][4], const Left& a, uint64_t b) {
    defer_wgmma<bf16>(d, kGroups, kAdd, left_rows<bf16>(a, kTransposedA), b, kTransposedB);
}

template <bool kAdd, class A, class B, int kGroups, class Left>
void wgmma_fp8(float (&d)[kGroups][4], const Left& a, uint64_t b) {
    defer_wgmma<B>(d, kGroups, kAdd, left_rows<A>(a), b, false);
}

}  // namespace llmc::cuda::sm90
