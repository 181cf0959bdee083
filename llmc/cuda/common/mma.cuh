// A warp's tensor-core multiplication (mma.sync) and its operand loads (ldmatrix): fp16 from arch 75 on, and bf16
// and TF32 from arch 80 on. The emulator replaces this file.
//
// A matrix is spread over the warp's registers as fragments. With g = lane / 4 and c = 2 * (lane % 4), a lane holds
// these (row, column) pairs of adjacent columns:
//   a (16x16)  a[0] (g, c)   a[1] (g + 8, c)   a[2] (g, c + 8)   a[3] (g + 8, c + 8)
//   b (8x16)   b0   (g, c)   b1   (g, c + 8)
//   d (16x8)   d[0], d[1] (g, c)   d[2], d[3] (g + 8, c)
#pragma once

#include "llmc/cuda/common/ptx.cuh"

namespace llmc::cuda {

// d += a * b^T, in bf16 with fp32 sums.
LLMC_DEVICE void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if LLMC_HAS_AMPERE
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    __trap();
#endif
}

// The same in fp16. Turing's instruction is half as deep, so it takes columns 0 to 7 of a and b, and then 8 to 15.
LLMC_DEVICE void mma_fp16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if LLMC_HAS_AMPERE
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
    }
#endif
}

// Whichever of the two E is.
template <class E>
LLMC_DEVICE void mma_16bit(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(sizeof(E) == 2);
    if constexpr (dtype_of<E> == DType::BF16) {
        mma_bf16(d, a, b0, b1);
    } else {
        mma_fp16(d, a, b0, b1);
    }
}

// The same in TF32, which ignores an fp32's last 13 bits. A word is one value, so a is 16x8 and b is 8x8.
LLMC_DEVICE void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if LLMC_HAS_AMPERE
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    __trap();
#endif
}

// Four 8x8 matrices of 16-bit values. Lane 8i + r gives the address of row r of matrix i, and out[i] is its (g, c).
LLMC_DEVICE void load_matrices(uint32_t (&out)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
}

// The same, with each matrix transposed.
LLMC_DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
}

}  // namespace llmc::cuda
