// wgmma: the four warps of a warpgroup multiply a 64x16 operand by an Nx16 one on the tensor cores, asynchronously. The
// right operand is in shared memory, and the left is there too or in registers. Warp w holds rows 16w to 16w + 15 of
// the 64xN result, and of a left operand in registers, laid out as for mma.sync. The emulator replaces this file.
//
// The order of use is wgmma_fence, any number of wgmmas, wgmma_commit, other work, and wgmma_wait. Until that wait,
// their registers must not be touched, nor their shared memory refilled.
#pragma once

#include "llmc/cuda/sm90/async_ptx.cuh"

namespace llmc::cuda::sm90 {

// How a wgmma is told of an operand that starts at `shared` in swizzled panels, which are `panel_stride` bytes apart.
// Addresses are in units of 16 bytes.
LLMC_DEVICE uint64_t matrix_descriptor(const void* shared, int panel_stride) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{8 * kPanelRowBytes / 16} << 32;
    return kSwizzle128 | kEightRows | ((shared_address(shared) & 0x3ffff) / 16 | panel_stride / 16 << 16);
}

// A fence comes before the first wgmma of a group, since ordinary code has touched its registers. A commit ends the
// group.
LLMC_DEVICE void wgmma_fence() { LLMC_SM90A("wgmma.fence.sync.aligned;" ::: "memory"); }
LLMC_DEVICE void wgmma_commit() { LLMC_SM90A("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most kPending groups are unfinished. They finish in order.
template <int kPending>
LLMC_DEVICE void wgmma_wait() {
    LLMC_SM90A("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of a register across the waits and fences above.
LLMC_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
LLMC_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// An instruction lists every register, so these spell out 32, 64, 96 and 128 of them.
// clang-format off
#define LLMC_NAMES32 \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15" \
    ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LLMC_NAMES64 LLMC_NAMES32 \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LLMC_NAMES96 LLMC_NAMES64 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LLMC_NAMES128 LLMC_NAMES96 \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LLMC_D4(use, i) use(d[i][0]), use(d[i][1]), use(d[i][2]), use(d[i][3])
#define LLMC_D16(use, i) LLMC_D4(use, i), LLMC_D4(use, i + 1), LLMC_D4(use, i + 2), LLMC_D4(use, i + 3)
#define LLMC_D32(use, i) LLMC_D16(use, i), LLMC_D16(use, i + 4)
#define LLMC_D64(use, i) LLMC_D32(use, i), LLMC_D32(use, i + 8)
#define LLMC_D96(use, i) LLMC_D64(use, i), LLMC_D32(use, i + 16)
#define LLMC_D128(use, i) LLMC_D64(use, i), LLMC_D64(use, i + 16)
#define LLMC_WGMMA(shape, count, operands, ...)                                                      \
    if constexpr (kAdd) {                                                                            \
        LLMC_SM90A("wgmma.mma_async.sync.aligned." shape " {" LLMC_NAMES##count "}, " operands ";"   \
                   : LLMC_D##count("+f", 0) : __VA_ARGS__);                                          \
    } else {                                                                                         \
        LLMC_SM90A("wgmma.mma_async.sync.aligned." shape " {" LLMC_NAMES##count "}, " operands ";"   \
                   : LLMC_D##count("=f", 0) : __VA_ARGS__);                                          \
    }

// d = (kAdd ? d : 0) + a (64x16) * b^T in bf16, where b is Nx16 or, if kTransposedB, stored as 16xN.
template <bool kAdd, bool kTransposedB, bool kTransposedA = false, int kGroups>
LLMC_DEVICE void wgmma(float (&d)[kGroups][4], uint64_t a, uint64_t b) {
#define LLMC_INPUTS "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{kTransposedA}), "n"(int{kTransposedB})
    if constexpr (kGroups == 8) {
        LLMC_WGMMA("m64n64k16.f32.bf16.bf16", 32, "%32, %33, %34, 1, 1, %35, %36", LLMC_INPUTS)
    } else if constexpr (kGroups == 16) {
        LLMC_WGMMA("m64n128k16.f32.bf16.bf16", 64, "%64, %65, %66, 1, 1, %67, %68", LLMC_INPUTS)
    } else if constexpr (kGroups == 24) {
        LLMC_WGMMA("m64n192k16.f32.bf16.bf16", 96, "%96, %97, %98, 1, 1, %99, %100", LLMC_INPUTS)
    } else {
        static_assert(kGroups == 32);
        LLMC_WGMMA("m64n256k16.f32.bf16.bf16", 128, "%128, %129, %130, 1, 1, %131, %132", LLMC_INPUTS)
    }
#undef LLMC_INPUTS
}

// The same with `a` in registers, which is how attention multiplies its probabilities without storing them.
template <bool kAdd, bool kTransposedB, int kGroups>
LLMC_DEVICE void wgmma(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
#define LLMC_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kTransposedB})
    if constexpr (kGroups == 8) {
        LLMC_WGMMA("m64n64k16.f32.bf16.bf16", 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", LLMC_INPUTS)
    } else {
        static_assert(kGroups == 16);
        LLMC_WGMMA("m64n128k16.f32.bf16.bf16", 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", LLMC_INPUTS)
    }
#undef LLMC_INPUTS
}

// d = (kAdd ? d : 0) + a (64x32) * b^T in FP8, where b is Nx32. In registers, a word of `a` is four adjacent columns.
#define LLMC_WGMMA_FP8(shape, ...)                         \
    if constexpr (A::kFractionBits + B::kFractionBits == 4) { \
        LLMC_WGMMA(shape ".f32.e5m2.e5m2", __VA_ARGS__)    \
    } else if constexpr (A::kFractionBits == 2) {          \
        LLMC_WGMMA(shape ".f32.e5m2.e4m3", __VA_ARGS__)    \
    } else if constexpr (B::kFractionBits == 2) {          \
        LLMC_WGMMA(shape ".f32.e4m3.e5m2", __VA_ARGS__)    \
    } else {                                               \
        LLMC_WGMMA(shape ".f32.e4m3.e4m3", __VA_ARGS__)    \
    }

template <bool kAdd, class A, class B, int kGroups>
LLMC_DEVICE void wgmma_fp8(float (&d)[kGroups][4], uint64_t a, uint64_t b) {
    if constexpr (kGroups == 16) {
        LLMC_WGMMA_FP8("m64n128k32", 64, "%64, %65, %66, 1, 1", "l"(a), "l"(b), "n"(int{kAdd}))
    } else {
        LLMC_WGMMA_FP8("m64n256k32", 128, "%128, %129, %130, 1, 1", "l"(a), "l"(b), "n"(int{kAdd}))
    }
}

template <bool kAdd, class A, class B>
LLMC_DEVICE void wgmma_fp8(float (&d)[32][4], const uint32_t (&a)[4], uint64_t b) {
    LLMC_WGMMA_FP8("m64n256k32", 128, "{%128, %129, %130, %131}, %132, %133, 1, 1",
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}))
}
// clang-format on

}  // namespace llmc::cuda::sm90
