// Replaces llmc/cuda/common/ptx.cuh in the emulator.
#pragma once

#include "llmc/base/fp8.h"
#include "llmc/cuda/common/portability.cuh"

namespace llmc::cuda {

inline uint32_t pack_bf16x2(float low, float high) {
    return narrow<bf16>(low).bits | uint32_t{narrow<bf16>(high).bits} << 16;
}
inline uint32_t pack_fp16x2(float low, float high) {
    return narrow<fp16>(low).bits | uint32_t{narrow<fp16>(high).bits} << 16;
}
template <class E>
uint32_t pack_pair(float low, float high) {
    return dtype_of<E> == DType::BF16 ? pack_bf16x2(low, high) : pack_fp16x2(low, high);
}
inline float2 unpack_fp16x2(uint32_t word) {
    return {widen(fp16{static_cast<uint16_t>(word)}), widen(fp16{static_cast<uint16_t>(word >> 16)})};
}

template <class F>
uint32_t pack_fp8x4(float a, float b, float c, float d) {
    return to_fp8<F>(a).bits | to_fp8<F>(b).bits << 8 | to_fp8<F>(c).bits << 16 | uint32_t{to_fp8<F>(d).bits} << 24;
}

inline float2 unpack_e4m3x2(uint32_t word) {
    return {widen(e4m3{static_cast<uint8_t>(word)}), widen(e4m3{static_cast<uint8_t>(word >> 8)})};
}

inline float exp2_approx(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline float tanh_approx(float x) { return tanhf(x); }
inline float sqrt_approx(float x) { return sqrtf(x); }
inline float reciprocal_approx(float x) { return 1.0f / x; }
inline float2 cos_sin_approx(float angle) { return {cosf(angle), sinf(angle)}; }
inline void prefetch_line(const void*) {}

// The bytes are NaNs from now until they are waited for, which shows both a missing wait and a copy begun too early.
inline void copy16_async(void* shared, const void* global, bool valid = true) {
    auto* to = emulator::checked_alignment(static_cast<uint4*>(shared));
    const uint4* from = valid ? emulator::checked_alignment(static_cast<const uint4*>(global)) : nullptr;
    *to = {~0u, ~0u, ~0u, ~0u};
    emulator::current->copies.add([to, from] { *to = from ? *from : uint4{}; });
}

inline void commit_copies() { emulator::current->copies.commit(); }

template <int kPending>
void wait_for_copies() {
    emulator::current->copies.finish_all_but(kPending);
}

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}
inline void named_barrier(int id, int threads) { emulator::block_barrier(id, threads); }
inline void named_barrier_arrive(int id, int threads) { emulator::block_barrier(id, threads, false); }
inline void spin_pause() { emulator::pause(); }

}  // namespace llmc::cuda
