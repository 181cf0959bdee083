// Bias gradients, as column sums in an order that does not depend on the threads; dropout; and casts.
#include "llmc/cpu/elementwise.h"

#include <vector>

#include "llmc/ops/cast.h"
#include "llmc/ops/dropout.h"
#include "llmc/ops/profile.h"

namespace llmc {

void cpu::add_column_sums(float* sums, const float* values, int64_t N, int C) {
    if (sums == nullptr || N == 0) return;
    constexpr int64_t kRows = 64;
    const int64_t chunks = ceil_div(N, kRows);
    thread_local std::vector<float> storage;
    if (storage.size() < static_cast<size_t>(chunks * C)) storage.resize(chunks * C);
    float* partials = storage.data();
    parallel_chunks(N, kRows, [&](int64_t begin, int64_t end) {
        LLMC_FOR_ISA(sum_columns)(partials + begin / kRows * C, values + begin * C, end - begin, C);
    });
    for (int64_t chunk = 0; chunk < chunks; chunk++) LLMC_FOR_ISA(add)(sums, sums, partials + chunk * C, C);
}

void dropout(floatX* out, float* dbias, const floatX* inp, const DropoutMask& mask, int64_t N, int C) {
    profile::mark_pass("dropout", 2 * N * C);
    cpu::parallel_chunks(N * C, cpu::kTaskElements, [=](int64_t begin, int64_t end) {
        const uint32_t seed = mask.own_seed();
        for (int64_t i = begin; i < end; i++) out[i] = inp[i] * mask.factor(seed, i);
    });
    cpu::add_column_sums(dbias, out, N, C);
}

namespace {

template <class To, class From>
void cast_values(To* out, const From* inp, int64_t count) {
    profile::mark_pass<char>("gradient casts", 6 * count);
    cpu::parallel_chunks(count, cpu::kTaskElements, [=](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++) out[i] = narrow<To>(widen(inp[i]));
    });
}

}  // namespace

void cast(bf16* out, const float* inp, int64_t count) { cast_values(out, inp, count); }
void cast(float* out, const bf16* inp, int64_t count) { cast_values(out, inp, count); }

}  // namespace llmc
